"""Data sets on the Hugging Face hub, or in a folder laid out like one, through the `datasets` library."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from loftshard.base.errors import UserError, first_line, import_extra
from loftshard.base.hub import why_download_failed
from loftshard.data.readers.files import FORMATS, file_rows, suffix_of, visible_files
from loftshard.data.readers.parquet import without_arrow_nulls
from loftshard.data.rows import Row, Schema, check_limits
from loftshard.data.settings import RecordSettings

_TIMEOUT_SECONDS = 5
_URL_PREFIX = "datasets/"
_DATA_SUFFIXES = {*FORMATS, ".arrow"} - {""}  # a file with no suffix is more likely a licence


def hub_revision(repository: str) -> str:
    """The data set's current commit. One request with no retries, so that a wrong name fails quickly."""
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:
        raise UserError(
            f"{repository}: no such file or folder, and HF_HUB_OFFLINE is set, so it cannot be looked up on the hub. "
            f"Unset that; or download it with `hf download {repository} --repo-type dataset --local-dir FOLDER`, "
            "and give that folder."
        )
    try:
        return str(HfApi().dataset_info(repository, timeout=_TIMEOUT_SECONDS).sha)
    except Exception as error:  # The HTTP library, and so its errors, changes with the hub's version.
        why = why_download_failed(error, repository, _URL_PREFIX) or f"{first_line(error)}. Check the name."
        raise UserError(f"{repository}: no such file or folder, and the hub lookup failed: {why}") from None


def dataset_rows(
    location: str, split: str, revision: str | None, settings: RecordSettings, columns: Schema
) -> Iterator[Row]:
    datasets = import_extra("datasets", "datasets", f"Reading the data set {location}")
    columns.folder = None if revision else Path(location).absolute()
    with _explained(location, from_hub=revision is not None):
        if any((Path(location) / name).is_file() for name in ("state.json", "dataset_dict.json")):
            rows = datasets.load_from_disk(location)
            if isinstance(rows, dict):
                rows = _chosen(rows, split, location)
        else:
            # `datasets` would take a folder called `json` or `text` for one of its own readers.
            name = location if revision else str(Path(location).resolve())
            builder = datasets.load_dataset_builder(name, settings.dataset_config, revision=revision)
            files = [str(file) for file in _chosen(builder.config.data_files, split, location)]
            if not (revision or settings.dataset_config):
                _report_left_out(datasets, location, builder.config.data_files, columns)
            # Its own readers guess types: they turn `NA` into null, `007` into 7 and dates into timestamps.
            # And they unpack Parquet with no limit on its size.
            if all(suffix_of(file) in FORMATS for file in files):
                for file in files:
                    columns.folder = None if revision else Path(file).parent
                    yield from file_rows(_fetched(datasets, file), file, settings, columns)
                return
            rows = builder.as_streaming_dataset(split)
        if rows.column_names:
            rows = rows.select_columns(columns.useful(rows.column_names, location))
        if rows.features:  # No image or audio is opened.
            rows = (rows.to_iterable_dataset() if isinstance(rows, datasets.Dataset) else rows).decode(False)
        for number, cells in enumerate(rows, start=1):
            where = f"{location}:{split}, row {number}"
            check_limits(cells, where)
            yield where, {name: without_arrow_nulls(cell, columns) for name, cell in cells.items()}


def _chosen(splits: Any, split: str, location: str) -> Any:
    if split not in splits:
        names = [str(name) for name in splits]
        raise UserError(
            f"{location} has no split `{split}`, only {', '.join(names)}. Write {location}:{names[0]}."
        )
    return splits[split]


def _report_left_out(datasets: ModuleType, location: str, splits: Any, columns: Schema) -> None:
    """`datasets` keeps only the commonest format, and only files named for a split if there are any."""
    taken = {Path(file).resolve() for files in splits.values() for file in files}
    left_out = [
        str(name)
        for name in visible_files(Path(location))
        if suffix_of(name.name) in _DATA_SUFFIXES
        and name.name not in datasets.data_files.FILES_TO_IGNORE
        and (location / name).resolve() not in taken
    ]
    if left_out:
        shown = ", ".join(left_out[:5]) + (f" and {len(left_out) - 5:,} more" if left_out[5:] else "")
        columns.report(
            f"{location}: in no split, and so not read: {shown}. To read a file, give it the format of the "
            "others and its split's name, as in train-2.jsonl."
        )


def _fetched(datasets: ModuleType, file: str) -> Path:
    return Path(datasets.DownloadManager().download(file) if "://" in file else file)


@contextmanager
def _explained(location: str, from_hub: bool) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on the errors of Arrow, fsspec, YAML and HTTP.
        if from_hub and (why := why_download_failed(error, location, _URL_PREFIX)):
            raise UserError(f"The data set {location} cannot be downloaded: {why}") from error
        cause = re.sub(r"\s+", " ", str(error).partition("Example of usage")[0]).strip(" .")[:400]
        raise UserError(
            f"The data set {location} cannot be read: {cause}. Check its files, and --dataset-config."
        ) from error
