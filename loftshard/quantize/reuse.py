"""Whether a quantized model can serve a job."""

import enum
from dataclasses import replace

from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.format.manifest import Manifest
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.quantize.calibration.samples import calibration_windows
from loftshard.quantize.fingerprint import SOURCE, Inputs, plain_difference
from loftshard.quantize.settings import NO_CALIBRATION, SYNTHETIC, LoftqSettings


class Compared(enum.IntEnum):
    """How much the job has chosen. Each includes those before it, and the rest is taken as it was quantized."""

    SOURCE = enum.auto()
    SETTINGS = enum.auto()
    CALIBRATION = enum.auto()  # its kind: on data, synthetic or none
    TOKENS = enum.auto()  # of that data


def why_not_reused(old: Manifest, settings: LoftqSettings, compared: Compared) -> str | None:
    if compared < Compared.CALIBRATION:
        settings = replace(settings, calibration=old.settings["calibration"])
    if compared >= Compared.SETTINGS and (difference := plain_difference(old, settings, old.layers)):
        return difference
    if not settings.model:
        return None
    trust, is_namesake = settings.trust_remote_code, old.source.name == settings.model
    location = locate(
        settings.model, settings.revision or (old.source.revision if is_namesake else None), trust
    )
    if location.revision and old.source.revision and not is_namesake:
        return f"from {old.source.name}"
    if location.revision and is_namesake and location.revision != old.source.revision:
        return f"from revision {old.source.revision}"
    source = SourceModel(location, trust)
    if source.identity.model_type != old.source.model_type:
        return f"from {old.source.name}"
    if added := old.settings.get("add_tokens"):
        source.add_tokens(load_tokenizer(location.folder, trust), added)
    on_data = settings.calibration not in (SYNTHETIC, NO_CALIBRATION)
    if compared is Compared.TOKENS and on_data and any(matrix.quantized for matrix in old.matrices):
        inputs = Inputs(source, calibration_windows(source, settings).identity())
        return None if inputs.gave(old, "cpu") else "from other weights, files or calibration tokens"
    if location.revision and is_namesake:
        return None
    if SOURCE not in old.settings:
        return "by a release that did not record its source"
    return None if Inputs(source, []).source == old.settings[SOURCE] else "from other weights or files"
