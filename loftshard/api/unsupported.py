"""What transformers' and PEFT's models have and a `ShardedModel` has not, refused with the way on."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from loftshard.base.errors import UserError

_SAVE = "Call `loftshard.save_adapter(model, RUN)`, and then"
_EXPORT = f"{_SAVE} `train export --run RUN --out DIR`, which writes a model that transformers loads."
# Those that their instances have, and their classes do not show.
_OF_INSTANCES = ("model", "lm_head", "transformer", "generation_config", "name_or_path", "hf_device_map")


class _MissingError(UserError, AttributeError):
    """Libraries ask with `hasattr` what a model can do, and must be told no."""


def _refusing(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UserError(f"A loftshard model has no `{name}`. {remedy}")

    return refuse


class RefusesOtherMethods(nn.Module):
    generate = _refusing("generate", f"{_SAVE} `train generate --run RUN`.")
    save_pretrained = _refusing("save_pretrained", _EXPORT)
    save_pretrained_merged = _refusing("save_pretrained_merged", _EXPORT)  # Unsloth's, like the next
    save_pretrained_gguf = _refusing(
        "save_pretrained_gguf", f"{_SAVE} `train export --run RUN --format gguf`."
    )
    push_to_hub = _refusing("push_to_hub", f"{_EXPORT} Upload that folder with `hf upload`.")
    merge_and_unload = _refusing("merge_and_unload", _EXPORT)
    resize_token_embeddings = _refusing(
        "resize_token_embeddings", "Add tokens with `prep loftq --add-tokens`."
    )
    add_adapter = _refusing("add_adapter", "It has its one adapter, whose rank `prep` sets.")
    load_adapter = _refusing("load_adapter", "Use `loftshard.load_model(shards, run=RUN)`.")
    disable_adapter = disable_adapters = _refusing(
        "disable_adapter", "For the untrained model, use `loftshard.load_model(shards)`."
    )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            from peft import PeftModel

            is_theirs = any(hasattr(each, name) for each in (PreTrainedModel, GenerationMixin, PeftModel))
            if name.startswith("_") or not (is_theirs or name in _OF_INSTANCES):
                raise
            raise _MissingError(f"A loftshard model has no `{name}`. {_EXPORT}") from None
