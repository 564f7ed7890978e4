"""What the Triton attention kernels need to know of a prefix tree: its mask, and the blocks that each tile can skip.

Query i sees key j if firsts[i] <= j <= i <= lasts[j]. The last test makes j an ancestor of i. Ancestors lie in the
order of their positions, so the first test is the window.
"""

import numpy as np
import torch
from torch import Tensor

from loftshard.data.prefix_tree import PrefixTree
from loftshard.kernels.upload import upload


def reach_of(tree: PrefixTree, window: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """`firsts` and `lasts`."""
    return upload(tree.table(_firsts, window), device), upload(tree.lasts, device)


def spans_of(
    tree: PrefixTree, window: int | None, held: int, streamed: int, holds_queries: bool, device: torch.device
) -> Tensor:
    """For each tile of `held` tokens, the runs of blocks of `streamed` that it needs from the other side.

    Tile t's runs are pairs of a first token and an end. They lie from `spans[t]` to `spans[t + 1]` in `spans` itself.
    """
    query_block, key_block = (held, streamed) if holds_queries else (streamed, held)
    queries, keys = (np.arange(0, tree.bounds[-1], size) for size in (query_block, key_block))
    firsts, lasts = (
        np.minimum.reduceat(tree.table(_firsts, window), queries),
        np.maximum.reduceat(tree.lasts, keys),
    )
    queries, firsts = queries[:, None], firsts[:, None]
    needed = (firsts < keys + key_block) & (keys < queries + query_block) & (queries <= lasts)
    needed = needed if holds_queries else needed.T
    tiles, edges = np.nonzero(np.diff(needed, prepend=False, append=False))
    starts = len(needed) + 1 + np.searchsorted(tiles, np.arange(len(needed) + 1))
    return upload(np.concatenate([starts, edges * streamed]), device)


def _firsts(tree: PrefixTree, window: int | None) -> np.ndarray:
    return tree.ancestors([window - 1])[0].clip(min=0) if window else np.zeros_like(tree.lasts)
