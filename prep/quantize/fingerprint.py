"""Name a job by everything that its bytes depend on, so that only the same job resumes or is reused."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from prep.format.tensorfile import file_sha256, tensor_bytes
from prep.options import plain_values
from prep.settings import LoftqSettings
from prep.source.model import SourceModel

METHOD_VERSION = 3  # Raise it with any change that gives other bytes from the same settings.
_MOST_READERS = 8
_ELEMENTS_IN_FLIGHT = 2**30


def recorded_settings(settings: LoftqSettings) -> dict[str, Any]:
    """The settings as the manifest keeps them. Where the output went is no part of it."""
    values = {**plain_values(settings), "rules": [asdict(rule) for rule in settings.rules]}
    del values["out"]
    return values


def fingerprint(
    source: SourceModel, settings: LoftqSettings, tokens: list[Tensor], device: torch.device
) -> str:
    """This reads every weight once, which also finds a NaN before the long work begins."""
    checkpoint, location = source.checkpoint, source.location
    names = [name for name, _ in source.skeleton.named_parameters()]
    names += [name for name in source.anatomy.buffers if name in checkpoint]

    def digest(name: str) -> str:
        return hashlib.sha256(tensor_bytes(checkpoint.read(name))).hexdigest()

    largest = max(m.rows * m.columns * (m.experts or 1) for x in source.anatomy.layers for m in x.matrices)
    pool = ThreadPoolExecutor(
        max(1, min(_MOST_READERS, torch.get_num_threads(), _ELEMENTS_IN_FLIGHT // largest))
    )
    try:
        digests = pool.map(digest, names)
        weights = list(tqdm(digests, "Checking the weights", len(names), leave=False, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)
    document = {
        "method": METHOD_VERSION,
        "device": device.type,
        "settings": recorded_settings(settings),
        "weights": weights,
        "files": {name: file_sha256(location.folder / name) for name in location.model_files},
        "tokens": [ids.tolist() for ids in tokens],
    }
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
