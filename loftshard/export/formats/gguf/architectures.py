"""The architectures that GGUF exports cover: llama.cpp's name for each tensor, and how it lays it out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftshard.base.errors import UserError
from loftshard.hf.text_config import TextConfig

# From the text config and the length of an axis, the indices to take along it.
Order = Callable[[Any, int], Tensor]


@dataclass(frozen=True)
class Rule:
    """How one GGUF tensor is made from a parameter. `rows` and `columns` also apply to quantized codes."""

    name: str
    rows: Order | None = None  # along the outputs, or along a vector
    columns: Order | None = None  # along the inputs
    # From the text config and the parameter in float32. Such a tensor is stored in float32, as vectors are.
    values: Callable[[Any, Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Architecture:
    name: str  # `general.architecture`
    layer: Mapping[str, tuple[Rule, ...]]  # by the parameter's name within its decoder layer
    final_norm: Rule = Rule("output_norm.weight")
    # Config fields that llama.cpp does not read, with the value that its graph assumes.
    assumes: tuple[tuple[str, Any], ...] = (("hidden_act", "silu"),)


def head_dim(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def _rotary_pairs(text: Any, length: int) -> Tensor:
    """transformers rotates a head's element i with i + d/2; llama.cpp's `llama` rotates 2i with 2i + 1."""
    return torch.arange(length).view(-1, 2, head_dim(text) // 2).mT.flatten()


def _first_half(text: Any, length: int) -> Tensor:
    return torch.arange(length // 2)


def _second_half(text: Any, length: int) -> Tensor:
    return torch.arange(length // 2, length)


def _value_heads(text: Any, length: int) -> Tensor:
    """In transformers, neighbouring value heads share a key head. In llama.cpp the key heads take turns."""
    keys = text.linear_num_key_heads
    return torch.arange(length).view(keys, text.linear_num_value_heads // keys, -1).transpose(0, 1).flatten()


def _value_heads_after_keys(text: Any, length: int) -> Tensor:
    start = 2 * text.linear_num_key_heads * text.linear_key_head_dim
    return torch.cat([torch.arange(start), start + _value_heads(text, length - start)])


def _unchanged(text: Any, weight: Tensor) -> Tensor:
    return weight


def _plus_one(text: Any, weight: Tensor) -> Tensor:
    """These norms multiply by 1 + weight, and llama.cpp's by the weight."""
    return 1 + weight


def _scaled_query_norm(text: Any, weight: Tensor) -> Tensor:
    """llama.cpp infers Gemma 3's attention scale from its depth. Any difference is folded into this norm."""
    is_27b = text.num_hidden_layers == 62
    inferred = text.hidden_size // text.num_attention_heads if is_27b else text.head_dim
    return (1 + weight) * (inferred / text.query_pre_attn_scalar) ** 0.5


def _weights(names: Mapping[str, str], kind: str = "weight", **how: Any) -> dict[str, tuple[Rule, ...]]:
    return {f"{ours}.{kind}": (Rule(f"{theirs}.{kind}", **how),) for ours, theirs in names.items()}


_QK = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k"}
_QKV = _QK | {"self_attn.v_proj": "attn_v"}
_ATTENTION = _QKV | {"self_attn.o_proj": "attn_output"}
_MLP = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_NORMS_PLUS_ONE = _weights(
    _NORMS | _QK_NORMS | {"post_attention_layernorm": "post_attention_norm"}, values=_plus_one
)
_FINAL_NORM_PLUS_ONE = Rule("output_norm.weight", values=_plus_one)
_EXPERTS = {
    "mlp.gate.weight": (Rule("ffn_gate_inp.weight", values=_unchanged),),
    "mlp.experts.gate_up_proj": (
        Rule("ffn_gate_exps.weight", rows=_first_half),
        Rule("ffn_up_exps.weight", rows=_second_half),
    ),
    "mlp.experts.down_proj": (Rule("ffn_down_exps.weight"),),
}
_SHARED_EXPERT = {
    **_weights({f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}),
    **_weights({"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}, values=lambda _, weight: weight[0]),
}
_GATED_DELTA_NET = {
    f"linear_attn.{ours}": (rule,)
    for ours, rule in {
        "in_proj_qkv.weight": Rule("attn_qkv.weight", _value_heads_after_keys),
        "in_proj_z.weight": Rule("attn_gate.weight", _value_heads),
        "in_proj_a.weight": Rule("ssm_alpha.weight", _value_heads, values=_unchanged),
        "in_proj_b.weight": Rule("ssm_beta.weight", _value_heads, values=_unchanged),
        "conv1d.weight": Rule("ssm_conv1d.weight", _value_heads_after_keys, values=lambda _, w: w[:, 0]),
        "A_log": Rule("ssm_a", _value_heads, values=lambda _, log: -log.exp()),
        "dt_bias": Rule("ssm_dt.bias", _value_heads),
        "norm.weight": Rule("ssm_norm.weight"),
        "out_proj.weight": Rule("ssm_out.weight", columns=_value_heads),
    }.items()
}

_LLAMA = Architecture(
    "llama",
    _weights(_ATTENTION | _MLP | _NORMS)
    | _weights(_ATTENTION | _MLP, "bias")
    | _weights(_QK, rows=_rotary_pairs)
    | _weights(_QK, "bias", rows=_rotary_pairs),
)
# By the text config's `model_type`.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture("qwen2", _weights(_ATTENTION | _MLP | _NORMS) | _weights(_QKV, "bias")),
    "qwen3": Architecture("qwen3", _weights(_ATTENTION | _MLP | _NORMS | _QK_NORMS)),
    "qwen3_moe": Architecture(
        "qwen3moe",
        _weights(_ATTENTION | _NORMS | _QK_NORMS) | _EXPERTS,
        assumes=(("hidden_act", "silu"), ("norm_topk_prob", True)),
    ),
    "gemma3_text": Architecture(
        "gemma3",
        _weights(_ATTENTION | _MLP)
        | _NORMS_PLUS_ONE
        | _weights(
            {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"},
            values=_plus_one,
        )
        | _weights({"self_attn.q_norm": "attn_q_norm"}, values=_scaled_query_norm),
        _FINAL_NORM_PLUS_ONE,
        assumes=(
            ("hidden_activation", "gelu_pytorch_tanh"),
            ("attn_logit_softcapping", None),
            ("use_bidirectional_attention", False),
        ),
    ),
    "qwen3_5_text": Architecture(
        "qwen35", _weights(_ATTENTION | _MLP) | _NORMS_PLUS_ONE | _GATED_DELTA_NET, _FINAL_NORM_PLUS_ONE
    ),
    "qwen3_5_moe_text": Architecture(
        "qwen35moe",
        _weights(_ATTENTION) | _NORMS_PLUS_ONE | _GATED_DELTA_NET | _EXPERTS | _SHARED_EXPERT,
        _FINAL_NORM_PLUS_ONE,
    ),
}


def architecture_of(model_config: Any) -> Architecture:
    text = TextConfig.of(model_config).config
    if text.model_type not in ARCHITECTURES:
        raise NotForGguf(f"its type is {text.model_type!r}, which is none of {', '.join(ARCHITECTURES)}")
    if not type(text).__module__.startswith("transformers."):
        raise NotForGguf("it runs its own code, which llama.cpp would not")
    architecture = ARCHITECTURES[text.model_type]
    for field, assumed in architecture.assumes:
        if (stated := getattr(text, field, None)) != assumed and (stated or assumed):
            raise NotForGguf(f"its {field} is {stated!r}, and llama.cpp computes with {assumed!r}")
    return architecture


class NotForGguf(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"--format gguf cannot hold this model: {cause}. Export it with `--format merged` "
            "instead, and give that folder to llama.cpp's convert_hf_to_gguf.py, which knows more models."
        )
