"""Let a layer run forward several times before one backward, as a preference or contrastive loss makes it do.

ZeRO-3 queues a leaf's gradients for reduction each time that backward leaves the layer. Autograd delivers them
only the last time, so zeros are queued before that, and a bucket that comes to hold both is an assertion error.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor


def allow_repeated_forward(parameters: Iterable[Any]) -> None:
    for parameter in parameters:
        if parameter.requires_grad:
            parameter.register_hook(partial(_reduce_if_queued, parameter))


def _reduce_if_queued(parameter: Any, _: Tensor) -> None:
    """Runs just before the gradient arrives."""
    if parameter.grad is not None:
        optimizer = parameter._z3_optimizer
        reduce_bucket = optimizer._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads
        reduce_bucket(optimizer.get_param_comm_dtype(parameter))
