"""A language model's sizes and limits, wherever its config keeps them. Nothing else reads them from a config."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TextConfig:
    config: Any  # transformers' config of the language model: the model's own, or one nested in it

    @classmethod
    def of(cls, model_config: Any) -> "TextConfig":
        return cls(model_config.get_text_config(decoder=True))

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @property
    def max_positions(self) -> int | None:
        """The context length that the model was made for, if it names one."""
        return getattr(self.config, "max_position_embeddings", None)

    @property
    def has_rope(self) -> bool:
        """RoPE can run past `max_positions`. A learned table of positions cannot."""
        return bool(getattr(self.config, "rope_parameters", None))

    @property
    def has_attention_heads(self) -> bool:
        return "num_attention_heads" in {*vars(self.config), *self.config.attribute_map}

    @property
    def attention_heads(self) -> int:
        return self.config.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        """1 where the config does not say."""
        default = self.attention_heads if self.has_attention_heads else 1
        return getattr(self.config, "num_key_value_heads", None) or default

    @property
    def attention_chunk_size(self) -> int | None:
        return getattr(self.config, "attention_chunk_size", None)

    @property
    def experts_per_token(self) -> int:
        """The experts that an MoE layer routes each token to; 1 in a dense model."""
        names = ("num_experts_per_tok", "top_k_experts", "moe_k")
        return next((k for name in names if (k := getattr(self.config, name, None))), 1)

    @property
    def eos_token_id(self) -> int | list[int] | None:
        return getattr(self.config, "eos_token_id", None)
