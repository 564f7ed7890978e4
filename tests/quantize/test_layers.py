import platform

import psutil
import pytest

from loftshard.quantize.layers import return_freed_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such call")
def test_memory_that_was_freed_between_live_blocks_goes_back_to_the_system():
    blocks = [b"x" * (60_000 + index % 2) for index in range(2000)]  # too small to be mapped one by one
    del blocks[::2]
    before = psutil.Process().memory_info().rss
    return_freed_memory()
    assert before - psutil.Process().memory_info().rss > 0.7 * 60_000 * len(blocks)
