"""Run Hopper's GEMM on the CPU: its own C++ and its own launcher, over an emulation of the instructions."""

import ctypes
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

_OPTIONS = (
    "-x c++ -std=c++17 -O1 -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE -Wno-psabi -shared -fPIC"
)
_ENTRY = """
extern "C" bool launch(int blocks, const void* packed) {
  Arguments in;
  memcpy(&in, packed, sizeof in);
  return run_grid(blocks, THREADS, [&] { FUNCTION(in); });
}
"""


class _Kernel:
    def __init__(self, variant):
        sources = variant.sources() | {"ptx.cuh": Path(__file__).with_name("ptx.cuh").read_text()}
        sources["variant.cu"] += _ENTRY.replace("FUNCTION", variant.tiles.function)
        with tempfile.TemporaryDirectory() as folder:
            for name, text in sources.items():
                Path(folder, name).write_text(text)
            subprocess.run(["c++", *_OPTIONS.split(), "variant.cu"], cwd=folder, check=True)
            self._launch = ctypes.CDLL(f"{folder}/a.out").launch
        self._launch.restype = ctypes.c_bool

    def enter_context(self):
        pass

    def launch(self, blocks, stream, argument):
        assert self._launch(blocks, argument), "the kernel deadlocks"


def _tensor_map(address, item_bytes, shape, pitch, box):
    assert address % 16 == pitch % 16 == 0 and max(box) <= 256
    return struct.pack("7Q72x", address, item_bytes, *shape[::-1], pitch, *box[::-1])


_load_kernel = cache(lambda variant, device: _Kernel(variant))


@contextmanager
def emulating_hopper():
    with (
        patch("loftshard.kernels.hopper.kernel.load_kernel", _load_kernel),
        patch("loftshard.kernels.hopper.kernel.start_compiling", lambda variant: None),
        patch("loftshard.kernels.hopper.driver.tensor_map", _tensor_map),
    ):
        yield
