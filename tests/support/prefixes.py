"""Sequences with prefixes in common, and any function of one sequence run on each of a tree's paths alone."""

import numpy as np
import torch

from loftshard.data.prefix_tree import PrefixTree
from loftshard.model.attention import Segments


def forking(scale=1, vocab_size=260):
    """Nested forks, one token apart too; a duplicate; a prefix of another; and two that share nothing with the rest."""
    random = np.random.default_rng(0)

    def then(start, count):
        return np.concatenate([start, random.integers(4, vocab_size, count * scale)]).astype(np.int64)

    trunk, other = then([], 24), then([], 11)
    branch = then(trunk[: 9 * scale], 12)
    ids = [
        branch,
        then(trunk[: 9 * scale + 1], 2),
        other,
        trunk,
        then(branch[: 15 * scale], 5),
        trunk[: 17 * scale],
    ]
    ids += [branch, then(trunk[:1], 4), then(trunk[: 9 * scale], 1)]
    return [(each, random.random(len(each)) < 0.7) for each in ids]


def tree_of(lengths, parents, window=None, device="cpu"):
    bounds = np.cumsum([0, *lengths])
    tree = PrefixTree(bounds, np.array(parents))
    return Segments(torch.from_numpy(bounds).int().to(device), tuple(lengths), window, tree=tree)


def along_paths(function, segments, *tensors):
    """`function` of the [tokens, ...] tensors, for each node on its own copy of all that leads to it."""
    paths, outputs, parents = {-1: []}, [], segments.tree.parents.tolist()
    for node, own in enumerate(torch.arange(sum(segments.lengths)).split(segments.lengths)):
        paths[node] = paths[parents[node]] + own.tolist()
        outputs.append(function(*(tensor[paths[node]] for tensor in tensors))[-len(own) :])
    return torch.cat(outputs)
