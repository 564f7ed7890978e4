"""Prove that a stock decoder layer computes the Llama formula, which is all that the fused layer knows.

Families that differ by one scale or clamp share every module name, so names only say where to look. The
proof is a run of the stock layer, on cheap stubs for its weights, against `_formula`. An MoE layer
must match in all but its MLP.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from prep.hf.attention import attention_implementation
from prep.hf.dry_run import replaced_forward
from train.model.attention import SEGMENTED, Segments, attend
from train.model.layer import QuantizedLayer
from train.model.paths import raised

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUTPUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
NORMS = ("input_layernorm", "post_attention_layernorm")
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")

# Large values show a clamp or a soft cap. The matrix that follows makes them small again.
_GAINS = dict(zip((*QKV, *OUTPUT, *GATE_UP, *DOWN), (2, 2, 1e3, 1e-3, 30, 30, 1e-3), strict=True))
# Small tokens show a norm's epsilon, and far positions show a scale that grows with the position.
_TOKEN_SIZES = (1e-3, 1.0, 3e-3, 10.0, 0.1, 1.0)
_POSITION_STEP = 200_000
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class LayerShape:
    head_width: int
    attention_scale: float
    epsilons: dict[str, float]  # by the norm's path: both of NORMS, and both or neither of HEAD_NORMS


def probe_layer(layer: QuantizedLayer) -> LayerShape | str:
    """A string says how the layer differs from the formula."""
    try:
        shape = _read_shape(layer)
        return shape if isinstance(shape, str) else _compare_with_formula(layer, shape) or shape
    except Exception as error:  # A family's code may raise anything on stubs.
        return raised(error)


def _read_shape(layer: QuantizedLayer) -> LayerShape | str:
    module = layer.module
    matrices = {matrix.label.removeprefix(f"{layer.spec.name}."): matrix for matrix in layer.spec.matrices}
    if extra := sorted(path for path, matrix in matrices.items() if path not in _GAINS or matrix.experts):
        return f"the fused layer has no {extra[0]}"
    if missing := sorted(_GAINS.keys() - matrices.keys()):
        return f"it has no quantized {missing[0]}"
    attention: Any = module.get_submodule("self_attn")
    if attention_implementation(attention.config) != SEGMENTED:
        return "it uses transformers' own attention"
    if attention.head_dim % 2:
        return "its head size is odd"
    if buffers := [name for name, _ in module.named_buffers()]:
        return f"the fused layer has no {buffers[0]}"
    known = {"packed", "lora", *(f"{path}.bias" for path in matrices)}
    found = {name: tuple(p.shape) for name, p in module.named_parameters() if name not in known}
    widths = dict.fromkeys(NORMS, matrices[QKV[0]].columns)
    if f"{HEAD_NORMS[0]}.weight" in found:
        widths |= dict.fromkeys(HEAD_NORMS, attention.head_dim)
    expected = {f"{path}.weight": (width,) for path, width in widths.items()}
    if extra := sorted(found.keys() - expected.keys()):
        return f"the fused layer has no {extra[0]}"
    for name, size in expected.items():
        if found.get(name) != size:
            return f"it has no {name} of size {size[0]}"
    epsilons = {path: _epsilon(module.get_submodule(path)) for path in widths}
    return LayerShape(attention.head_dim, float(attention.scaling), epsilons)


def _epsilon(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


@torch.no_grad()
def _compare_with_formula(layer: QuantizedLayer, shape: LayerShape) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    def stub(linear: Any, gain: float) -> Callable[[Tensor], Tensor]:
        chosen = torch.randint(linear.in_features, (linear.out_features,), generator=generator, device="cpu")
        return lambda x: x.index_select(-1, chosen) * gain

    part: Callable[[str], Any] = layer.module.get_submodule
    linears = {path: stub(part(path), gain) for path, gain in _GAINS.items()}
    gains = {path: 1 + draw(len(part(path).weight)) / 4 for path in shape.epsilons}
    tokens = len(_TOKEN_SIZES)
    x = draw(1, tokens, len(gains[NORMS[0]])) * torch.tensor(_TOKEN_SIZES, device="cpu")[:, None]
    angles = draw(1, tokens, shape.head_width), draw(1, tokens, shape.head_width)
    segments = Segments(torch.tensor([0, tokens], dtype=torch.int32, device="cpu"), (tokens,))
    with ExitStack() as stack:
        for path, linear in linears.items():
            stack.enter_context(replaced_forward(part(path), linear))
        for path, gain in gains.items():
            stack.enter_context(_replaced_weight(part(path), gain))
        stack.enter_context(_evaluating(layer.module))
        stock = layer.stock_forward(
            x.clone(),
            attention_mask=segments,
            position_embeddings=angles,
            position_ids=torch.arange(tokens, device="cpu")[None] * _POSITION_STEP,
        )
    ours = _formula(x, linears, gains, angles, segments, shape)
    if not isinstance(stock, Tensor):
        return f"it returns a {type(stock).__name__}, not a tensor"
    difference = float(((stock - ours).norm(dim=-1) / ours.norm(dim=-1)).max())
    if difference <= _TOLERANCE:
        return None
    return "it computes something other than pre-norm RMSNorm, RoPE attention and SwiGLU"


def _formula(
    x: Tensor,
    linears: dict[str, Callable[[Tensor], Tensor]],
    gains: dict[str, Tensor],
    angles: tuple[Tensor, Tensor],
    segments: Segments,
    shape: LayerShape,
) -> Tensor:
    def norm(values: Tensor, path: str) -> Tensor:
        return (
            rms_norm(values, values.shape[-1:], gains[path], shape.epsilons[path])
            if path in gains
            else values
        )

    def rotate(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * angles[0][:, None] + torch.cat([-second, first], -1) * angles[1][:, None]

    q, k, v = (
        linears[path](norm(x, NORMS[0])).unflatten(-1, (-1, shape.head_width)).transpose(1, 2) for path in QKV
    )
    mixed = attend(
        rotate(norm(q, HEAD_NORMS[0])), rotate(norm(k, HEAD_NORMS[1])), v, segments, shape.attention_scale
    )
    middle = x + linears[OUTPUT[0]](mixed.flatten(2))
    gate, up = (linears[path](norm(middle, NORMS[1])) for path in GATE_UP)
    return middle + linears[DOWN[0]](silu(gate) * up)


@contextmanager
def _replaced_weight(module: Any, weight: Tensor) -> Iterator[None]:
    before, module.weight = module.weight, nn.Parameter(weight)
    try:
        yield
    finally:
        module.weight = before


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(training)


def probe_moe_layer(layer: QuantizedLayer) -> LayerShape | str:
    """Put a dense MLP in the MoE block's place, and ask whether the layer is then a Llama layer."""
    name, matrices = layer.spec.name, layer.spec.matrices
    inside = [matrix for matrix in matrices if matrix.name.startswith(f"{name}.mlp.")]
    if not any(matrix.experts for matrix in inside):
        return "its experts are not in a module named mlp"
    outside = [matrix for matrix in matrices if matrix not in inside]
    dense = [replace(inside[0], name=f"{name}.{path}.weight", experts=None) for path in (*GATE_UP, *DOWN)]
    stub, moe = copy.copy(layer), layer.module.get_submodule("mlp")
    stub.spec = replace(layer.spec, matrices=(*outside, *dense))
    layer.module.mlp = _dense_twin(moe, matrices[0].columns)
    try:
        return probe_layer(stub)
    finally:
        layer.module.mlp = moe


def _dense_twin(moe: nn.Module, width: int) -> Any:
    """To the layer it looks like `moe`. Its projections have only a shape, and the probe gives them work."""
    twin: Any = copy.copy(moe)
    vars(twin).update({**moe._modules, **moe._parameters, **moe._buffers})
    twin._modules, twin._parameters, twin._buffers = {}, {}, {}
    for name in ("gate_proj", "up_proj", "down_proj"):
        setattr(twin, name, nn.Module())
        vars(getattr(twin, name)).update(in_features=width, out_features=width)
    twin.forward = lambda x: twin.down_proj(nn.functional.silu(twin.gate_proj(x)) * twin.up_proj(x))
    return twin
