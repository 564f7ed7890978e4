"""For `train --model`: find that model's shards, or prepare them, calibrated on the run's data.

`train` runs this as a process, so that it imports nothing of `prep`, and the GPU is free again when training starts.
"""

import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from loftshard.base.atomic import lock
from loftshard.base.cache import cache_folder
from loftshard.base.child import end_with_parent
from loftshard.base.console import note
from loftshard.base.documents import read_json, write_json
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.job_file import LOFTQ, PACK, JobFile, read_job
from loftshard.base.options import from_values, options_of, user_path
from loftshard.data.settings import DataSettings, RecordSettings
from loftshard.data.sources import training_sources
from loftshard.format.manifest import SHARDS, STAGE_ONE, Manifest
from loftshard.format.publish import check_destination
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.objectives.table import OBJECTIVES
from loftshard.quantize.plan import wanted_rank
from loftshard.quantize.reuse import Compared, why_not_reused
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from prep.commands.pack import run_pack
from prep.recipe import loftq_values
from prep.settings import PackSettings

_NAMING = {"model", "revision", "trust_remote_code", "out"}


@dataclass(frozen=True)
class Request:
    """What `train` asks for."""

    config: str | None
    loftq: Mapping[str, Any]  # over the file's
    train: Mapping[str, Any]  # all of its settings
    shards: str | None
    taken: Sequence[str]  # the folders that the later stages write
    may_prepare: bool

    def provide(self) -> Path:
        """If the job names no folder, the first of out, out-2 and so on that is free or holds this model."""
        from_values(PackSettings, self._job.values(PACK, PackSettings))
        names = (f"out-{number}" for number in itertools.count(2))
        for out in map(Path, [self.shards] if self.shards else itertools.chain(["out"], names)):
            with _in_turn(out) if self.may_prepare else nullcontext():
                if self._provide_in(out):
                    break
        return out

    @cached_property
    def _job(self) -> JobFile:
        return read_job(Path(self.config) if self.config else None)

    @cached_property
    def _given(self) -> dict[str, Any]:
        """`prep`'s default model is for a first try, and is not one that a job could mean."""
        return {"model": os.environ.get("MODEL") or None, **loftq_values(self._job), **self.loftq}

    @cached_property
    def _fitted(self) -> dict[str, Any]:
        """`train` has no --rank, so the default gives way to a tiny model's matrices."""
        settings = LoftqSettings(**self._given)
        if "rank" in self._given or not settings.model:
            return {}
        trust, usual = settings.trust_remote_code, settings.rank
        layers = SourceModel(locate(settings.model, settings.revision, trust), trust).structure.layers
        sides = (
            min(site.rows, site.columns)
            for layer in layers
            for site in layer.matrices
            if site.lora_rank(wanted_rank(site, usual, settings.expert_rank)) > min(site.rows, site.columns)
        )
        return {"rank": min([usual, *sides])}

    def _provide_in(self, out: Path) -> bool:
        settings = LoftqSettings(**{"out": out / "loftq", **self._fitted, **self._given})
        is_named = bool(self.shards or "out" in self._given or not settings.model)
        is_taken = out.resolve() in (Path(each).resolve() for each in self.taken)
        try:
            if is_taken:
                raise UserError(f"{out} is the folder of the run or the export. Choose another --shards.")
            packed = check_destination(out, SHARDS)
            old = packed or check_destination(settings.out, STAGE_ONE)
        except UserError:
            if is_named or not (out.exists() or is_taken):
                raise
            return False
        if old and (reason := why_not_reused(old, settings, self._compared(settings))):
            if not is_named:
                return False
            raise UserError(
                f"{out if packed else settings.out} holds a model that was quantized {reason}, and the job asks for "
                "another. Choose another --shards, and a new folder for the run. Or train what is there, with no "
                f"--model and no [{LOFTQ}]."
            )
        if packed:
            note(f"Using the shards of {settings.model or packed.source.name} in {out}: {_summary(packed)}.")
            return True
        if not (old or settings.model):
            raise UserError(
                f"{out} holds no shards, and the job names no model. Give --model, or `model` under [{LOFTQ}]."
            )
        if not self.may_prepare:
            raise UserError(
                f"{out} has no shards of this model, and a launcher's ranks do not prepare them. Write them there "
                "first, with `prep run`."
            )
        if not old:
            self._quantize(settings, out)
        typed = {"from_": settings.out, "out": out}
        packing = {"world_size": self.train["world_size"], **self._job.values(PACK, PackSettings, typed)}
        run_pack(PackSettings(**packing), says_next=False)
        return True

    def _compared(self, settings: LoftqSettings) -> Compared:
        if "calibration" in self._given:
            return Compared.CALIBRATION if self._is_among(settings, "data") else Compared.TOKENS
        chose = LOFTQ in self._job.tables or self._given.keys() - _NAMING
        return Compared.SETTINGS if chose else Compared.SOURCE

    def _is_among(self, settings: LoftqSettings, option: str) -> bool:
        """Whether the calibration data is one of the sources in that option of `train`."""
        names = training_sources(self.train[option], (), None, 0, settings)[0].names
        return user_path(settings.calibration).resolve() in (user_path(name).resolve() for name in names)

    def _quantize(self, settings: LoftqSettings, out: Path) -> None:
        train = self.train
        dataset = from_values(OBJECTIVES[train["objective"]], train).reading(from_values(DataSettings, train))
        sources = training_sources(
            train["data"], train["eval_data"], train["eval_split"], train["seed"], dataset, taken=True
        )
        is_trained = self._is_among(settings, "data")
        if self._is_among(settings, "eval_data") and not is_trained:
            raise UserError(
                f"{settings.calibration} is held out, so it cannot be the `calibration` too. Leave that out, and "
                "the training data is used."
            )
        location = locate(str(settings.model), settings.revision, settings.trust_remote_code)
        for each in sources if location.has_tokenizer else ():
            each.whole(
                location.folder, dataset
            )  # Bad data is refused now, and not after hours of quantizing.
        if not (train["data"] and (is_trained or "calibration" not in self._given)):
            run_loftq(settings, out)
            return
        used = replace(sources[0], names=[settings.calibration]) if is_trained else sources[0]
        reading = {spec.name: getattr(dataset, spec.name) for spec in options_of(RecordSettings)}
        settings = replace(settings, **reading, calibration=", ".join(used.names))
        run_loftq(settings, out, used.records(dataset, lambda _: None))


def _summary(manifest: Manifest) -> str:
    return f"{manifest.settings.get('bits', 0):g} bits, rank {manifest.settings.get('rank')}"


@contextmanager
def _in_turn(out: Path) -> Iterator[None]:
    """Of runs that start at once, one prepares a folder and the others then find it."""
    path = cache_folder() / "locks" / hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]
    with ExitStack() as held:
        with suppress(OSError):  # With no cache to write to, `prep`'s own lock refuses the second.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                held.enter_context(lock(path, "busy"))
            except UserError:
                note(f"Waiting for another `train`, which is preparing {out}.")
                held.enter_context(lock(path))
        yield


def main() -> None:
    request, answer = map(Path, sys.argv[1:])
    end_with_parent()
    try:
        with explain_os_errors():
            write_json(answer, {"shards": str(Request(**read_json(request)).provide())})
    except UserError as error:  # `prep`'s --out is `train`'s --shards.
        write_json(answer, {"error": re.sub(r"(?<= )--out\b", "--shards", str(error))})
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
