"""Real ranks: separate processes in a gloo group, running real DeepSpeed."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def start_ranks(world_size, folder, function, *args, on_gpu=False, variables_of=lambda _: {}):
    """Start `function(world, *args)`, a module-level function, on each rank with `variables_of(rank)` set."""
    environment = {name: os.environ[name] for name in ("LOFTSHARD_CACHE",) if name in os.environ}
    context = multiprocessing.get_context("spawn") if on_gpu else _CONTEXT  # whose preload hides the GPUs
    processes = [
        context.Process(
            target=_rank,
            args=(r, world_size, Path(folder), environment | variables_of(r), function, args),
            daemon=True,
        )
        for r in range(world_size)
    ]
    for process in processes:
        process.start()
    return processes


def run_ranks(world_size, function, *args, timeout=400, **details):
    """Each rank's return value. A rank's exception fails the test with its traceback, and so does a hang."""
    with tempfile.TemporaryDirectory() as folder:
        processes = start_ranks(world_size, folder, function, *args, **details)
        deadline = time.monotonic() + timeout
        while (
            None in (codes := [p.exitcode for p in processes])
            and not any(codes)
            and time.monotonic() < deadline
        ):
            time.sleep(0.02)
        for process in processes:
            process.kill()
            process.join()
        errors = sorted(Path(folder).glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        assert codes == [0] * world_size, f"the ranks' exit codes were {codes}"
        return [pickle.loads((Path(folder) / f"result-{r}").read_bytes()) for r in range(world_size)]


def _rank(process_rank, world_size, folder, environment, function, args):
    os.environ.update(environment, RANK=str(process_rank), LOCAL_RANK=str(process_rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    try:
        from loftshard.base.distributed import LAUNCH_FOLDER_VARIABLE, world_from_environment
        from train.zero.init import join_world

        os.environ[LAUNCH_FOLDER_VARIABLE] = str(folder)
        world = join_world(world_from_environment())
        result = function(world, *args)
        world.sum(0)
        (folder / f"result-{process_rank}").write_bytes(pickle.dumps(result))
        # NCCL may still be sending this rank's part of that sum.
        while world.backend == "nccl" and len(list(folder.glob("result-*"))) < world_size:
            time.sleep(0.02)
    except BaseException:
        (folder / f"error-{process_rank}").write_text(f"rank {process_rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
