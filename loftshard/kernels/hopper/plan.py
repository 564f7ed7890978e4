"""How a dense GEMM is cut into tiles, so that every multiprocessor has about the same work."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from loftshard.kernels.hopper.config import STAGE_DEPTH, TileConfig

_MOST_PEERS = 15


class Plan(NamedTuple):
    """The first `sharers` workers share the depth of the first `shared_tiles` evenly, which is called stream-K."""

    workers: int
    tile_tokens: int
    shared_tiles: int = 0
    sharers: int = 0


def plans(tiles: TileConfig, tokens: int, width: int, depth: int, multiprocessors: int) -> Iterator[Plan]:
    workers, stages = multiprocessors // tiles.cluster, math.ceil(depth / STAGE_DEPTH)
    for size in tiles.sizes:
        count = _count(tiles, size, tokens, width)
        yield Plan(min(count, workers), size)
        if left := count % workers:
            most = left * min(stages, _MOST_PEERS)
            for sharers in {min(workers, most), min(workers // left * left, most)} - {left}:
                yield Plan(workers if count > workers else sharers, size, left, sharers)
        if size >= tokens:
            break


def microseconds(
    plan: Plan, tiles: TileConfig, tokens: int, width: int, depth: int, multiprocessors: int
) -> float:
    """Less the time that every launch takes. It was fitted on Llama-3-8B's matrices, on an H200."""
    size, count = plan.tile_tokens, _count(tiles, plan.tile_tokens, tokens, width)
    rounds, handing_on = float(math.ceil((count - plan.shared_tiles) / plan.workers)), 0.0
    if plan.sharers:
        rounds += plan.shared_tiles / plan.sharers
        uneven = plan.sharers % plan.shared_tiles > 0
        handing_on = 1.5 + size * (0.004 * plan.sharers / plan.shared_tiles + 0.012 * uneven)
    # Large tiles run at the power limit, where an idle multiprocessor lets the others run faster.
    idle = rounds - count * tiles.cluster / multiprocessors
    return (rounds - idle * size / 512) * depth / 64 * (0.17 + 0.0023 * size) + handing_on


def _count(tiles: TileConfig, size: int, tokens: int, width: int) -> int:
    return math.ceil(tokens / size) * math.ceil(width / tiles.outputs)


@lru_cache(maxsize=2**14)
def best_plan(tiles: TileConfig, tokens: int, width: int, depth: int, multiprocessors: int) -> Plan:
    choices = plans(tiles, tokens, width, depth, multiprocessors)
    return min(choices, key=lambda plan: microseconds(plan, tiles, tokens, width, depth, multiprocessors))
