"""A rank can use the memory that its estimates count on, whatever sizes it has allocated before."""

import os
import subprocess
import sys

import pytest

# One small tensor holds on to a large freed segment, and then a larger one is wanted.
STRANDING = """
import torch
from loftshard.base.distributed import World
from train.memory.room import avoid_fragmentation

avoid_fragmentation(World(device_name="cuda:0"))
torch.cuda.set_per_process_memory_fraction(1280 * 2**20 / torch.cuda.mem_get_info()[1])
mib = lambda count: torch.empty(count << 20, dtype=torch.uint8, device="cuda")
mib(1024)
small = mib(16)
mib(1100)
"""


@pytest.mark.parametrize("given", [{}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}])
def test_freed_memory_is_not_stranded_unless_the_user_sets_the_allocator_up(given):
    variables = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")} | given
    ended = subprocess.run([sys.executable, "-c", STRANDING], env=variables, capture_output=True, text=True)
    assert "out of memory" in ended.stderr if given else ended.returncode == 0, ended.stderr
