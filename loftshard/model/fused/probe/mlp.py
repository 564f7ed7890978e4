"""Recognize a gated MLP, with gate and up as two matrices or as the halves of one."""

from collections.abc import Callable
from itertools import permutations, product
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from loftshard.model.fused.probe.stubs import Matrices, Mismatch, close, draw_tokens, require, select
from loftshard.model.fused.recipe import Columns, MlpRecipe


def probe_mlp(layer: nn.Module, path: str, run: Callable[[Tensor], Any], width: int) -> MlpRecipe:
    """`run` calls the module at `path` as the layer does."""
    matrices = Matrices(layer, path)
    known = {f"{matrix}.bias" for matrix in matrices.paths}
    for name in layer.get_submodule(path).state_dict(prefix=f"{path}."):
        require(name in known, f"the fused MLP has no {name}")
    inputs, output = matrices.split(run, width)
    outputs = {matrix: draw_tokens(matrices.rows(matrix)) for matrix in inputs}
    found = matrices.run(run, draw_tokens(width), outputs)[1][output]
    inner = found.shape[-1]
    halves = [
        Columns(index, start, 1, inner, inner)
        for index, matrix in enumerate(inputs)
        for start in range(0, matrices.rows(matrix), inner)
    ]
    require(len(halves) == 2 and sum(map(matrices.rows, inputs)) == 2 * inner, "it is not a gated MLP")
    for (gate, up), is_gelu in product(permutations(halves), (False, True)):
        g, u = (select(list(outputs.values()), columns).flatten(2) for columns in (gate, up))
        if close(found, activated(g, is_gelu) * u):
            return MlpRecipe(inputs, output, gate, up, is_gelu)
    raise Mismatch("its gate is neither SiLU nor GELU's tanh form")


def activated(gate: Tensor, is_gelu: bool) -> Tensor:
    return gelu(gate, approximate="tanh") if is_gelu else silu(gate)
