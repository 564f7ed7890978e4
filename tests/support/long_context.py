"""A model's gradients with and without tiling and offloading, and the memory that they take."""

import weakref
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from loftshard.data.batch import collate


def rows_of(lengths):
    random = np.random.default_rng(0)
    return collate([[(random.integers(4, 260, n), np.ones(n, dtype=bool)) for n in row] for row in lengths])


def gradients(model, batch, recomputed=0, tile_tokens=None, offloaded=0):
    """The log-probabilities, and the gradient of their sum for all that is trained."""
    with patch("loftshard.model.causal_lm.TILE_TOKENS", tile_tokens):
        model.set_tiling(tile_tokens is not None)
    model.train().recompute_first(recomputed, offloaded)
    torch.manual_seed(0)
    logprobs = model(batch)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return logprobs.detach(), torch.cat([g.flatten() for g in torch.autograd.grad(logprobs.sum(), trained)])


class PeakMemory(TorchDispatchMode):
    """Counts what operators allocate on the CPU. Plain bytes, which is how activations are offloaded, are left out."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {t.untyped_storage().data_ptr() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in given and tensor.dtype is not torch.uint8:
                self._live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self._live.values()))
        return result
