"""The CUDA driver's calls that load and launch a kernel, and describe a tensor to TMA.

They go through ctypes, with all that can be prepared made once, so that a launch takes a few microseconds.
"""

import ctypes
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from threading import Lock
from typing import Any

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_TYPE_BY_SIZE = {1: 0, 2: 9}  # uint8 and bfloat16
_SWIZZLE_BY_BYTES = {16: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128_BYTES = 2
_Sizes, _Box = c_uint64 * 2, c_uint * 2


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("blocks", c_uint),
        ("other_blocks", c_uint * 2),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


class Kernel:
    """A kernel of one argument. It may start while the one before it ends, and must wait for that by itself."""

    def __init__(self, cubin: bytes, name: str, device_index: int, threads: int, shared_bytes: int) -> None:
        cuda = self._cuda = _library()
        device, module = c_int(), c_void_p()
        self._context, self._function = c_void_p(), c_void_p()
        _check(cuda.cuDeviceGet(byref(device), device_index))
        _check(cuda.cuDevicePrimaryCtxRetain(byref(self._context), device))
        self.enter_context()
        _check(cuda.cuModuleLoadData(byref(module), cubin))
        _check(cuda.cuModuleGetFunction(byref(self._function), module, name.encode()))
        _check(cuda.cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes))
        early = ctypes.pointer(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
        self._config = _LaunchConfig(1, (1, 1), (threads, 1, 1), shared_bytes, None, early, 1)
        self._config_address = byref(self._config)
        self._arguments, self._in_use = (c_char_p * 1)(), Lock()

    def enter_context(self) -> None:
        """Before any other call. Autograd's thread has no context until it has used the CUDA runtime."""
        self._cuda.cuCtxSetCurrent(self._context)

    def launch(self, blocks: int, stream: int, argument: bytes) -> None:
        with self._in_use:  # ctypes lets other threads run during the call.
            self._config.blocks, self._config.stream, self._arguments[0] = blocks, stream, argument
            _check(self._cuda.cuLaunchKernelEx(self._config_address, self._function, self._arguments, None))


def tensor_map(
    address: int, item_bytes: int, shape: tuple[int, int], pitch: int, box: tuple[int, int]
) -> bytes:
    """Of a matrix with rows `pitch` bytes apart. A box's rows are swizzled, and what lies outside reads as zero."""
    room = (c_uint64 * 24)()
    first = -ctypes.addressof(room) % 64 // 8
    _check(
        _library().cuTensorMapEncodeTiled(
            byref(room, 8 * first), _TYPE_BY_SIZE[item_bytes], 2, c_void_p(address),
            _Sizes(*shape[::-1]), _Sizes(pitch), _Box(*box[::-1]), _Box(1, 1),
            0, _SWIZZLE_BY_BYTES[box[1] * item_bytes], _L2_PROMOTION_128_BYTES, 0,
        )
    )  # fmt: skip
    if (shape[0] - 1) * pitch + shape[1] * item_bytes < 2**17 and _version() <= 13010:
        # These drivers let a box that overhangs a small tensor touch memory past its end. CUTLASS clears the same bit.
        room[first + 1] &= ~(1 << 21)
    return bytes(room)[8 * first : 8 * first + 128]


@cache
def _version() -> int:
    version = c_int()
    _check(_library().cuDriverGetVersion(byref(version)))
    return version.value
