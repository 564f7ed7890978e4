"""The process group of a job: this process's rank and device, and the few collectives that we call ourselves.

`prep loftq` under torchrun and `train` under any launcher both use it. torch is imported inside the methods,
so that the launcher can read its environment without it.
"""

import json
import os
import socket
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from loftshard.base.errors import UserError, explain_os_errors, first_line
from loftshard.base.float64 import has_float64

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")

# Set by `train`'s own launcher: a private folder for the rendezvous and for each rank's failure report.
LAUNCH_FOLDER_VARIABLE = "LOFTSHARD_LAUNCH_FOLDER"
_RENDEZVOUS_VARIABLES = {"MASTER_ADDR", "MASTER_PORT"}
_TENSOR = "\0tensor"  # stands for one in a JSON value
_LOOPBACK = ("127.0.0.1", "localhost")


class _TaskVariables(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...]  # the same in all its tasks

    @property
    def is_slurm(self) -> bool:
        return self.rank.startswith("SLURM")


# Slurm is last, since mpirun may start its own daemons with srun. A batch script has no SLURM_STEP_NUM_TASKS.
_TASK_VARIABLES = (
    _TaskVariables(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE",),
    ),
    _TaskVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ()),  # MPICH and Intel MPI
    _TaskVariables(
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", ("SLURM_JOB_ID", "SLURM_STEP_ID")
    ),
)


class PeerError(UserError):
    """Another rank raised a `UserError`."""


@dataclass(frozen=True)
class World:
    """One rank's view of the process group. `World()` is a single process on the CPU."""

    process_rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1  # the ranks on this machine
    launch_folder: Path | None = None
    device_name: str = "cpu"
    ranks_per_device: int = 1
    backend: str = "gloo"
    ranks_per_host: int = 1  # as counted when they met; not every launcher sets `local_world_size`

    @cached_property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.device_name)

    @property
    def is_main(self) -> bool:
        """Only rank 0 prints, and only it writes the job's output folder."""
        return self.process_rank == 0

    @property
    def shares_accelerator(self) -> bool:
        """Whether any two ranks of a training job share a GPU. NCCL refuses that, so they all use gloo."""
        return self.backend == "gloo" and self.world_size > 1 and self.device.type != "cpu"

    def open_store(self, timeout: timedelta) -> Any:
        """The key-value store in which the ranks meet. With a loopback address, it listens on nothing else."""
        import torch.distributed as dist

        store: dist.Store
        if self.launch_folder:
            store = dist.FileStore(str(self.launch_folder / "store"), self.world_size)
        elif self.world_size == 1:
            store = dist.HashStore()
        else:
            try:
                store = self._open_tcp_store(timeout)
            except (dist.DistError, OSError) as error:
                raise UserError(
                    f"The {self.world_size} ranks could not meet at {os.environ['MASTER_ADDR']}:"
                    f"{os.environ['MASTER_PORT']} ({first_line(error)}). Start them all, with a MASTER_ADDR at "
                    "which every machine reaches rank 0's, and a MASTER_PORT that is free there."
                ) from error
        # torchrun keeps its store when it restarts the ranks.
        return dist.PrefixStore(f"loftshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def _open_tcp_store(self, timeout: timedelta) -> Any:
        import torch.distributed as dist

        by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if by_torchrun or os.environ["MASTER_ADDR"] not in _LOOPBACK:
            return next(dist.rendezvous("env://", self.process_rank, self.world_size, timeout=timeout))[0]
        # Left to itself, torch's server listens on every interface, whatever the address.
        host, port = _LOOPBACK[0], int(os.environ["MASTER_PORT"])
        listener = socket.create_server((host, port)).detach() if self.is_main else None
        return dist.TCPStore(host, port, self.world_size, self.is_main, timeout, master_listen_fd=listener)

    def exchange(self, store: Any, key: str, value: Any) -> list[Any]:
        """Every rank's JSON value, through the store, for what must be known before there is a process group."""
        store.set(f"{key}/{self.process_rank}", json.dumps(value))
        return [json.loads(text) for text in store.multi_get([f"{key}/{r}" for r in range(self.world_size)])]

    def init_process_group(self, store: Any, timeout: timedelta) -> None:
        """Join the other ranks. On one machine, nothing of ours listens beyond loopback."""
        import torch.distributed as dist

        store.set_timeout(timeout)
        # The first of several machines may well be given `localhost` as the address.
        on_one_machine = len(set(self.exchange(store, "host", socket.gethostname()))) == 1
        if on_one_machine and (
            os.environ.get("MASTER_ADDR") in _LOOPBACK or self.local_world_size == self.world_size
        ):
            for name, value in loopback_variables().items():
                os.environ.setdefault(name, value)
        dist.init_process_group(
            self.backend,
            store=store,
            rank=self.process_rank,
            world_size=self.world_size,
            timeout=timeout,
            device_id=None if self.backend == "gloo" else self.device,
        )

    def sum(self, *values: "torch.Tensor | float") -> list[float]:
        """Each value summed over the ranks, in one all-reduce. The host waits for the device here."""
        import torch

        if not has_float64(self.device):
            return self._sum_on_host([float(v) for v in values])
        total = torch.stack([torch.as_tensor(v, dtype=torch.float64, device=self.device) for v in values])
        if self.world_size > 1:
            torch.distributed.all_reduce(total)
        return total.tolist()

    def _sum_on_host(self, values: list[float]) -> list[float]:
        """The device only carries the bits. In float32, counts and hashes would not be exact."""
        import torch

        bits = torch.zeros((self.world_size, len(values)), dtype=torch.int64, device="cpu")
        bits.view(torch.float64)[self.process_rank] = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.world_size > 1:  # Each rank adds its own row to the others' zeros.
            torch.distributed.all_reduce(bits := bits.to(self.device))
        return bits.cpu().view(torch.float64).sum(0).tolist()

    def each(self, value: float) -> list[float]:
        """Every rank's value, in the order of the ranks."""
        return self.sum(*(value if r == self.process_rank else 0 for r in range(self.world_size)))

    def barrier(self) -> None:
        self.sum(0)

    def broadcast(self, tensor: "torch.Tensor", source: int) -> None:
        """In place, and as bytes, so that no value is ever interpreted."""
        import torch

        if self.world_size > 1:
            torch.distributed.broadcast(tensor.view(torch.uint8), source)

    def broadcast_json(self, value: Any, source: int = 0) -> Any:
        """One rank's value, on every rank. Tensors in it arrive on the CPU. Nothing is unpickled from the network."""
        from safetensors.torch import load, save

        tensors: dict[str, torch.Tensor] = {}

        def set_apart(tensor: "torch.Tensor") -> dict[str, str]:
            tensors[key := str(len(tensors))] = tensor.contiguous().clone()  # safetensors takes no views.
            return {_TENSOR: key}

        text = json.dumps(value if self.process_rank == source else None, default=set_apart).encode()
        own = text + save(tensors) if tensors else text
        sizes = (len(text), len(own)) if self.process_rank == source else (0, 0)
        text_size, size = map(int, self.sum(*sizes))
        content = self._broadcast_bytes(own, size, source)
        tensors = load(content[text_size:]) if size > text_size else {}
        return json.loads(
            content[:text_size], object_hook=lambda d: tensors[d[_TENSOR]] if _TENSOR in d else d
        )

    def _broadcast_bytes(self, content: bytes, size: int, source: int) -> bytes:
        import torch

        held = bytearray(content if self.process_rank == source else size)
        buffer = torch.frombuffer(held, dtype=torch.uint8).to(self.device)
        self.broadcast(buffer, source)
        return buffer.cpu().numpy().tobytes()

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """A `UserError` in this block on any rank is raised on all of them, so that none hangs."""
        failure = None
        try:
            with explain_os_errors():
                yield
        except UserError as error:
            failure = error
        failed = self.each(failure is not None)
        if any(failed):
            source = failed.index(1)
            message = self.broadcast_json(str(failure), source)
            raise failure or PeerError(f"Rank {source} stopped the job: {message}")

    # The rest shares out stage one's work. Its results are values that `broadcast_json` takes.

    def from_main(self, compute: Callable[[], Any]) -> Any:
        """Run `compute` on rank 0, and return its result on every rank. Every rank waits for all."""
        return self._result_of(0, compute() if self.is_main else None)

    def owns(self, index: int) -> bool:
        """Whether item `index` is this rank's, round-robin."""
        return index % self.world_size == self.process_rank

    def map(self, compute: Callable[[Item], Any], items: Sequence[Item]) -> list[Any]:
        """Each rank computes the items that it owns, and every rank gets all the results."""
        own = [compute(item) for index, item in enumerate(items) if self.owns(index)]
        shares = [self._result_of(source, own) for source in range(self.world_size)]
        return [shares[index % self.world_size][index // self.world_size] for index in range(len(items))]

    def wait_for_all(self) -> None:
        self._result_of(0, None)

    def _result_of(self, source: int, value: Any) -> Any:
        """From host to host."""
        if self.world_size == 1:
            return value
        try:
            return replace(self, device_name="cpu").broadcast_json(value, source)
        except RuntimeError as error:
            raise UserError(
                "Another process of this job has stopped. See its message, then run again."
            ) from error


def world_from_environment() -> World | None:
    """None unless a launcher (torchrun, DeepSpeed's, mpirun, srun or our own) started this process as a rank."""
    if not (os.environ.keys() >= {"RANK", "WORLD_SIZE"} or _adopt_task_variables()):
        return None
    process_rank, world_size = _int_variable("RANK"), _int_variable("WORLD_SIZE")
    if not 0 <= process_rank < world_size:
        raise UserError(f"RANK is {process_rank} but WORLD_SIZE is {world_size}. Fix them, or unset both.")
    folder = os.environ.get(LAUNCH_FOLDER_VARIABLE)
    if world_size > 1 and not folder and not os.environ.keys() >= _RENDEZVOUS_VARIABLES:
        raise UserError(
            "RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not. "
            "Set them too, or unset RANK and WORLD_SIZE to run without a launcher."
        )
    local_rank = _int_variable("LOCAL_RANK", "SLURM_LOCALID", default=process_rank)
    local_world_size = _int_variable("LOCAL_WORLD_SIZE", "LOCAL_SIZE", default=1)
    return World(process_rank, world_size, local_rank, local_world_size, Path(folder) if folder else None)


def _adopt_task_variables() -> bool:
    """If this is one of several tasks of mpirun or srun, set the variables that torchrun would have."""
    given = os.environ
    found = next(
        (each for each in _TASK_VARIABLES if given.keys() >= {each.size, each.rank, each.local_rank}), None
    )
    # Under `srun --pty`, only the shell's task is at work.
    if not found or (size := _int_variable(found.size)) < 2 or (found.is_slurm and "SLURM_PTY_PORT" in given):
        return False
    on_one_machine = _int_variable(found.local_size) == size or (
        found.is_slurm and given.get("SLURM_STEP_NUM_NODES") == "1"
    )
    if not (on_one_machine or "MASTER_ADDR" in given):
        raise UserError(
            f"This is one of {size} tasks ({found.size}), which cannot find each other. Set MASTER_ADDR to the first "
            "task's machine, for all of them. For a separate job in each task, set RANK=0 and WORLD_SIZE=1."
        )
    # Jobs that share a machine need ports of their own.
    job = zlib.crc32(" ".join(given.get(name, "") for name in found.job).encode())
    defaults = {"MASTER_ADDR": _LOOPBACK[0], "MASTER_PORT": str(20000 + job % 10000)}
    defaults["LOCAL_RANK"] = given[found.local_rank]
    defaults["LOCAL_WORLD_SIZE"] = str(size) if on_one_machine else given.get(found.local_size, "1")
    given.update({name: given.get(name, value) for name, value in defaults.items()})
    given.update(RANK=given[found.rank], WORLD_SIZE=str(size))
    return True


def is_main_process() -> bool:
    return (world_from_environment() or World()).is_main


@contextmanager
def joined_world() -> Iterator[World]:
    """`prep`'s process group: a device for each rank, and gloo, since only results travel, from host to host."""
    import torch
    import torch.distributed as dist

    world = world_from_environment() or World()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and has_float64(accelerator):  # The solver needs it.
        count = torch.accelerator.device_count()
        torch.accelerator.set_device_index(world.local_rank % count)
        world = replace(world, device_name=f"{accelerator.type}:{world.local_rank % count}")
    if world.world_size == 1 or dist.is_initialized():
        yield world
        return
    timeout = timedelta(days=7)  # A rank may wait hours while another quantizes.
    world.init_process_group(world.open_store(timeout), timeout)
    try:
        yield world
    finally:
        dist.destroy_process_group()


def loopback_variables() -> dict[str, str]:
    """These keep gloo and NCCL on this machine's loopback interface."""
    name = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}


def _int_variable(*names: str, default: int = 0) -> int:
    """The first of these environment variables that is set."""
    for name in names:
        if name in os.environ:
            try:
                return int(os.environ[name])
            except ValueError:
                raise UserError(f"{name} is {os.environ[name]!r}, not a number. Fix or unset it.") from None
    return default
