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
        """The most in any layer."""
        return max(self._per_layer("num_attention_heads"))

    @property
    def key_value_heads(self) -> int:
        """The fewest in any layer, or 1 where the config does not say."""
        default = self.attention_heads if self.has_attention_heads else 1
        return min(self._per_layer("num_key_value_heads"), default=default)

    @property
    def attention_chunk_size(self) -> int | None:
        return getattr(self.config, "attention_chunk_size", None)

    @property
    def experts_per_token(self) -> int:
        """The most experts that an MoE layer routes each token to; 1 in a dense model."""
        names = ("num_experts_per_tok", "top_k_experts", "moe_k")
        return next((max(counts) for name in names if (counts := self._per_layer(name))), 1)

    @property
    def layer_input_size(self) -> int:
        """The width of an input that each layer has of its own, or 0."""
        return getattr(self.config, "hidden_size_per_layer_input", None) or 0

    @property
    def eos_token_id(self) -> int | list[int] | None:
        return getattr(self.config, "eos_token_id", None)

    def _per_layer(self, name: str) -> list[int]:
        """The values of a size that layers may differ in. transformers then refuses to give the model's own."""
        configs = self.config.per_layer_config if self.config.is_heterogeneous else [self.config]
        return [value for config in configs if (value := getattr(config, name, None))]
