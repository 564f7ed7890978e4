"""Launch the Triton attention kernels, with the tile configs that suit a head's width and the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
import triton
from torch import Tensor

from loftshard.data.prefix_tree import PrefixTree
from loftshard.kernels.attention.flash import (
    attention_forward,
    attention_key_value_gradients,
    attention_query_gradient,
)
from loftshard.kernels.attention.spans import reach_of, spans_of
from loftshard.kernels.dispatch import is_hopper
from loftshard.kernels.launch import Launch, ceil_div, compiling_together


@dataclass(frozen=True)
class AttentionTileConfig:
    held: int
    streamed: int
    warps: int
    stages: int
    split: int = 1


_Tiles = AttentionTileConfig
# By padded width: for forward, for the queries' gradient, and for the keys' and values', together or each alone.
# Each is the quickest of two to five on an H200, on 4,096 tokens.
HOPPER_TILES = {
    64: (_Tiles(64, 32, 4, 2),) * 3,
    128: (_Tiles(64, 64, 4, 2), _Tiles(64, 64, 4, 2), _Tiles(64, 32, 4, 3)),
    256: (_Tiles(128, 64, 8, 2), _Tiles(128, 32, 8, 3), _Tiles(64, 64, 8, 2)),
    512: (_Tiles(128, 32, 8, 2, 2), _Tiles(64, 32, 8, 1), _Tiles(64, 32, 8, 1), _Tiles(128, 64, 8, 1, 2)),
}
# These fit the 99 KiB of shared memory that a consumer GPU has, and AMD's 64.
SMALL_TILES = {
    64: (_Tiles(64, 64, 4, 2),) * 3,
    128: (_Tiles(64, 32, 4, 2),) * 3,
    256: (_Tiles(32, 32, 4, 2), *(_Tiles(32, 16, 4, 2),) * 2),
    512: (_Tiles(16, 16, 4, 1),) * 3,
}


class _TiledLaunch:
    def __init__(self, kernel: Any, tiles: AttentionTileConfig, **fixed: Any) -> None:
        self._across, self.tiles = fixed["HEADS"] * tiles.split, tiles
        self.launch = Launch(
            kernel, **fixed, HELD=tiles.held, STREAMED=tiles.streamed, SPLIT=tiles.split,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    def __call__(self, *tensors: Tensor, tree: Sequence[Tensor] = ()) -> None:
        tokens = tensors[0].shape[0]
        self.launch((self._across, ceil_div(tokens, self.tiles.held), 1), *tensors, tokens, *tree)


def tile_configs(device: torch.device) -> dict[int, Any]:
    return HOPPER_TILES if is_hopper(device) else SMALL_TILES


def make_launches(
    configs: dict[int, Any],
    layouts: Sequence[tuple[int, int, int]],
    scale: float,
    softcap: float,
    tree: bool = False,
) -> list[_TiledLaunch]:
    """`layouts` has the heads, the width and the token stride of query, key and value."""
    (heads, width, q_stride), (key_heads, _, k_stride), (_, v_width, v_stride) = layouts
    padded, v_padded = (max(triton.next_power_of_2(size), 32) for size in (width, v_width))
    forward, queries, *others = configs[max(padded, v_padded, 64)]
    fixed: dict[str, Any] = {"HEADS": heads, "GROUP": heads // key_heads, "SCALE": scale, "SOFTCAP": softcap}
    fixed |= {"Q_STRIDE": q_stride, "K_STRIDE": k_stride, "V_STRIDE": v_stride}
    fixed |= {"WIDTH": width, "PADDED": padded, "V_WIDTH": v_width, "V_PADDED": v_padded}
    no_lasts, no_firsts = ({} if tree else {name: None, "spans": None} for name in ("lasts", "firsts"))
    launches = [
        _TiledLaunch(attention_forward, forward, **fixed, **no_lasts),
        _TiledLaunch(attention_query_gradient, queries, **fixed, **no_lasts),
    ]
    for index, tiles in enumerate(others):
        wanted = {"KEYS": index == 0, "VALUES": index == len(others) - 1}
        launches.append(_TiledLaunch(attention_key_value_gradients, tiles, **fixed, **no_firsts, **wanted))
    return launches


def compile_together(launches: Sequence[_TiledLaunch], dtype: torch.dtype, tree: bool = False) -> list[Any]:
    inputs, wide = (dtype, dtype, dtype, torch.int32, dtype, torch.float32), torch.float32
    own = [(), (dtype, wide, dtype), (wide, dtype, dtype), (wide, dtype, dtype)]
    last = (1, torch.int32, torch.int32) if tree else (1,)
    with compiling_together():
        return [
            tiled.launch.compile(*inputs, *more, *last) for tiled, more in zip(launches, own, strict=False)
        ]


@cache
def _compiled(device: torch.device, dtype: torch.dtype, tree: bool, *details: Any) -> list[_TiledLaunch]:
    launches = make_launches(tile_configs(device), *details, tree=tree)  # type: ignore[misc]
    compile_together(launches, dtype, tree)
    return launches


def prepare(
    qkv: Sequence[Tensor], scale: float, softcap: float | None, tree: bool = False
) -> tuple[list[Tensor], list[_TiledLaunch]]:
    """The kernels take any stride between tokens, and none between heads. The first call compiles them all."""
    parts = [part if part.stride()[1:] == (part.shape[2], 1) else part.contiguous() for part in qkv]
    layouts = tuple((*part.shape[1:], part.stride(0)) for part in parts)
    return parts, _compiled(qkv[0].device, qkv[0].dtype, tree, layouts, scale, softcap or 0.0)


@dataclass(frozen=True)
class TritonAttention:
    firsts: Tensor  # int32 [tokens]: the first key that each query sees
    lasts: Tensor  # and the last query that sees each key
    scale: float
    softcap: float | None
    tree: PrefixTree | None = None
    window: int | None = None  # of a tree

    @classmethod
    def over_tree(
        cls, tree: PrefixTree, window: int | None, scale: float, softcap: float | None, device: torch.device
    ) -> Self:
        return cls(*tree.table(reach_of, window, device), scale, softcap, tree, window)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        tokens, heads, _ = query.shape
        qkv, (forward, *_) = prepare((query, key, value), self.scale, self.softcap, bool(self.tree))
        output = query.new_empty((tokens, heads, value.shape[2]))
        logsumexp = query.new_empty((1, heads, tokens), dtype=torch.float32)
        forward(*qkv, self.firsts, output, logsumexp, tree=self._tree_tables(forward, True))
        return output, logsumexp

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Sequence[Tensor]:
        qkv, (_, of_queries, *of_others) = prepare(
            (query, key, value), self.scale, self.softcap, bool(self.tree)
        )
        d_output, deltas = d_output.contiguous(), torch.empty_like(logsumexp)
        d_query, d_key, d_value = (query.new_empty(like.shape) for like in (query, query, output))
        tables = self._tree_tables(of_queries, True)
        of_queries(*qkv, self.firsts, d_output, logsumexp, output, deltas, d_query, tree=tables)
        for launch in of_others:
            tables = self._tree_tables(launch, False)
            launch(*qkv, self.lasts, d_output, logsumexp, deltas, d_key, d_value, tree=tables)
        if key.shape[1] < query.shape[1]:
            d_key, d_value = (d.unflatten(1, (key.shape[1], -1)).sum(2) for d in (d_key, d_value))
        return d_query, d_key, d_value

    def _tree_tables(self, launch: _TiledLaunch, holds_queries: bool) -> Sequence[Tensor]:
        if not self.tree:
            return ()
        sizes = launch.tiles.held, launch.tiles.streamed
        spans = self.tree.table(spans_of, self.window, *sizes, holds_queries, self.firsts.device)
        return self.lasts if holds_queries else self.firsts, spans
