"""Every patch of DeepSpeed. `tests/train/zero/test_internals.py` fails when DeepSpeed moves what one relies on.

None changes what ZeRO-3 computes. `train` takes the gathering of parameters away from it, for `train.zero.schedule`,
and leaves it the gradients and the update. Most of the others remove host work, which is the limit in a short step.

DeepSpeed is imported inside the functions, because `train.zero.init` must set it up first.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

# At import. These last for the whole process.


def skip_shm_op() -> None:
    """On CPU, joining a process group would compile a shared-memory operator that only inference uses."""
    import deepspeed.comm.torch  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = _do_nothing  # type: ignore[attr-defined]


def skip_compiler_import() -> None:
    """The first engine would import all of torch.compile, to decorate the Muon optimizer's functions."""
    with _replaced(torch, "compile", lambda function=None, **_: function or (lambda later: later)):
        import deepspeed.runtime.zero.muon.original_muon  # noqa: F401


# When an engine is made.


def flattening_on_device() -> AbstractContextManager[None]:
    """Around `deepspeed.initialize`, whose copy of the trained partitions via the host slows a BAdam switch."""
    from deepspeed.runtime.zero import stage3

    return _replaced(stage3, "defragment", _flatten)


def trim_host_work() -> None:
    """What this replaces in DeepSpeed's modules lasts for the whole process."""
    from deepspeed import get_accelerator
    from deepspeed.runtime.zero import stage3
    from deepspeed.utils import nvtx

    nvtx.enable_nvtx = False
    stage3.print_rank_0 = _do_nothing
    _trim_accelerator(get_accelerator())


def stop_fetching(engine: Any) -> None:
    """Remove all with which a new engine would gather and free parameters."""
    optimizer = engine.optimizer
    optimizer.parameter_offload._remove_module_hooks()
    optimizer._partition_all_parameters, optimizer.persistent_parameters = _do_nothing, []
    # These two would switch on, in every module, a dictionary that gathers each parameter that is looked up.
    engine.module_forward_pre_hook.remove()
    engine.module_forward_post_hook.remove()
    for module in engine.module.modules():
        module._parameters = dict(module._parameters.items())
        del module._original_parameters
        for name in ("pre_bwd_fn", "post_bwd_fn"):  # They would keep this engine alive.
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


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _reduce_if_queued(parameter: Any, _: Tensor) -> None:
    """Runs just before the gradient arrives."""
    if parameter.grad is not None:
        optimizer = parameter._z3_optimizer
        reduce_bucket = optimizer._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads
        reduce_bucket(optimizer.get_param_comm_dtype(parameter))
