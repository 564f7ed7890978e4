"""How a dense GEMM is cut into tiles, so that every multiprocessor has about the same work."""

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
    workers, stages = multiprocessors // tiles.cluster, -(-depth // STAGE_DEPTH)
    for size in tiles.sizes:
        count = -(-tokens // size) * -(-width // tiles.outputs)
        yield Plan(min(count, workers), size)
        if left := count % workers:
            most = left * min(stages, _MOST_PEERS)
            for sharers in {min(workers, most), min(workers // left * left, most)} - {left}:
                yield Plan(workers if count > workers else sharers, size, left, sharers)
        if size >= tokens:
            break


def microseconds(plan: Plan, tiles: TileConfig, tokens: int, width: int, depth: int) -> float:
    size = plan.tile_tokens
    count = -(-tokens // size) * -(-width // tiles.outputs)
    tile = depth / 64 * max(4 * size, 450) / 1700
    time = -(-(count - plan.shared_tiles) // plan.workers) * (tile + 1)
    if plan.sharers:
        time += (
            tile * plan.shared_tiles / plan.sharers
            + 2
            + size / 64 * (1 + plan.sharers / plan.shared_tiles / 2)
        )
    return time


@lru_cache(maxsize=2**14)
def best_plan(tiles: TileConfig, tokens: int, width: int, depth: int, multiprocessors: int) -> Plan:
    choices = plans(tiles, tokens, width, depth, multiprocessors)
    return min(choices, key=lambda plan: microseconds(plan, tiles, tokens, width, depth))
