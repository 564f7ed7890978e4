"""Take the needless host work out of ZeRO-3's hooks. What it gathers, frees and reduces stays the same.

As shipped, the hooks walk a module's tree at every fetch and release, build debug lines that nobody
prints, and free and gather the frozen norms again at every step. That takes longer than a short step.

Let a layer run forward several times before one backward, as a preference or contrastive loss makes it do.

ZeRO-3 queues a leaf's gradients for reduction each time that backward leaves the layer. Autograd delivers them
only the last time, so zeros are queued before that, and a bucket that comes to hold both is an assertion error.
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# A module's own parameters, and all those below it. No parameter is replaced while an engine runs.
_listed: WeakKeyDictionary[nn.Module, tuple[list[nn.Parameter], list[nn.Parameter]]] = WeakKeyDictionary()


def trim_host_work(engine: Any) -> None:
    """Call this on each new DeepSpeed engine."""
    from deepspeed import get_accelerator
    from deepspeed.runtime.zero import (
        parameter_offload,
        partition_parameters,
        partitioned_param_coordinator,
        stage3,
    )
    from deepspeed.utils import nvtx

    nvtx.enable_nvtx = False
    for library in (parameter_offload, partition_parameters, partitioned_param_coordinator, stage3):
        library.print_rank_0 = _do_nothing
    partition_parameters.see_memory_usage = _do_nothing
    partition_parameters.debug_param2name_id_shape_device = _do_nothing
    _trim_accelerator(get_accelerator())
    parameter_offload.iter_params = partitioned_param_coordinator.iter_params = _parameters_of

    _listed.clear()
    modules = list(engine.module.modules())
    engine.module.modules = modules.__iter__
    for module in modules:
        for name in vars(module).keys() & {"pre_bwd_fn", "post_bwd_fn"}:
            forward = vars(module)[name].forward  # Autograd would work out its signature at every call.
            forward.__signature__ = inspect.signature(forward)
    if hasattr(engine.optimizer, "parameter_offload"):  # An engine that only runs forward takes no steps.
        _keep_frozen_vectors(engine.optimizer)


@contextmanager
def reducing_in_the_background(optimizer: Any) -> Iterator[None]:
    """Around a backward pass, at whose end the host would wait for the reductions. The device waits instead."""
    stream = optimizer.reduce_and_partition_stream
    if not isinstance(stream, torch.cuda.Stream):
        yield
        return
    vars(stream)["synchronize"] = lambda: torch.cuda.current_stream(stream.device_index).wait_stream(stream)
    try:
        yield
    finally:
        del vars(stream)["synchronize"]


def spare_compiler_import() -> None:
    """Call this before the first engine, which would import all of torch's compiler for Muon's sake."""
    with patch("torch.compile", lambda function=None, **_: function or (lambda later: later)):
        import deepspeed.runtime.zero.muon.original_muon  # noqa: F401


@cache
def _trim_accelerator(hardware: Any) -> None:
    # Each reduction asks for this, and on CPU the answer takes a subprocess.
    hardware.device_count = cache(hardware.device_count)
    if hardware.device_name() == "cuda":
        # Given no index, torch.cuda first works out which kind of device exists: a thousand times a step.
        hardware.current_stream = lambda device_index=None: torch.cuda.current_stream(
            torch.cuda.current_device() if device_index is None else device_index
        )
        hardware.stream = _on_cuda_stream


@contextmanager
def _on_cuda_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    before = torch.cuda.current_stream(stream.device_index)
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)


def _keep_frozen_vectors(optimizer: Any) -> None:
    """A step frees every parameter, in case it changes, and then gathers the small ones again."""
    kept = {parameter for parameter in optimizer.persistent_parameters if not parameter.requires_grad}
    optimizer.persistent_parameters = [p for p in optimizer.persistent_parameters if p not in kept]
    others = [parameter for parameter in optimizer.module.parameters() if parameter not in kept]
    coordinator = optimizer.parameter_offload.get_param_coordinator()
    optimizer._partition_all_parameters = lambda: coordinator.release_and_reset_all(others)


def _parameters_of(module: Any, recurse: bool = False) -> Iterable[nn.Parameter]:
    if isinstance(module, list):
        return module
    if module not in _listed:
        _listed[module] = list(module.parameters(recurse=False)), list(module.parameters())
    external = vars(module).get("_external_params")
    return [*_listed[module][recurse], *external.values()] if external else _listed[module][recurse]


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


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
