"""Recognize attention: where its heads come from, what happens to them on the way, and what follows.

A first run has each input matrix give the numbers of its columns, so the queries, keys and values that reach
transformers' attention interface say where they came from. A second, on random values, is the proof.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from loftshard.hf.dry_run import TOKENS, replaced_forward
from loftshard.model.fused.probe.attention_stubs import Attended, stubbed_attention
from loftshard.model.fused.probe.latent_attention import probe_latent_attention
from loftshard.model.fused.probe.norm import normalize, probe_norm
from loftshard.model.fused.probe.stubs import Mismatch, close, draw_tokens, require, select
from loftshard.model.fused.recipe import (
    AttentionRecipe,
    Call,
    Columns,
    Heads,
    LatentAttentionRecipe,
    Sharing,
    StockRecipe,
)

_NORM_MARK = 2**20  # In the first run, norm number n only adds n times this. float32 holds the sum exactly.


def probe_attention(
    layer: nn.Module, stock: StockRecipe, call: Call, width: int
) -> AttentionRecipe | LatentAttentionRecipe:
    with stubbed_attention(layer, stock, call) as stubs:
        matrices, weights, (cos, sin) = stubs.matrices, stubs.weights, stubs.angles
        if sum(matrices.columns(matrix) != width for matrix in matrices.paths) > 1 and stubs.norms:
            return probe_latent_attention(layer, stubs, width)
        inputs, output = matrices.split(stubs.run, width)
        rows = [matrices.rows(matrix) for matrix in inputs]
        with ExitStack() as marking:
            for number, path in enumerate(stubs.norms, 1):
                mark = number * _NORM_MARK
                marking.enter_context(replaced_forward(layer.get_submodule(path), lambda x, m=mark: x + m))
            numbered = torch.arange(sum(rows), dtype=torch.float32, device="cpu").expand(1, TOKENS, -1)
            unturned = partial(stubs.run, angles=(torch.ones_like(cos), torch.zeros_like(sin)))
            matrices.run(
                unturned, draw_tokens(width), dict(zip(inputs, numbered.split(rows, -1), strict=True))
            )
        values = [draw_tokens(count) for count in rows]
        seen = matrices.run(stubs.run, draw_tokens(width), dict(zip(inputs, values, strict=True)))[1]
    _, traced, real = stubs.calls
    sharing = _sharing(real, call)

    qkv, unused = [], torch.ones(sum(rows), dtype=torch.bool, device="cpu")
    names = ("queries",) if sharing and sharing.reads else ("queries", "keys", "values")
    for name, marked, found in zip(names, traced.qkv, real.qkv, strict=False):
        numbers, number = marked[0, 0].long() % _NORM_MARK, int(marked[0, 0, 0, 0]) // _NORM_MARK
        columns = _columns(numbers, rows, name)
        unused[numbers.flatten()] = False
        heads, norm, across = select(values, columns), None, False
        if number:
            require(number in range(len(stubs.norms) + 1), f"its {name} go through several norms")
            path = stubs.norms[number - 1]
            across = len(weights.get(f"{path}.weight", ())) > columns.width
            spans = heads.flatten(2) if across else heads
            norm = probe_norm(layer, path, spans.shape[-1])
            heads = normalize(spans, norm, weights.get(norm.weight or "", spans)).view(heads.shape)
        qkv.append(Heads(columns, norm, _rotated(heads, found, cos, sin, name), across))
    require(len({heads.shape[-1] for heads in real.qkv}) == 1, "its heads differ in size")
    if len(qkv) > 1:
        _require_apart(qkv)

    mixed, gate = real.output, None
    if unused.any():
        require(int(unused.sum()) == mixed[0, 0].numel(), "its matrices give more than heads and a gate")
        gate = _columns(unused.nonzero().view(mixed.shape[2:]), rows, "gates")
        mixed = mixed * select(values, gate).sigmoid()
    require(close(seen[output], mixed.flatten(2)), "it changes attention's output")
    sinks = next((name for name, weight in weights.items() if weight is real.details.get("s_aux")), None)
    require(sinks or real.details.get("s_aux") is None, "it computes its sinks")
    for name in weights.keys() - {sinks, *(heads.norm.weight for heads in qkv if heads.norm)}:
        raise Mismatch(f"the fused attention has no {name}")
    return AttentionRecipe(
        inputs, output, tuple(qkv), gate, real.scale, real.details.get("softcap"), sinks,
        stubs.segments_key, stubs.angles_key, cos.shape[-1], sharing,
    )  # fmt: skip


def _sharing(attended: Attended, call: Call) -> Sharing | None:
    """How the keys and values that were attended to came out of a mapping, or went into it."""
    found = []
    for key, mapping in attended.mappings.items():
        for entry, left in mapping.items():
            pairs = zip(left, attended.qkv[1:], strict=False)
            same = len(left) == 2 and all(close(one.transpose(1, 2), other) for one, other in pairs)
            unchanged = call[key].get(entry) is left
            require(same or unchanged, "it passes more than its keys and values to another layer")
            found += [Sharing(key, entry, reads=unchanged)] if same else []
    require(len(found) < 2, "it shares keys twice")
    return next(iter(found), None)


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
