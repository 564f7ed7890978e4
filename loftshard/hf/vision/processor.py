"""Load a model's processor for images alone. Its parts for video and audio would need packages of their own."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING, __version__

# Without torchvision, transformers 5.17 has only a placeholder under the short name.
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import processor_class_from_name
from transformers.utils import is_torchvision_available

from loftshard.base.documents import read_json
from loftshard.base.errors import UserError, first_line
from loftshard.hf.meta_model import load_config

_NAMING_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json", "config.json")


def load_processor(folder: Path, tokenizer: Any) -> tuple[Any, Any]:
    """The model's config and its processor. That may add tokens to `tokenizer`, so give it one of its own."""
    model_type = read_json(folder / "config.json").get("model_type")
    if model_type not in CONFIG_MAPPING or type(config := load_config(folder)) not in PROCESSOR_MAPPING:
        raise UserError(
            f"transformers has no processor for the model type {model_type!r}, so it cannot be given images. "
            "Remove them from the data."
        )
    try:
        family = _importable(_named_class(folder) or PROCESSOR_MAPPING[type(config)])
        stated, _ = family.get_processor_dict(folder, local_files_only=True)
        accepted = inspect.signature(family.__init__).parameters
        images = AutoImageProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        parts = dict.fromkeys(family.get_attributes()) | {"tokenizer": tokenizer, "image_processor": images}
        lenient = type(family.__name__, (family,), {"check_argument_for_proper_class": lambda *_: None})
        return config, lenient(**{name: value for name, value in stated.items() if name in accepted} | parts)
    except Exception as error:  # A family's code may raise anything on files that are not its own.
        if not is_torchvision_available() and "torchvision" in f"{error} {error.__cause__}".lower():
            raise UserError(
                f"In transformers {__version__}, the image processor of the model type {model_type!r} needs "
                f"torchvision. Run `pip install torchvision torch=={torch.__version__.partition('+')[0]}`, with the "
                "index that your torch came from."
            ) from error
        remedy = "The source model needs its processor's files: add them there, and run `prep` again."
        if isinstance(error, ImportError):
            remedy = "Install that package, or run `pip install '.[images]'` in loftshard's folder."
        raise UserError(
            f"No image processor can be loaded from {folder} ({first_line(error)}). {remedy}"
        ) from error


def _named_class(folder: Path) -> Any:
    """As for `AutoProcessor`, the files come before the model's type: Pixtral is a `llava` with its own processor."""
    stated = (read_json(folder / name) for name in _NAMING_FILES if (folder / name).is_file())
    name = next(filter(None, (each.get("processor_class") for each in stated)), None)
    return name and processor_class_from_name(name)


def _importable(family: Any) -> Any:
    """Some processors need torchvision only to import a function, which their image processor for Pillow has too."""
    if is_torchvision_available() or "torchvision" not in vars(family).get("_backends", ()):
        return family
    name = family.__module__.rpartition(".processing_")[2]
    package = f"transformers.models.{name}"
    borrowed = f"{package}.image_processing_{name}"
    sys.modules[borrowed] = importlib.import_module(f"{package}.image_processing_pil_{name}")
    try:
        return getattr(importlib.import_module(f"{package}.processing_{name}"), family.__name__)
    finally:
        del sys.modules[borrowed]
