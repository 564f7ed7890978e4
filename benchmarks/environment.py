"""The device that a benchmark runs on, and the record of it and of the libraries that goes with its results."""

from importlib import metadata
from typing import Any

import torch

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "deepspeed",
    "peft",
    "bitsandbytes",
    "trl",
    "unsloth",
    "liger-kernel",
    "fla-core",
)


def environment() -> dict[str, Any]:
    versions = {
        name: next((d.version for d in metadata.distributions(name=name)), None) for name in _PACKAGES
    }
    return {"card": _device_name(), "cuda": torch.version.cuda, "versions": versions}


def describe_machine() -> str:
    return f"{_device_name()}, torch {torch.__version__}"


def _device_name() -> str:
    return "CPU" if DEVICE.type == "cpu" else torch.get_device_module(DEVICE).get_device_name()
