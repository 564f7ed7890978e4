"""Run a check once for each GPU, set of library versions, kernel source and shape, and remember what it found."""

import hashlib
import json
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import transformers
from torch import Tensor

from loftshard.base.atomic import atomic_file
from loftshard.base.cache import cache_folder
from loftshard.base.console import warn
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError, first_line
from loftshard.kernels.dispatch import KernelSet, kernels_set_aside, set_aside, triton_runs_on
from loftshard.model.compute import SlowPathWarning

# Says how a fast path differs from plain PyTorch; None if it does not.
Check = Callable[[], str | None]
_SLOWER = {"hopper": "Triton's GEMMs are used", "triton": "the far slower PyTorch path is used"}
_known: dict[Path, str | None] = {}


class NoReference(Exception):
    """There was nothing to compare, which says nothing against the fast path."""


def proves_on(device: torch.device) -> bool:
    """Triton's interpreter is for tests, which compare its results themselves."""
    return device.type != "cpu" and triton_runs_on(device)


def verdict(device: torch.device, subject: str, check: Check) -> str | None:
    """What `check` finds, now or before. `subject` has all that decides which kernels it runs."""
    before = kernels_set_aside()
    key = json.dumps([_environment(device), sorted(before), subject])
    path = cache_folder() / "verdicts" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    if path not in _known:
        with suppress(UserError, OSError, KeyError):
            _known[path] = read_json(path)["failure"]
    if path in _known:
        return _known[path]
    try:
        failure = check()
    except (torch.OutOfMemoryError, UserError, SlowPathWarning):
        raise
    except NoReference as error:
        _stop_if_unusable(device, path, str(error))
        warnings.warn(f"A fast path is lost to the check: {error}", SlowPathWarning, stacklevel=2)
        warn(f"This model's kernels could not be checked on this GPU: {error}.")
        failure = _known[path] = None
    except Exception as error:  # It is not remembered, since a full disk or a missing compiler may be mended.
        failure = _known[path] = f"it raised {type(error).__name__}: {first_line(error)}"
        _stop_if_unusable(device, path, failure)
    else:
        if kernels_set_aside() == before:  # Else other kernels ran than the key says.
            _remember(path, failure)
    return failure


def report(what: str, failure: str, consequence: str) -> str:
    """Tell the user, and return the reason for the slow path."""
    reason = f"{what} failed its check on this GPU: {failure}"
    warnings.warn(f"A fast path is lost: {reason}", SlowPathWarning, stacklevel=2)
    warn(
        f"{reason[0].upper()}{reason[1:]}. So {consequence}. To check again, delete {cache_folder() / 'verdicts'}."
    )
    return reason


def give_up(kernels: KernelSet, what: str, failure: str) -> None:
    set_aside(kernels, report(what, failure, _SLOWER[kernels]))


def difference(found: Tensor, expected: Tensor) -> float:
    """The relative error in the norm; or a fifth of the largest in one element, if that is more. NaN is infinite.

    Rounding leaves about the same in both. An element is judged against its own size plus its column's usual one.
    """
    if found.shape != expected.shape:
        return torch.inf
    expected = expected.detach().flatten(0, -2).float()
    error, sizes = found.detach().flatten(0, -2).sub(expected).abs_(), expected.abs()
    columns = sizes.norm(dim=0)
    # Idle experts and masked tokens have only zeros.
    usual = columns.norm() / sizes.count_nonzero().clamp(min=1).sqrt()
    in_norm = error.norm() / (columns.norm() + 1e-30)
    in_one = error.div_(sizes.add_((columns / len(sizes) ** 0.5).maximum(usual) + 1e-30)).max()
    return float(in_norm.maximum(in_one / 5).nan_to_num(torch.inf, torch.inf))


def beyond(differences: Mapping[str, float], limit: float) -> str | None:
    name = max(differences, key=differences.__getitem__)
    if differences[name] <= limit:
        return None
    return (
        f"{name} is off by {differences[name]:.0%}"
        if differences[name] < 1e3
        else f"{name} is far off or NaN"
    )


@cache
def _environment(device: torch.device) -> list[str]:
    import triton

    sources, package = hashlib.sha256(), Path(__file__).parents[2]
    for path in sorted(p for folder in ("kernels", "model") for p in (package / folder).rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh"):
            sources.update(path.read_bytes())
    name = "CPU" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    versions = (
        torch.__version__,
        torch.version.cuda,
        torch.version.hip,
        triton.__version__,
        transformers.__version__,
    )
    return [name, *map(str, versions), sources.hexdigest()]


def _remember(path: Path, failure: str | None) -> None:
    _known[path] = failure
    with suppress(OSError):  # The cache may be read-only. Other ranks may be writing the same file.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as own, atomic_file(path, Path(own)) as file:
            file.write_text(json.dumps({"failure": failure}))


def _stop_if_unusable(device: torch.device, path: Path, failure: str) -> None:
    """After a stray memory access, nothing more runs on the GPU in this process."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError:
        _remember(path, failure)
        raise UserError(
            f"A kernel failed its check on this GPU ({failure}), which ends this process. "
            "Run the same command again: it will take a slower path."
        ) from None
