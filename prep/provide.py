"""For `train --model`: find that model's shards, or prepare them, calibrated on the run's data.

`train` runs this as a process, so that it imports nothing of `prep`, and the GPU is free again when training starts.
"""

import itertools
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loftshard.base.child import end_with_parent
from loftshard.base.console import note, quoted
from loftshard.base.documents import read_json, write_json
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.job_file import PACK, read_job
from loftshard.base.options import from_values, options_of
from loftshard.data.settings import DataSettings, RecordSettings
from loftshard.data.sources import training_sources
from loftshard.format.manifest import SHARDS, STAGE_ONE
from loftshard.format.publish import check_destination
from loftshard.hf.hub import locate
from loftshard.objectives.table import OBJECTIVES
from loftshard.quantize.reuse import why_not_reused
from loftshard.quantize.settings import LoftqSettings, choose_model
from prep.commands.loftq import run_loftq
from prep.commands.pack import run_pack
from prep.recipe import loftq_values
from prep.settings import PackSettings


def provide(
    config: str | None,
    loftq: Mapping[str, Any],
    train: Mapping[str, Any],
    shards: str | None,
    may_prepare: bool,
) -> Path:
    """If the job names no folder, the first of out, out-2 and so on that is free or holds this model."""
    job = read_job(Path(config) if config else None)
    given, packing = loftq_values(job) | dict(loftq), job.values(PACK, PackSettings)
    given["model"] = choose_model(given.get("model"))[0]
    from_values(PackSettings, packing)
    is_named = bool(shards or "out" in given)
    for number in itertools.count(1):
        out = Path(shards or ("out" if number == 1 else f"out-{number}"))
        settings = LoftqSettings(**{"out": out / "loftq", **given})
        try:
            packed = check_destination(out, SHARDS)
            old = packed or check_destination(settings.out, STAGE_ONE)
        except UserError:
            if is_named or not out.exists():
                raise
            continue
        if not (old and (reason := why_not_reused(old, settings, given.keys()))):
            break
        if is_named:
            raise UserError(
                f"{out if packed else settings.out} holds a model that was quantized {reason}. For {settings.model} "
                "as this job has it, choose another --shards and --out. Or train what is there, with no --model."
            )
    if packed:
        note(f"Using the shards of {settings.model} in {out}.")
        return out
    if not may_prepare:
        raise UserError(
            f"{out} has no shards of {settings.model}, and a launcher's ranks do not prepare them. Run `prep run` "
            f"first, with --out {quoted(out)}."
        )
    if not old:
        _quantize(settings, train, out, on_the_data="calibration" not in given)
    values = {"world_size": train["world_size"], **packing, "from_": settings.out, "out": out}
    return run_pack(PackSettings(**values))


def _quantize(settings: LoftqSettings, train: Mapping[str, Any], out: Path, on_the_data: bool) -> None:
    dataset = from_values(OBJECTIVES[train["objective"]], train).reading(from_values(DataSettings, train))
    sources = training_sources(
        train["data"], train["eval_data"], train["eval_split"], train["seed"], dataset, taken=True
    )
    location = locate(str(settings.model), settings.revision, settings.trust_remote_code)
    for each in sources if location.has_tokenizer else ():
        each.whole(location.folder, dataset)  # Bad data is refused now, and not after hours of quantizing.
    if not (on_the_data and train["data"]):
        run_loftq(settings, out)
        return
    reading = {spec.name: getattr(dataset, spec.name) for spec in options_of(RecordSettings)}
    settings = replace(settings, **reading, calibration=", ".join(sources[0].names))
    run_loftq(settings, out, sources[0].records(dataset, lambda _: None))


def main() -> None:
    request, answer = map(Path, sys.argv[1:])
    end_with_parent()
    try:
        with explain_os_errors():
            write_json(answer, {"shards": str(provide(**read_json(request)))})
    except UserError as error:
        write_json(answer, {"error": str(error)})
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
