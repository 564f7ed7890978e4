"""Compile CUDA source for Hopper with the NVRTC that torch brings, once on each machine."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cuda.bindings import nvrtc
from filelock import FileLock

from loftshard.base.atomic import atomic_file
from loftshard.base.cache import cache_folder

_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=--verbose")


def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def compile_cubin(sources: Mapping[str, str]) -> tuple[bytes, str]:
    """The machine code of the first source, which may include the others; and the compiler's report."""
    names, texts = ([each.encode() for each in part] for part in (sources, sources.values()))
    (program,) = _checked(nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, texts[1:], names[1:]))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), [each.encode() for each in _OPTIONS])
        report = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC failed: {report}")
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(sources: Mapping[str, str]) -> bytes:
    key = hashlib.sha256(json.dumps([version(), _OPTIONS, dict(sources)]).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"{key}.cubin"
    with suppress(OSError):  # A cache that cannot be written costs only time.
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # One rank compiles, and the others wait for it.
                if not path.exists():
                    with atomic_file(path) as temporary:
                        temporary.write_bytes(compile_cubin(sources)[0])
        return path.read_bytes()
    return compile_cubin(sources)[0]


def _read(program: Any, size_of: Any, copy: Any) -> bytes:
    buffer = bytearray(*_checked(size_of(program)))
    _checked(copy(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed: {result[0]!r}")
    return result[1:]
