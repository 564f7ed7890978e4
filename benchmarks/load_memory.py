"""Each rank's peak resident memory while it loads its shard on the CPU, beside the shard's size. Linux only.

    python -m benchmarks.load_memory out/

The idle process has imported everything and joined its group. Loading ends when the file has become the
rank's ZeRO-3 partitions; the engine then adds a buffer for the gradients.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from loftshard.base.distributed import LAUNCH_FOLDER_VARIABLE, World, world_from_environment
from loftshard.format.reader import ModelFolder


def resident_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def measure(folder: ModelFolder, world: World) -> None:
    from loftshard.hf.meta_model import build_meta_model, load_config
    from train.load import LoadRequest, load_partitioned
    from train.settings import ModelSettings, TrainableSettings
    from train.zero import engine  # noqa: F401  (imported before the idle memory is read)
    from train.zero.init import join_world, leave_world

    world = join_world(world)
    build_meta_model(load_config(folder.path))  # transformers imports a family's code at its first use
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    idle, code = resident_bytes("VmRSS"), resident_bytes("RssFile")
    load_partitioned(LoadRequest(folder, ModelSettings(folder.path), trainable=TrainableSettings()), world)
    growth, size = resident_bytes("VmHWM") - idle, folder.rank_file(world.process_rank).path.stat().st_size
    code = resident_bytes("RssFile") - code
    print(
        f"rank {world.process_rank}: {growth / 1e6:.1f} MB for a shard of {size / 1e6:.1f} MB, {growth / size:.3f}×; "
        f"{(growth - code) / size:.3f}× without the {code / 1e6:.1f} MB of shared library code that it paged in"
    )
    leave_world(world)


def main() -> None:
    folder = ModelFolder(Path(sys.argv[1]))
    if world := world_from_environment():
        return measure(folder, world)
    with tempfile.TemporaryDirectory() as meeting:
        size = str(folder.world_size)
        shared = {**os.environ, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, LAUNCH_FOLDER_VARIABLE: meeting}
        shared |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
        command = [sys.executable, "-m", "benchmarks.load_memory", sys.argv[1]]
        ranks = [subprocess.Popen(command, env={**shared, "RANK": str(r)}) for r in range(folder.world_size)]
        sys.exit(max(process.wait() for process in ranks))


if __name__ == "__main__":
    main()
