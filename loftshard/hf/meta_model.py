"""Load a model's config, and build the model from it on the meta device, with no weights."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    __version__,
)
from transformers.integrations import deepspeed as zero3_integration

from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.hf.layer.mixers import find_mixers, route_kernels
from loftshard.hf.layer.moe import adopt_dense_experts
from loftshard.hf.text_config import TextConfig
from loftshard.hf.towers import is_multimodal, remove_towers, towers_optional

SUPPORTED = "loftshard supports decoder-only language models: dense, MoE or hybrid, with or without towers."
_PLACEHOLDER = (
    0.25  # until the weights arrive. With zeros, a dry run would show nothing of what a mixer does.
)
# Those that build a multimodal model whole come first. transformers lists some audio models as sequence-to-sequence.
_MULTIMODAL_CLASSES = (
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForCausalLM,
)
_TEXT_CLASSES = (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)  # A few text models are listed only there.


def load_config(folder: Path, trust_remote_code: bool = False) -> Any:
    """The model's config. Anything but a decoder-only language model is refused by name."""
    stored = read_json(folder / "config.json")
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
    # A config may name a kernel on the Hub, which transformers would download and run. Sub-configs follow these.
    config._attn_implementation = config._experts_implementation = None
    # Fine-tuned models are often saved with these changed, which would change what every forward returns.
    for section in (config, TextConfig.of(config).config):
        section.return_dict = True
        for name in ("output_router_logits", "output_hidden_states", "output_attentions"):
            if getattr(section, name, False):
                setattr(section, name, False)
    return config


def _unsupported_kind(config: Any) -> str | None:
    if any(
        getattr(section, "is_encoder_decoder", False)
        for section in (config, getattr(config, "text_config", None))
    ):
        return "an encoder-decoder"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "an encoder"
    return None if auto_class(config) else "not a causal language model"


def auto_class(config: Any) -> Any:
    """The `AutoModelFor...` that builds this model whole, if there is one."""
    own_code = getattr(config, "auto_map", None) or {}
    classes: Any = _MULTIMODAL_CLASSES if is_multimodal(config) else _TEXT_CLASSES
    return next((c for c in classes if type(config) in c._model_mapping or c.__name__ in own_code), None)


def model_class(config: Any) -> Any:
    """transformers' class for this model; None for one that brings its own code."""
    return auto_class(config)._model_mapping.get(type(config), None)


def build_meta_model(
    config: Any, dtype: torch.dtype = torch.bfloat16, trust_remote_code: bool = False, **details: Any
) -> Any:
    """The model with its parameters on the meta device, and without its towers. `details` go to `from_config`.

    Buffers are real and on the CPU: those that no checkpoint holds, such as RoPE's frequencies,
    could not be filled in later.
    """
    if "attn_implementation" in details and "text_config" in config.sub_configs:  # A tower may not take it.
        details["attn_implementation"] = dict.fromkeys(("", "text_config"), details["attn_implementation"])
    model = build_with_towers(config, dtype, trust_remote_code, **details)
    model.tie_weights()  # moving a parameter to meta copies it, which unties it
    experts_per_token = TextConfig.of(config).experts_per_token
    for module in model.modules():
        adopt_dense_experts(module, experts_per_token)
    for mixer in find_mixers(model):
        route_kernels(mixer)
    if is_multimodal(config):
        remove_towers(model.eval())
    model.required_buffers = []  # parameters that became buffers, which a checkpoint must still hold
    _constants_to_buffers(model)
    return model.requires_grad_(False).eval()


def build_with_towers(config: Any, dtype: torch.dtype, trust_remote_code: bool, **details: Any) -> Any:
    """The stock model, with its parameters on the meta device."""
    try:
        with (
            _without_zero3_init(),
            init_empty_weights(include_buffers=False),
            _WithoutValues(),
            towers_optional(config),
        ):
            return auto_class(config).from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **details
            )
    except Exception as error:
        raise UserError(
            f"transformers {__version__} cannot build the model type {config.model_type!r} from its config "
            f"({type(error).__name__}: {error}). Check config.json, or upgrade transformers."
        ) from error


class _WithoutValues(TorchFunctionMode):
    """A parameter moves to meta only after it is made, and some families fill a stack of experts with zeros first.

    That can be tens of GiB. No buffer has three real dimensions at such a size. And on meta, a random init writes
    nothing, but would take most of the time of a build.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn) and args:
            shape = args if isinstance(args[0], int) else args[0]
            if sum(size > 1 for size in shape) > 2 and math.prod(shape) >= 2**24:
                kwargs = {**(kwargs or {}), "device": "meta"}
        return func(*args, **kwargs or {})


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
    """Parameters are stored in bf16 and buffers as they are. Some would not survive the rounding."""
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    mixers = find_mixers(model)
    in_mixers = {module for mixer in mixers for module in mixer.modules()}
    for name, parameter in list(model.named_parameters()):
        path, _, attribute = name.rpartition(".")
        module, dtype = model.get_submodule(path), torch.float32
        listed, linear = any(part in name for part in exact), isinstance(module, nn.Linear)
        if listed and not parameter.requires_grad:  # a router's load-balancing bias
            value = 0.0
        elif listed and mixers and not linear:
            value = _PLACEHOLDER
        elif module in in_mixers and not linear and (parameter.ndim == 1 or isinstance(module, nn.Conv1d)):
            # A mixer's own rates are used in float32. Its convolution and norms are used as the activations are.
            value, dtype = _PLACEHOLDER, dtype if module in mixers else parameter.dtype
        else:
            continue
        delattr(module, attribute)
        module.register_buffer(attribute, torch.full(parameter.shape, value, dtype=dtype, device="cpu"))
        if value:
            model.required_buffers.append(name)
