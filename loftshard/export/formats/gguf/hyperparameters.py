"""A model's config as GGUF metadata. A setting that llama.cpp would compute differently is refused."""

from typing import Any

from torch import Tensor, arange

from loftshard.export.formats.gguf.architectures import NotForGguf, architecture_of, head_dim
from loftshard.export.formats.gguf.writer import Metadata
from loftshard.hf.text_config import TextConfig

_FULL, _SLIDING = "full_attention", "sliding_attention"
# YaRN's other settings, with the values that llama.cpp uses.
_YARN = {
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}


class Hyperparameters:
    def __init__(self, model_config: Any) -> None:
        self.architecture = architecture_of(model_config)
        self.text_config = text = TextConfig.of(model_config).config
        self.warnings: list[str] = []
        self._rope = text.rope_parameters.get(_FULL, text.rope_parameters)
        values = self._sizes() | self._rope_scaling()
        values |= self._local_attention() if self.architecture.name == "gemma3" else self._window_as_limit()
        if hasattr(text, "moe_intermediate_size"):
            values |= self._experts()
        if hasattr(text, "linear_num_key_heads"):
            values |= self._linear_attention()
        elif self._rope.get("partial_rotary_factor") not in (None, 1):
            raise NotForGguf("it has a partial_rotary_factor")
        self.metadata: Metadata = {f"{self.architecture.name}.{key}": v for key, v in values.items()}

    def rope_divisors(self, skeleton: Any) -> Tensor | None:
        """For Llama 3's RoPE scaling: what llama.cpp divides each of the plain frequencies by."""
        if self._rope["rope_type"] != "llama3":
            return None
        scaled = next(b for name, b in skeleton.named_buffers() if name.endswith("rotary_emb.inv_freq"))
        return self._rope["rope_theta"] ** (-arange(len(scaled)) / len(scaled)) / scaled

    def _sizes(self) -> Metadata:
        text, head = self.text_config, head_dim(self.text_config)
        if self.architecture.name == "qwen2" and head * text.num_attention_heads != text.hidden_size:
            raise NotForGguf("its attention heads do not add up to its hidden_size")
        return {
            "vocab_size": text.vocab_size,
            "context_length": text.max_position_embeddings,
            "block_count": text.num_hidden_layers,
            "embedding_length": text.hidden_size,
            "feed_forward_length": getattr(text, "intermediate_size", None),
            "attention.head_count": text.num_attention_heads,
            "attention.head_count_kv": text.num_key_value_heads,
            "attention.key_length": head,
            "attention.value_length": head,
            "attention.layer_norm_rms_epsilon": float(text.rms_norm_eps),
            "rope.dimension_count": int(head * (self._rope.get("partial_rotary_factor") or 1)),
            "rope.freq_base": float(self._rope["rope_theta"]),
        }

    def _rope_scaling(self) -> Metadata:
        rope, kind = self._rope, self._rope["rope_type"]
        if kind == "default" or (kind, self.architecture.name) == ("llama3", "llama"):
            return {}
        if kind == "linear":
            return {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if kind != "yarn":
            raise NotForGguf(f"its RoPE scaling is {kind!r}")
        if changed := [key for key, usual in _YARN.items() if rope.get(key) not in (None, usual)]:
            raise NotForGguf(f"its YaRN scaling sets {changed[0]}")
        original, longest = rope["original_max_position_embeddings"], self.text_config.max_position_embeddings
        factor = rope["factor"] or longest / original
        return {
            "context_length": max(longest, int(original * factor)),
            "rope.scaling.type": kind,
            "rope.scaling.factor": float(factor),
            "rope.scaling.original_context_length": original,
        }

    def _window_as_limit(self) -> Metadata:
        """llama.cpp attends to every token here, which is the same model only within the window."""
        window = getattr(self.text_config, "sliding_window", None)
        slides = _SLIDING in (getattr(self.text_config, "layer_types", None) or [_SLIDING])
        if self.text_config.model_type == "llama" or not (window and slides):
            return {}
        if window >= self.text_config.max_position_embeddings:
            return {}
        self.warnings.append(
            f"llama.cpp has no sliding window for this architecture, so the file's context length is the "
            f"window's, {window} tokens."
        )
        return {"context_length": window}

    def _local_attention(self) -> Metadata:
        local = self.text_config.rope_parameters[_SLIDING]
        if local["rope_type"] != "default":
            raise NotForGguf("its sliding-window layers have RoPE scaling")
        softcap = self.text_config.final_logit_softcapping
        return {
            "attention.sliding_window": self.text_config.sliding_window,
            "attention.sliding_window_pattern": self._full_attention_period(),
            "rope.freq_base_swa": float(local["rope_theta"]),
            "final_logit_softcapping": float(softcap) if softcap else None,
        }

    def _experts(self) -> Metadata:
        text = self.text_config
        return {
            "expert_count": text.num_experts,
            "expert_used_count": text.num_experts_per_tok,
            "expert_feed_forward_length": text.moe_intermediate_size,
            "expert_shared_feed_forward_length": getattr(text, "shared_expert_intermediate_size", None),
        }

    def _linear_attention(self) -> Metadata:
        text, head = self.text_config, self.text_config.linear_value_head_dim
        if head != text.linear_key_head_dim:
            raise NotForGguf("its linear attention's key and value heads differ in width")
        return {
            "full_attention_interval": self._full_attention_period(),
            "ssm.conv_kernel": text.linear_conv_kernel_dim,
            "ssm.state_size": head,
            "ssm.group_count": text.linear_num_key_heads,
            "ssm.time_step_rank": text.linear_num_value_heads,
            "ssm.inner_size": text.linear_num_value_heads * head,
            "rope.dimension_sections": [*self._rope.get("mrope_section", (11, 11, 10)), 0],
        }

    def _full_attention_period(self) -> int:
        """n, where every nth layer has full attention."""
        full = [kind == _FULL for kind in self.text_config.layer_types]
        period = [*full, True].index(True) + 1
        if full != [number % period == 0 for number in range(1, len(full) + 1)]:
            raise NotForGguf("its layer_types do not have full attention at a regular interval")
        return period
