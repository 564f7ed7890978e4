"""Prove that a stock decoder layer computes the Llama formula, which is all that the fused layer knows.

Families that differ by one scale or clamp share every module name, so names only say where to look. The
proof is a run of the stock layer, on cheap stand-ins for its weights, against `_formula`.

Prove that a layer with experts is a Llama layer in all but its MLP, which is what `MoeLayer` needs.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from train.model.attention import SEGMENTED, Segments, attend
from train.model.layer import QuantizedLayer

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


def probe_layer(layer: QuantizedLayer) -> LayerShape | None:
    """None if the layer has any other part, or computes anything else."""
    try:
        shape = _read_shape(layer)
        return shape if shape and _computes_formula(layer, shape) else None
    except Exception:  # A layer that the stand-ins cannot serve is not one of ours.
        return None


def _read_shape(layer: QuantizedLayer) -> LayerShape | None:
    module, attention = layer.module, layer.module.get_submodule("self_attn")
    matrices = {matrix.label.removeprefix(f"{layer.spec.name}."): matrix for matrix in layer.spec.matrices}
    if matrices.keys() != _GAINS.keys() or any(matrix.experts for matrix in matrices.values()):
        return None
    details: Any = attention
    if (
        details.config._attn_implementation != SEGMENTED
        or details.head_dim % 2
        or any(True for _ in module.buffers())
    ):
        return None
    found = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    widths = dict.fromkeys(NORMS, matrices[QKV[0]].columns)
    if f"{HEAD_NORMS[0]}.weight" in found:
        widths |= dict.fromkeys(HEAD_NORMS, details.head_dim)
    known = {"packed", "lora", *(f"{path}.bias" for path in matrices)}
    if {n: shape for n, shape in found.items() if n not in known} != {
        f"{p}.weight": (w,) for p, w in widths.items()
    }:
        return None
    epsilons = {path: _epsilon(module.get_submodule(path)) for path in widths}
    return LayerShape(details.head_dim, float(details.scaling), epsilons)


def _epsilon(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


@torch.no_grad()
def _computes_formula(layer: QuantizedLayer, shape: LayerShape) -> bool:
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    def stand_in(linear: Any, gain: float) -> Callable[[Tensor], Tensor]:
        chosen = torch.randint(linear.in_features, (linear.out_features,), generator=generator, device="cpu")
        return lambda x: x.index_select(-1, chosen) * gain

    part: Callable[[str], Any] = layer.module.get_submodule
    linears = {path: stand_in(part(path), gain) for path, gain in _GAINS.items()}
    gains = {path: 1 + draw(len(part(path).weight)) / 4 for path in shape.epsilons}
    tokens = len(_TOKEN_SIZES)
    x = draw(1, tokens, len(gains[NORMS[0]])) * torch.tensor(_TOKEN_SIZES, device="cpu")[:, None]
    angles = draw(1, tokens, shape.head_width), draw(1, tokens, shape.head_width)
    segments = Segments(torch.tensor([0, tokens], dtype=torch.int32, device="cpu"), (tokens,))
    with ExitStack() as stack:
        for path, linear in linears.items():
            stack.enter_context(_replaced(part(path), "forward", linear))
        for path, gain in gains.items():
            stack.enter_context(_replaced(part(path), "weight", nn.Parameter(gain)))
        stack.enter_context(_evaluating(layer.module))
        stock = layer.stock_forward(
            x.clone(),
            attention_mask=segments,
            position_embeddings=angles,
            position_ids=torch.arange(tokens, device="cpu")[None] * _POSITION_STEP,
        )
    ours = _formula(x, linears, gains, angles, segments, shape)
    return isinstance(stock, Tensor) and bool(
        ((stock - ours).norm(dim=-1) <= _TOLERANCE * ours.norm(dim=-1)).all()
    )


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
def _replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        if isinstance(before, nn.Parameter):
            setattr(module, name, before)
        else:
            delattr(module, name)  # which uncovers the class's method


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(training)


def probe_around_experts(layer: QuantizedLayer) -> LayerShape | None:
    """Put a dense MLP in the mixture's place, and ask whether the layer is then a Llama layer."""
    name, matrices = layer.spec.name, layer.spec.matrices
    inside = [matrix for matrix in matrices if matrix.name.startswith(f"{name}.mlp.")]
    if not any(matrix.experts for matrix in inside):
        return None
    outside = [matrix for matrix in matrices if matrix not in inside]
    dense = [replace(inside[0], name=f"{name}.{path}.weight", experts=None) for path in (*GATE_UP, *DOWN)]
    stand_in, mixture = copy.copy(layer), layer.module.get_submodule("mlp")
    stand_in.spec = replace(layer.spec, matrices=(*outside, *dense))
    layer.module.mlp = _dense_twin(mixture, matrices[0].columns)
    try:
        return probe_layer(stand_in)
    finally:
        layer.module.mlp = mixture


def _dense_twin(mixture: nn.Module, width: int) -> Any:
    """To the layer it looks like `mixture`. Its projections have only a shape, and the probe gives them work."""
    twin: Any = copy.copy(mixture)
    vars(twin).update({**mixture._modules, **mixture._parameters, **mixture._buffers})
    twin._modules, twin._parameters, twin._buffers = {}, {}, {}
    for name in ("gate_proj", "up_proj", "down_proj"):
        setattr(twin, name, nn.Module())
        vars(getattr(twin, name)).update(in_features=width, out_features=width)
    twin.forward = lambda x: twin.down_proj(nn.functional.silu(twin.gate_proj(x)) * twin.up_proj(x))
    return twin
