"""Prove that a layer with experts is a Llama layer in all but its MLP, which is what `ExpertsLayer` needs."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from train.model.fused_probe import DOWN, GATE_UP, LayerShape, probe_layer
from train.model.layers import PackedLayer


def probe_around_experts(layer: PackedLayer) -> LayerShape | None:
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
