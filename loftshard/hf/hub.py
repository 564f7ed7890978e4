"""Find a model's files, in a folder or on the Hugging Face hub. The weights are fetched last."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from loftshard.base.documents import read_json
from loftshard.base.errors import UserError, first_line
from loftshard.base.hub import why_download_failed
from loftshard.hf.stored.quantization_config import USE_THE_ORIGINAL, read_quantization

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# From its other files alone, transformers may build an empty tokenizer and say nothing.
_VOCABULARY_PATTERNS = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
# The config, the tokenizer and the processor: all that decides how text becomes tokens. These files travel with
# the weights, key the token cache, and may not be added to shards.
_MODEL_FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    *_VOCABULARY_PATTERNS,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "*processor*.json",
    "audio_tokenizer_config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_PICKLE_PATTERNS = ("pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt")
_OTHER_TASK = re.compile(
    r"For.*(Classification|QuestionAnswering|MultipleChoice|Reward|Regression|Retrieval|Embedding)"
)


@dataclass(frozen=True)
class Location:
    name: str  # as the user gave it
    folder: Path  # holds the model files; from the hub, the weights arrive with `weight_files`
    revision: str | None  # the hub's commit; None for a folder
    listing: tuple[str, ...]  # every file that the model has, fetched or not
    model_files: tuple[str, ...]  # what travels with the weights: config, tokenizer, processor, trusted code
    hub_error: Exception | None = None  # if the hub gave no listing, so that `listing` is only what is cached

    @property
    def has_tokenizer(self) -> bool:
        return has_vocabulary(self.model_files)

    def read_config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")


def model_files_in(folder: Path) -> list[str]:
    """The config's, the tokenizer's and the processor's files, by their paths within the folder."""
    return _matching(_listing(folder), _MODEL_FILE_PATTERNS)


def has_vocabulary(names: Iterable[str]) -> bool:
    return bool(_matching(names, _VOCABULARY_PATTERNS))


def locate(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Location:
    """Fetch all but the weights, and refuse what is no whole causal LM, or is quantized beyond decoding."""
    patterns = (*_MODEL_FILE_PATTERNS, "*.py") if trust_remote_code else _MODEL_FILE_PATTERNS
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        commit, listing, hub_error = None, _listing(folder), None
    elif folder.is_file():
        raise UserError(f"{name} is a file. Give --model the folder that holds config.json and the weights.")
    elif not name or name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1:
        raise UserError(
            f"The model folder {name!r} does not exist. Check the path, or give a Hugging Face id."
        )
    else:
        folder, listing, hub_error = _fetch_model_files(name, revision, patterns)
        commit = folder.name
    location = Location(name, folder, commit, listing, tuple(_matching(listing, patterns)), hub_error)
    _refuse_outside_links(location, location.model_files)
    _refuse_derived_models(location)
    return location


def weight_files(location: Location) -> list[Path]:
    """The model's safetensors files, downloaded if need be."""
    try:
        names = _weight_names(location)
    except UserError:
        if location.hub_error is None:
            raise
        # The cache lacks the weights, which says nothing about the model.
        with _explain_hub_errors(location.name):
            raise location.hub_error from None
    _refuse_outside_links(location, names)
    return _fetch(location, names)


def _weight_names(location: Location) -> list[str]:
    # As in transformers, a single file comes before an index that an earlier save left behind.
    if _SINGLE in location.listing:
        names = [_SINGLE]
        with suppress(UserError):  # An index that names it is current, and adds files such as an MTP layer's.
            if _INDEX in location.listing and _SINGLE in (indexed := _indexed_names(location)):
                names = [name for name in indexed if name in location.listing]
    elif _INDEX in location.listing:
        names = _indexed_names(location)
    elif pickles := _matching(location.listing, _PICKLE_PATTERNS):
        raise UserError(
            f"{location.name} has only pickled weights ({pickles[0]}), which can run code and are never loaded. "
            "If you trust them, load the model with transformers and call `save_pretrained` to get safetensors."
        )
    else:
        raise UserError(
            f"{location.name} has no {_SINGLE} and no {_INDEX}. Download or copy the weights again."
        )
    if missing := [name for name in names if name not in location.listing]:
        raise UserError(
            f"{location.name} is missing the weight file {missing[0]}, which {_INDEX} names. "
            "Download or copy the model again."
        )
    return names


def _indexed_names(location: Location) -> list[str]:
    files = read_json(_fetch(location, [_INDEX])[0]).get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(file, str) for file in files.values())):
        raise UserError(f"{location.name}'s {_INDEX} names no weight files. Download or copy it again.")
    return sorted(set(files.values()))


def _refuse_outside_links(location: Location, names: Iterable[str]) -> None:
    """These files are copied into what gets shared, so a link in a cloned model must not bring in a private one.

    A link may stay in the folder, lead to the blobs of the hub cache that the folder is in, or lead to a model's folder
    that holds all the weights.
    """
    if location.revision:
        return
    folder = location.folder.resolve()
    homes = set()
    with suppress(UserError):  # What is wrong with the weights is said when they are needed.
        homes = {(folder / name).resolve().parent for name in _weight_names(location)}
    roots = [folder]
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        roots += [folder.parents[1] / "blobs", folder.parents[2] / "blobs"]
    for name in names:
        target = (folder / name).resolve()
        with_weights = len(homes) == 1 and target.parent in (
            *homes,
            *(home / Path(name).parent for home in homes),
        )
        if not (with_weights or any(map(target.is_relative_to, roots))):
            raise UserError(
                f"{location.folder / name} is a link to {target}, outside the model's folder, and its content would "
                "be copied into every export. Remove the link, or replace it with a copy or a hard link."
            )


def _refuse_derived_models(location: Location) -> None:
    name, listing = location.name, location.listing
    if "manifest.json" in listing and any(file.startswith(("rank-", "layer-")) for file in listing):
        raise UserError(
            f"{name} is already quantized by loftshard. {USE_THE_ORIGINAL}, or reshard it with `prep pack`."
        )
    if "config.json" not in listing:
        if "adapter_config.json" in listing:
            raise UserError(f"{name} is a PEFT adapter, not a model. Merge it into its base first.")
        if _matching(listing, ("*.gguf",)):
            raise UserError(f"{name} is in GGUF, which is already quantized. {USE_THE_ORIGINAL}.")
        raise UserError(f"{name} has no config.json. Give --model a model saved by transformers.")
    if "adapter_config.json" in listing:
        raise UserError(
            f"{name} holds a PEFT adapter (adapter_config.json), which transformers would apply and `prep` would "
            "not. To keep the adapter, merge it with PEFT's `merge_and_unload` and save the result to a new folder. "
            "To use the weights without it, give --model a folder that has no adapter_* files."
        )
    config = location.read_config()
    read_quantization(config, name)
    if task := next(filter(_OTHER_TASK.search, map(str, config.get("architectures") or ())), None):
        raise UserError(
            f"{name} is a {task}, not a causal language model: its head does not predict tokens. "
            "Give --model the language model that it was made from."
        )


def _fetch_model_files(
    name: str, revision: str | None, patterns: tuple[str, ...]
) -> tuple[Path, tuple[str, ...], Exception | None]:
    from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    with _explain_hub_errors(name):
        try:
            listing = tuple(HfApi().list_repo_files(name, revision=revision))
        except Exception as error:
            # Offline or refused: a model that is already in the cache still serves.
            config = try_to_load_from_cache(name, "config.json", revision=revision)
            if not isinstance(config, str):
                raise
            return Path(config).parent, _listing(Path(config).parent), error
        wanted = _matching(listing, patterns) or ["config.json"]
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=wanted)), listing, None


def _fetch(location: Location, names: list[str]) -> list[Path]:
    paths = [location.folder / name for name in names]
    if location.revision and not all(path.is_file() for path in paths):
        from huggingface_hub import hf_hub_download, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        # Only a download of weights deserves a bar, and only on a terminal.
        shown = sys.stderr.isatty() and any(name.endswith(".safetensors") for name in names)
        with _explain_hub_errors(location.name), nullcontext() if shown else disable_progress_bars():
            snapshot_download(location.name, revision=location.revision, allow_patterns=names)
            # With the hub out of reach, some versions return a partial snapshot and say nothing.
            for name in (name for name, path in zip(names, paths, strict=True) if not path.is_file()):
                hf_hub_download(location.name, name, revision=location.revision)
    return paths


@contextmanager
def _explain_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        why = (
            why_download_failed(error, name) or f"{first_line(error)}. Run again, which resumes the download."
        )
        raise UserError(f"The model {name} is no folder here, and cannot be downloaded: {why}") from error


def _listing(folder: Path) -> tuple[str, ...]:
    paths = (*folder.glob("*"), *folder.glob("additional_chat_templates/*"))
    return tuple(sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file()))


def _matching(names: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    return sorted(n for n in names if any(fnmatch(n, p) and n.count("/") == p.count("/") for p in patterns))
