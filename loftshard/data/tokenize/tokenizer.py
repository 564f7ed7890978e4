"""Load a folder's tokenizer, write it to another, and read what the model's configs say of its tokens.

transformers 5 rebuilds a tokenizer from the class that its config names, and may drop the rules in tokenizer.json.
That file is what the model was made with, and what other runtimes read, so it decides here.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loftshard.base.atomic import copy_file
from loftshard.base.documents import read_json, write_json
from loftshard.base.errors import UserError, explain_os_errors, first_line
from loftshard.hf.detokenize import detokenize
from loftshard.hf.hub import model_files_in

_DEFINITION, _CONFIG = "tokenizer.json", "tokenizer_config.json"
# The class that takes tokenizer.json as it is, under the name that transformers 4 knows too.
_GENERIC, _GENERIC_IN_5 = "PreTrainedTokenizerFast", "TokenizersBackend"
_GENERIC_MODULE = "tokenizer_generic.py"
_GENERIC_CODE = f'''"""Takes tokenizer.json as it is. It loads the same without `trust_remote_code`."""

from transformers import {_GENERIC}


class GenericTokenizer({_GENERIC}):
    pass
'''
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_MODELS_OWN = ("config.json", "generation_config.json")
# Model-written, to meet each rule by which tokenizers differ.
PROBE = (
    "It's 1234567 o'clock, I'LL say:  3.14 camelCase snake_case\t\n\n    if (a>=b) {\r\n  return;}/\n "
    "Cafe\u0301 caf\u00e9 \ufb01n \uff21\u00a0潮が満ちる。 नमस्ते Прилив 🌊!?... "
)
_PLACEHOLDER = re.compile(r"(image|boi|audio|boa|video)_token_(id|index)")
_MEDIA = {"image": "an image", "boi": "an image", "audio": "audio", "boa": "audio", "video": "a video"}


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """With no BPE dropout, which would give a text other ids each time."""
    tokenizer = _as_defined(folder, trust_remote_code)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return tokenizer


def _as_defined(folder: Path, trust_remote_code: bool) -> Any:
    """The tokenizer that tokenizer.json defines. Without that file, or with code of its own, transformers' choice."""
    import transformers

    try:
        if not (folder / _DEFINITION).is_file():
            return _auto(folder, trust_remote_code)
        config, defaults = _stored(folder / "special_tokens_map.json") | _stored(folder / _CONFIG), {}
        if "auto_map" in config or not config.keys() >= set(_ROLES):
            chosen = _auto(folder, trust_remote_code)
            if type(chosen).__name__ == _GENERIC_IN_5 or not type(chosen).__module__.startswith(
                "transformers."
            ):
                return chosen
            # A class has defaults for the tokens that the config leaves out, and adds any that the model lacks.
            stated = read_json(folder / _DEFINITION)
            known = {token["content"] for token in stated["added_tokens"]}
            known.update(each if isinstance(each, str) else each[0] for each in stated["model"]["vocab"])
            defaults = {
                role: text
                for role in _ROLES
                if role not in config and (text := getattr(chosen, role)) in known
            }
        return getattr(transformers, _GENERIC).from_pretrained(folder, local_files_only=True, **defaults)
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file.
        raise UserError(
            f"No tokenizer can be loaded from {folder} ({first_line(error)}). The source model needs its "
            "tokenizer's files, and --trust-remote-code if the tokenizer has its own code."
        ) from error


@explain_os_errors()
def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Put a tokenizer from `load_tokenizer` in `folder`, which may be its own, so that it loads to the same ids.

    Its files, and any processor's, are copied and not saved anew, which would lose what older releases and other
    runtimes read. Only if the class that they name gives other ids is the generic one named in its place. Call this
    once `folder` has its config.json, if it gets one.
    """
    import transformers

    source, has_own_code = (
        Path(tokenizer.name_or_path),
        not type(tokenizer).__module__.startswith("transformers."),
    )
    names = [name for name in model_files_in(source) if name not in _MODELS_OWN]
    names += [path.name for path in source.glob("*.py")] if has_own_code else []
    for name in names if source.resolve() != folder.resolve() else ():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        copy_file(source / name, folder / name)
    if has_own_code:
        return
    config = _stored(folder / _CONFIG)
    named: Any = getattr(transformers, str(config.get("tokenizer_class")), None)
    # Another release's AutoTokenizer may take the named class where this one knows better.
    loaders = (lambda: _auto(folder, False), lambda: named.from_pretrained(folder, local_files_only=True))
    if (
        named
        and config["tokenizer_class"] != _GENERIC_IN_5
        and all(_loads_alike(tokenizer, each) for each in loaders)
    ):
        return
    copy_is_right = _DEFINITION in names and not read_json(folder / _DEFINITION)["model"].get("dropout")
    if tokenizer.is_fast and not copy_is_right:
        (folder / _DEFINITION).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    config = {role: getattr(tokenizer, role) for role in _ROLES if getattr(tokenizer, role)} | config
    config.pop("auto_map", None)
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes only a mapping there.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    config["tokenizer_class"] = _GENERIC if tokenizer.is_fast else type(tokenizer).__name__
    config = {"model_input_names": ["input_ids", "attention_mask"]} | config
    write_json(folder / _CONFIG, config)
    if auto_loads_alike(tokenizer, folder):
        return
    # For a few model types, AutoTokenizer heeds the named class only if the config also has an `auto_map`.
    (folder / _GENERIC_MODULE).write_text(_GENERIC_CODE, encoding="utf-8")
    own_class = f"{Path(_GENERIC_MODULE).stem}.GenericTokenizer"
    write_json(folder / _CONFIG, config | {"auto_map": {"AutoTokenizer": [None, own_class]}})
    if not auto_loads_alike(tokenizer, folder):
        raise UserError(
            f"transformers {transformers.__version__} cannot be made to load this model's {_DEFINITION} as it is, so "
            "the model would be given other tokens than it learns from. Upgrade transformers."
        )


def auto_loads_alike(tokenizer: Any, folder: Path) -> bool:
    """Whether a user's `AutoTokenizer` gives this tokenizer's ids."""
    has_own_code = not type(tokenizer).__module__.startswith("transformers.")
    return has_own_code or _loads_alike(tokenizer, lambda: _auto(folder, False))


def _auto(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # Or merely installing mistral-common would swap in a tokenizer with no template.
    return AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=trust_remote_code, mistral_format=False
    )


def _loads_alike(tokenizer: Any, load: Callable[[], Any]) -> bool:
    """Compared on texts, since two definitions may spell the same rules in different ways.

    But no text is sure to meet a pattern, so the other must have each of those, except SentencePiece's for a space.
    """
    sample = range(0, len(tokenizer), len(tokenizer) // 2000 + 1)
    words = [detokenize(tokenizer, [index]) for index in sample]
    texts = [PROBE, f" {PROBE}", f"{tokenizer.eos_token}{PROBE}", "".join(words), " ".join(words)]
    try:
        other = load()
    except Exception:  # A class that does not fit the files can raise anything.
        return False
    ours, theirs = (each(texts, verbose=False)["input_ids"] for each in (tokenizer, other))
    same_roles = all(getattr(tokenizer, role) == getattr(other, role) for role in _ROLES[:2])
    same_text = detokenize(tokenizer, ours[0]) == detokenize(other, ours[0])
    return ours == theirs and same_roles and same_text and _patterns(tokenizer) - {" "} <= _patterns(other)


def _patterns(tokenizer: Any) -> set[str]:
    """The texts and regular expressions that its normalizer replaces, and at which its pre-tokenizer splits."""
    backend, found = getattr(tokenizer, "backend_tokenizer", None), set[str]()
    for stage in (backend.normalizer, backend.pre_tokenizer) if backend else ():
        if stage is not None:
            json.loads(stage.__getstate__(), object_hook=lambda part: found.update(_pattern_of(part)))
    return found


def _pattern_of(part: dict[str, Any]) -> list[str]:
    return [part[kind] for kind in ("String", "Regex") if kind in part]


def _stored(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def listed_ids(stated: int | list[int] | None) -> list[int]:
    """A config's `eos_token_id`, which may be one id, several or none."""
    return [] if stated is None else stated if isinstance(stated, list) else [stated]


def stored_config(tokenizer: Any, name: str) -> dict[str, Any]:
    """A JSON file in the tokenizer's folder; empty if there is none."""
    return _stored(Path(tokenizer.name_or_path) / name) if tokenizer.name_or_path else {}


def takes_images(folder: Path) -> bool:
    """Whether the model's config has a vision tower, or a token for an image."""
    config = _stored(folder / "config.json")
    return any(
        config[key] is not None
        for key in config
        if re.fullmatch(r"vision_config|image_token_(id|index)", key)
    )


def media_placeholders(tokenizer: Any) -> dict[int, str]:
    """The ids in whose place a multimodal model expects an image, audio or a video, each with which of those."""
    stated = stored_config(tokenizer, "config.json").items()
    return {
        value: _MEDIA[match[1]]
        for key, value in stated
        if (match := _PLACEHOLDER.fullmatch(key)) and isinstance(value, int)
    }
