"""Every patch of DeepSpeed. `tests/train/zero/test_internals.py` fails when DeepSpeed moves what one relies on.

None changes what ZeRO-3 computes. Most remove host work: as shipped, its hooks walk a module's
tree at every fetch and release, format debug lines that nobody prints, and free and all-gather the frozen norms
again at every step, which together take longer than a short step on the GPU.

DeepSpeed is imported inside the functions, because `train.zero.init` must set it up first.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# The autograd functions that ZeRO-3 stores on each module, to run its hooks in backward.
_BACKWARD_FUNCTIONS = ("pre_bwd_fn", "post_bwd_fn")

# A module's own parameters, and all those below it. No parameter is replaced while an engine runs.
_parameter_lists: WeakKeyDictionary[nn.Module, tuple[list[nn.Parameter], list[nn.Parameter]]] = (
    WeakKeyDictionary()
)


# At import. These last for the whole process.


def skip_shm_op() -> None:
    """On CPU, joining a process group would compile a shared-memory operator that only inference uses."""
    import deepspeed.comm.torch  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = _do_nothing  # type: ignore[attr-defined]


def skip_compiler_import() -> None:
    """The first engine would import all of torch.compile, to decorate the Muon optimizer's functions."""
    with _replaced(torch, "compile", lambda function=None, **_: function or (lambda later: later)):
        import deepspeed.runtime.zero.muon.original_muon  # noqa: F401


# When an engine is made, and when it is destroyed.


def flattening_on_device() -> AbstractContextManager[None]:
    """Around `deepspeed.initialize`, whose copy of the trained partitions via the host slows a BAdam switch."""
    from deepspeed.runtime.zero import stage3

    return _replaced(stage3, "defragment", _flatten)


def trim_host_work(engine: Any) -> None:
    """Call this on each new engine. What it replaces in DeepSpeed's modules lasts for the whole process."""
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

    _parameter_lists.clear()
    modules = list(engine.module.modules())
    engine.module.modules = modules.__iter__
    for module in modules:
        for name in vars(module).keys() & _BACKWARD_FUNCTIONS:
            forward = vars(module)[name].forward  # Autograd would work out its signature at every call.
            forward.__signature__ = inspect.signature(forward)
    if hasattr(engine.optimizer, "parameter_offload"):  # An engine that only runs forward takes no steps.
        _keep_frozen_vectors(engine.optimizer)


def limit_released_memory(engine: Any, limit_bytes: int) -> None:
    """Make the host wait for the GPU before it all-gathers far ahead.

    A layer that the host has released stays in memory until the GPU has run it. ZeRO-3's own limit counts events
    on the all-gather stream, which does not wait for compute, so on a fast link such layers pile up. Here they
    take at most `limit_bytes`, or one module if that is larger: so the GPU always has work queued.
    """
    from deepspeed import get_accelerator
    from deepspeed.utils import z3_leaf_module

    coordinator = _coordinator(engine)
    stock = coordinator.release_sub_module
    queued: deque[tuple[Any, int]] = deque()

    def release(module: nn.Module, forward: bool = False) -> None:
        parameters = _parameters_of(module, recurse=z3_leaf_module(module))
        before = _gathered_bytes(parameters)
        stock(module, forward)
        if before and (freed := before - _gathered_bytes(parameters)):
            queued.append((get_accelerator().current_stream().record_event(), freed))
            while len(queued) > 1 and sum(size for _, size in queued) > limit_bytes:
                queued.popleft()[0].synchronize()

    coordinator.release_sub_module = release


def count_gathers(engine: Any, count: Callable[[int], object]) -> None:
    """Call `count` with the size in bytes of each all-gather that ZeRO-3's hooks start."""
    coordinator = _coordinator(engine)
    stock = coordinator._PartitionedParameterCoordinator__all_gather_params

    def gather(parameters: Iterable[Any], forward: bool) -> None:
        missing = (p for p in parameters if p.ds_status.name == "NOT_AVAILABLE")
        count(sum(p.ds_numel_aligned * p.element_size() for p in missing))
        stock(parameters, forward)

    coordinator._PartitionedParameterCoordinator__all_gather_params = gather


def keep_gathered(parameter: Any) -> None:
    """ZeRO-3's hooks never release what they take for another module's parameter, even before they have a trace."""
    parameter.is_external_param = True


def stop_fetching(engine: Any) -> None:
    """For a single rank that offloads nothing, where each partition is its whole parameter.

    The hooks that fetch and release would only swap one view for another, and take a third of a short step.
    The parameters stay whole until `empty_partition_cache`. Gradients and the update are ZeRO-3's as ever.
    """
    getattr(engine.optimizer, "parameter_offload", engine.optimizer)._remove_module_hooks()
    for parameter in engine.module.parameters():
        parameter.data = parameter.ds_tensor.data.view(parameter.ds_shape)
        parameter.ds_status = type(parameter.ds_status).AVAILABLE
    engine.optimizer._partition_all_parameters, engine.optimizer.persistent_parameters = _do_nothing, []


def remove_backward_functions(model: nn.Module) -> None:
    """After `engine.destroy()`, which leaves them. They hold the old engine, and a new one would keep them."""
    vars(model).pop("modules", None)  # `trim_host_work`'s list, which would lack a module that is added later
    for module in model.modules():
        for name in _BACKWARD_FUNCTIONS:
            vars(module).pop(name, None)


# Within a step.


def reducing_in_the_background(optimizer: Any) -> AbstractContextManager[None]:
    """Around a backward pass, at whose end the host would wait for the reduce-scatter. The GPU waits instead."""
    stream = optimizer.reduce_and_partition_stream
    if not isinstance(stream, torch.cuda.Stream):
        return nullcontext()
    return _replaced(
        stream, "synchronize", lambda: torch.cuda.current_stream(stream.device_index).wait_stream(stream)
    )


def using_grad_norm(optimizer: Any, norm_of: Callable[[list[Tensor]], float]) -> AbstractContextManager[None]:
    """Around `engine.step()`: get the global gradient norm from `norm_of(this rank's gradient partitions)`.

    DeepSpeed's own makes a float64 copy of each gradient, and has a host sync for each of its sub-groups.
    """

    def norms() -> list[Tensor]:
        gradients = [gradient for group in optimizer.averaged_gradients.values() for gradient in group]
        return [torch.tensor(norm_of(gradients), dtype=torch.float64, device="cpu")]

    return _replaced(optimizer, "_get_norm_groups", norms)


def allow_repeated_forward(parameters: Iterable[Any]) -> None:
    """Let a layer run forward several times before one backward, as under a preference or contrastive loss.

    ZeRO-3 queues a leaf module's gradients for reduction each time that backward leaves it. Autograd delivers
    them only the last time, so zeros are queued before that, and a bucket that holds both fails an assertion.
    """
    for parameter in parameters:
        if parameter.requires_grad:
            parameter.register_hook(partial(_reduce_if_queued, parameter))


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace a module's attribute, or an object's method, within a block. It must exist."""
    stock, was_own = getattr(owner, name), name in vars(owner)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if was_own:
            vars(owner)[name] = stock
        else:
            del vars(owner)[name]


def _flatten(partitions: list[Tensor]) -> Tensor:
    flat = partitions[0].new_empty(sum(map(len, partitions)))
    for partition, place in zip(partitions, flat.split([len(p) for p in partitions]), strict=True):
        partition.data = place.copy_(partition)
    return flat


@cache
def _trim_accelerator(hardware: Any) -> None:
    # Each reduction asks for this, and on CPU the answer takes a subprocess.
    hardware.device_count = cache(hardware.device_count)
    if hardware.device_name() == "cuda":
        hardware.current_stream = _current_cuda_stream
        hardware.stream = _on_cuda_stream


_cuda_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def _current_cuda_stream(device_index: int | None = None) -> torch.cuda.Stream:
    """torch.cuda's own works out the kind of device and builds a new object, a thousand times a step."""
    index = torch.cuda.current_device() if device_index is None else device_index
    key = index, torch._C._cuda_getCurrentRawStream(index)
    if key not in _cuda_streams:
        _cuda_streams[key] = torch.cuda.current_stream(index)
    return _cuda_streams[key]


@contextmanager
def _on_cuda_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    before = _current_cuda_stream(stream.device_index)
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)


def _keep_frozen_vectors(optimizer: Any) -> None:
    """A step frees every parameter, in case it changes, and then all-gathers the small and the kept ones again."""
    kept = {parameter for parameter in optimizer.persistent_parameters if not parameter.requires_grad}
    kept |= {p for p in optimizer.module.parameters() if p.is_external_param and not p.requires_grad}
    optimizer.persistent_parameters = [p for p in optimizer.persistent_parameters if p not in kept]
    others = [p for p in optimizer.module.parameters() if p not in kept]
    coordinator = optimizer.parameter_offload.get_param_coordinator()
    optimizer._partition_all_parameters = lambda: coordinator.release_and_reset_all(others)


def _coordinator(engine: Any) -> Any:
    """An engine that only runs forward has the offload manager in place of an optimizer."""
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()


def _gathered_bytes(parameters: Iterable[nn.Parameter]) -> int:
    """A parameter that is not gathered is empty."""
    return sum(parameter.nbytes for parameter in parameters)


def _parameters_of(module: Any, recurse: bool = False) -> Iterable[nn.Parameter]:
    if isinstance(module, list):
        return module
    if module not in _parameter_lists:
        _parameter_lists[module] = list(module.parameters(recurse=False)), list(module.parameters())
    external = vars(module).get("_external_params")
    return (
        [*_parameter_lists[module][recurse], *external.values()]
        if external
        else _parameter_lists[module][recurse]
    )


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _reduce_if_queued(parameter: Any, _: Tensor) -> None:
    """Runs just before the gradient arrives."""
    if parameter.grad is not None:
        optimizer = parameter._z3_optimizer
        reduce_bucket = optimizer._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads
        reduce_bucket(optimizer.get_param_comm_dtype(parameter))
