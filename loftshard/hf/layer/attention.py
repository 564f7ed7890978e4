"""What transformers keeps private about attention: which one a model uses, and which its family can use."""

from typing import Any

from transformers import MODEL_MAPPING
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from loftshard.hf.layer.mixers import kernels_of
from loftshard.hf.meta_model import model_class
from loftshard.hf.text_config import TextConfig

__all__ = ["attention_implementation", "has_plain_attention", "sdpa_attention_forward", "sdpa_mask"]


def attention_implementation(config: Any) -> str | None:
    """The name of the attention that a built model uses: "eager", "sdpa", or one that was registered."""
    return TextConfig.of(config).config._attn_implementation


def has_plain_attention(config: Any) -> bool:
    """Whether the family takes a registered attention function, and its masks are only causal or sliding."""
    text, family = TextConfig.of(config), model_class(config)
    if text.config is not config:  # A wrapper's own flags allow for masks over images.
        family = MODEL_MAPPING.get(type(text.config), family)
    return bool(
        family is not None
        # Hybrids take one too, but lack the flag, which also promises that they pass every keyword on.
        and (
            family._supports_attention_backend
            or (kernels_of(family) and family._can_set_attn_implementation())
        )
        and family._supports_flash_attn  # so it never reads the mask itself
        and not text.attention_chunk_size
        and getattr(text.config, "use_bidirectional_attention", None) in (None, False, "vision")
        and not getattr(text.config, "reorder_and_upcast_attn", False)
    )
