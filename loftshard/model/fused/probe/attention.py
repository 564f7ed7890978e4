"""Recognize attention: where its heads come from, what happens to them on the way, and what follows.

A first run has each input matrix give the numbers of its columns, so the queries, keys and values that reach
transformers' attention interface say where they came from. A second, on random values, is the proof.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from loftshard.hf.dry_run import TOKENS, replaced_forward
from loftshard.model.attention import SEGMENTED, Segments
from loftshard.model.fused.probe.norm import looks_like_a_norm, normalize, probe_norm
from loftshard.model.fused.probe.stubs import (
    Matrices,
    Mismatch,
    close,
    draw,
    draw_tokens,
    replaced_tensor,
    require,
    select,
)
from loftshard.model.fused.recipe import AttentionRecipe, Call, Columns, Heads, Key, Norm, StockRecipe, invoke

_NORM_MARK = 2**20  # In the first run, norm number n only adds n times this. float32 holds the sum exactly.


@dataclass(frozen=True)
class _Attended:
    """One call of the attention interface. Tensors are [1, TOKENS, heads, width]."""

    qkv: list[Tensor]
    mask: Any
    details: dict[str, Any]
    output: Tensor


@contextmanager
def _recording_attention() -> Iterator[list[_Attended]]:
    calls: list[_Attended] = []

    def record(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **details: Any) -> Any:
        output = draw_tokens(q.shape[1] * v.shape[-1]).unflatten(-1, (q.shape[1], -1))
        calls.append(_Attended([part.transpose(1, 2) for part in (q, k, v)], attention_mask, details, output))
        return output.clone(), None

    real = AttentionInterface()[SEGMENTED]
    AttentionInterface.register(SEGMENTED, record)
    try:
        yield calls
    finally:
        AttentionInterface.register(SEGMENTED, real)


def probe_attention(layer: nn.Module, stock: StockRecipe, call: Call, width: int) -> AttentionRecipe:
    module, matrices = layer.get_submodule(stock.path), Matrices(layer, stock.path)
    segments = next(key for key in stock.passed.values() if isinstance(call[key], Segments))
    angles = next((key for key in stock.passed.values() if _are_angles(call[key])), None)
    angle_width = 0 if angles is None else call[angles][0].shape[-1]
    norms = [f"{stock.path}.{name}" for name, child in module.named_children() if _may_be_head_norm(child)]
    biases = {f"{matrix}.bias" for matrix in matrices.paths}
    shapes = {n: t.shape for n, t in module.state_dict(prefix=f"{stock.path}.").items() if n not in biases}

    def runner(cos: Tensor, sin: Tensor) -> Callable[[Tensor], Any]:
        turned: dict[Key, Any] = {} if angles is None else {angles: (cos, sin)}
        return lambda x: invoke(module, stock.bind(x, {**call, **turned}))

    with ExitStack() as stack:
        calls = stack.enter_context(_recording_attention())
        weights = {n: stack.enter_context(replaced_tensor(layer, n, draw(*s))) for n, s in shapes.items()}
        cos, sin = draw(1, TOKENS, angle_width), draw(1, TOKENS, angle_width)
        inputs, output = matrices.split(runner(cos, sin), width)
        require(
            len(calls) == 1 and calls[0].mask is call[segments], "it does not attend once, over cu_seqlens"
        )
        rows = [matrices.rows(matrix) for matrix in inputs]
        with ExitStack() as marking:
            for number, path in enumerate(norms, 1):
                mark = number * _NORM_MARK
                marking.enter_context(replaced_forward(layer.get_submodule(path), lambda x, m=mark: x + m))
            numbered = torch.arange(sum(rows), dtype=torch.float32, device="cpu").expand(1, TOKENS, -1)
            unturned = runner(torch.ones_like(cos), torch.zeros_like(sin))
            matrices.run(
                unturned, draw_tokens(width), dict(zip(inputs, numbered.split(rows, -1), strict=True))
            )
        values = [draw_tokens(count) for count in rows]
        seen = matrices.run(runner(cos, sin), draw_tokens(width), dict(zip(inputs, values, strict=True)))[1]
    _, traced, real = calls

    qkv, unused = [], torch.ones(sum(rows), dtype=torch.bool, device="cpu")
    for name, marked, found in zip(("queries", "keys", "values"), traced.qkv, real.qkv, strict=True):
        numbers, number = marked[0, 0].long() % _NORM_MARK, int(marked[0, 0, 0, 0]) // _NORM_MARK
        columns = _columns(numbers, rows, name)
        unused[numbers.flatten()] = False
        norm = probe_norm(layer, norms[number - 1], columns.width) if number else None
        heads = _normalized(select(values, columns), norm, weights)
        qkv.append(Heads(columns, norm, _rotated(heads, found, cos, sin, name)))
    _require_apart(qkv)

    mixed, gate = real.output, None
    if unused.any():
        require(int(unused.sum()) == mixed[0, 0].numel(), "its matrices give more than heads and a gate")
        gate = _columns(unused.nonzero().view(mixed.shape[2:]), rows, "gates")
        mixed = mixed * select(values, gate).sigmoid()
    require(close(seen[output], mixed.flatten(2)), "it changes attention's output")
    sinks = next((name for name, weight in weights.items() if weight is real.details.get("s_aux")), None)
    require(sinks or real.details.get("s_aux") is None, "it computes its sinks")
    for name in shapes.keys() - {sinks, *(heads.norm.weight for heads in qkv if heads.norm)}:
        raise Mismatch(f"the fused attention has no {name}")
    scale = real.details.get("scaling")
    return AttentionRecipe(
        inputs, output, tuple(qkv), gate, qkv[0].columns.width ** -0.5 if scale is None else float(scale),
        real.details.get("softcap"), sinks, segments, angles, angle_width,
    )  # fmt: skip


def _are_angles(value: Any) -> bool:
    return isinstance(value, tuple) and [getattr(part, "ndim", 0) for part in value] == [3, 3]


def _may_be_head_norm(child: nn.Module) -> bool:
    return looks_like_a_norm(child) and not hasattr(child, "in_features")


def _columns(numbers: Tensor, rows: Sequence[int], name: str) -> Columns:
    """From the number of each element's column [heads, width], counted across all the input matrices."""
    (count, width), first = numbers.shape, int(numbers[0, 0])
    stride = int(numbers[1, 0]) - first if count > 1 else width
    regular = first + stride * torch.arange(count, device="cpu")[:, None] + torch.arange(width, device="cpu")
    for matrix, end in enumerate(accumulate(rows)):
        begin = end - rows[matrix]
        if begin <= first and numbers[-1, -1] < end and stride >= width and torch.equal(numbers, regular):
            return Columns(matrix, first - begin, count, width, stride)
    raise Mismatch(f"its {name} are not heads cut from one matrix's output")


def _normalized(heads: Tensor, norm: Norm | None, weights: dict[str, Tensor]) -> Tensor:
    return heads if norm is None else normalize(heads, norm, weights.get(norm.weight or "", heads))


def _rotated(heads: Tensor, found: Tensor, cos: Tensor, sin: Tensor, name: str) -> int:
    """How many elements of `heads` must turn to give `found`."""
    if close(found, heads):
        return 0
    for repeats in (1, 2):  # There is an angle for each element, or for each pair.
        rotated = repeats * cos.shape[-1]
        if 0 < rotated <= heads.shape[-1] and rotated % 2 == 0:
            one, two, rest = heads.tensor_split([rotated // 2, rotated], -1)
            c, s = (angle.tile(repeats)[:, :, None] for angle in (cos, sin))
            turned = torch.cat([one, two], -1) * c + torch.cat([-two, one], -1) * s
            if close(found, torch.cat([turned, rest], -1)):
                return rotated
    raise Mismatch(f"its {name} go through more than an RMSNorm and RoPE by halves")


def _require_apart(qkv: Sequence[Heads]) -> None:
    """Only keys and values may share their columns, and only behind norms, which leave them as they are."""
    query, key, value = qkv
    require(query.columns not in (key.columns, value.columns), "its queries are also its keys or values")
    require(key.columns != value.columns or (key.norm and value.norm), "its keys are also its values")
    require(len({heads.columns.width for heads in qkv}) == 1, "its heads differ in size")
