"""Load a model's config, and build the model from it on the meta device, with no weights."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    __version__,
)
from transformers.integrations import deepspeed as zero3_integration

from prep.errors import UserError

SUPPORTED = "loftshard supports decoder-only text models, dense or MoE."


def load_config(folder: Path, trust_remote_code: bool = False) -> Any:
    """The model's config. Anything but a decoder-only text model is refused by name."""
    stored = json.loads((folder / "config.json").read_bytes())
    model_type = stored.get("model_type")
    if not (isinstance(model_type, str) and model_type in CONFIG_MAPPING) and not (
        trust_remote_code and "auto_map" in stored
    ):
        if "auto_map" in stored:
            raise UserError(
                f"The model type {model_type!r} needs the code that comes with the model. "
                "Read that code and, if you trust it, pass --trust-remote-code."
            )
        raise UserError(
            f"transformers {__version__} does not know the model type {model_type!r}. "
            "Check config.json, or upgrade transformers."
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UserError(f"transformers cannot read {folder / 'config.json'}: {error}") from error
    if kind := _unsupported_kind(config):
        raise UserError(f"The model type {model_type!r} is {kind}. {SUPPORTED}")
    # Fine-tuned models are often saved with these changed, which would change what every forward returns.
    config.return_dict = True
    for name in ("output_router_logits", "output_hidden_states", "output_attentions"):
        if getattr(config, name, False):
            setattr(config, name, False)
    return config


def _unsupported_kind(config: Any) -> str | None:
    if getattr(config, "is_encoder_decoder", False):
        return "an encoder-decoder"
    for tower in ("vision", "audio"):
        if any(tower in name for name in config.sub_configs) or hasattr(config, f"{tower}_config"):
            return f"a model with {'a' if tower == 'vision' else 'an'} {tower} tower"
    if "text_config" in config.sub_configs:
        return "a multimodal model"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "an encoder"
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not own_code:
        return "not a causal language model"
    return None


def build_meta_model(
    config: Any, dtype: torch.dtype = torch.bfloat16, trust_remote_code: bool = False, **details: Any
) -> Any:
    """The model with its parameters on the meta device. `details` go to `from_config`.

    Buffers are real and on the CPU: those that no checkpoint holds, such as RoPE's frequencies,
    could not be filled in later.
    """
    try:
        with _without_zero3_init(), init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **details
            )
    except Exception as error:
        raise UserError(
            f"transformers {__version__} cannot build the model type {config.model_type!r} from its config "
            f"({type(error).__name__}: {error}). Check config.json, or upgrade transformers."
        ) from error
    model.tie_weights()  # moving a parameter to meta copies it, which unties it
    _constants_to_buffers(model)
    return model.requires_grad_(False).eval()


@contextmanager
def _without_zero3_init() -> Iterator[None]:
    """Once TrainingArguments has seen a ZeRO-3 config, transformers builds every model inside
    `deepspeed.zero.Init`, which would allocate and broadcast each parameter."""
    zero3_config = zero3_integration._hf_deepspeed_config_weak_ref
    zero3_integration._hf_deepspeed_config_weak_ref = None
    try:
        yield
    finally:
        zero3_integration._hf_deepspeed_config_weak_ref = zero3_config


def _constants_to_buffers(model: Any) -> None:
    """Parameters are stored in bf16 and buffers as they are. A router's bias would not survive the rounding."""
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, parameter in list(model.named_parameters()):
        if not parameter.requires_grad and any(part in name for part in exact):
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            delattr(module, attribute)
            module.register_buffer(attribute, torch.zeros(parameter.shape, dtype=torch.float32, device="cpu"))
