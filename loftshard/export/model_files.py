"""The config, the tokenizer and the generation config of an export."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from loftshard.base.console import note, warn
from loftshard.base.documents import read_json, write_json
from loftshard.base.errors import UserError
from loftshard.data.chat.source import DEFAULT, processor_template, templates_in_force, with_defaults
from loftshard.data.settings import NO_TEMPLATE, RecordSettings
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tokenizer import listed_ids, load_tokenizer, write_tokenizer
from loftshard.export.settings import ExportSettings
from loftshard.export.weights import TrainedModel
from loftshard.format.local_paths import drop_saved_paths
from loftshard.format.manifest import BUFFERS_NAME, CARRIED, CARRIED_NAME, MODEL
from loftshard.format.safetensors_io import TensorFile
from loftshard.format.writer import copy_model_files
from loftshard.hf.hub import has_vocabulary
from loftshard.hf.meta_model import load_config
from loftshard.hf.towers import tower_paths
from loftshard.run.record import CHAT_TEMPLATE_NAME

GENERATION_NAME, _TOKENIZER_CONFIG_NAME = "generation_config.json", "tokenizer_config.json"
_NAMED_TEMPLATES = "additional_chat_templates"
# Such a key may name code on the hub, which a loader would fetch.
_KERNEL_CHOICE = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class ModelFiles:
    """What `write_model_files` has written."""

    tokenizer: Any = None  # None if there is none that loads
    has_new_stops: bool = False  # whether an answer ends where the source's generation config would go on
    stop_text: str = ""  # an end of turn that is no token

    @property
    def remarks(self) -> list[str]:
        """What whoever loads the export must know."""
        spelled = (
            f"An answer ends at {self.stop_text!r}, which is no token. The generation config has it as a stop string, "
            "so pass tokenizer= to generate(). Give it to a server as stop."
        )
        return [spelled] if self.stop_text else []


def write_model_files(
    model: TrainedModel,
    settings: ExportSettings,
    folder: Path,
    quantization_config: dict[str, Any] | None = None,
) -> ModelFiles:
    """Write all but the weights."""
    names = [file.name for file in model.manifest.files_with(MODEL) if file.name != BUFFERS_NAME]
    copy_model_files(model.shards.path, names, folder)
    drop_saved_paths(folder, names)
    _edit_config(folder / "config.json", type(model.skeleton).__name__, settings.dtype, quantization_config)
    _uncount_absent_mtp(folder / "config.json", model, settings)
    if GENERATION_NAME not in names:
        generation = GenerationConfig.from_model_config(model.skeleton.config)
        (folder / GENERATION_NAME).write_text(generation.to_json_string(), encoding="utf-8")
    template = model.run.chat_template if model.run else None
    if template and template != NO_TEMPLATE:
        note(f"Using the chat template that the run was trained with, {template}.")
        _write_templates(folder, {DEFAULT: Path(template).read_text(encoding="utf-8")})
    if (tokenizer := _tokenizer(folder, names, settings)) is None:
        return ModelFiles()
    new_stops, stop_text = False, ""
    if model.run:
        arguments = model.record.dataset.chat_template_kwargs if model.record else None
        tokenizer = _with_trained_templates(folder, tokenizer, arguments, settings)
        new_stops, stop_text = _add_stops(folder / GENERATION_NAME, tokenizer, template != NO_TEMPLATE)
    write_tokenizer(tokenizer, folder)
    return ModelFiles(tokenizer, new_stops, stop_text)


def fits_beside_adapter(model: TrainedModel, tokenizer: Any) -> bool:
    """AutoPeftModel would resize the embeddings to a larger tokenizer that it finds there."""
    return len(tokenizer) <= model.skeleton.get_input_embeddings().weight.shape[0]


def _edit_config(
    path: Path, architecture: str, dtype: str, quantization_config: dict[str, Any] | None
) -> None:
    """Edit the source's own file. Saving it through transformers would rename keys that other tools read."""
    config = read_json(path)
    config.pop("transformers_weights", None)
    config |= {"architectures": [architecture], "dtype": dtype}
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section |= {key: dtype for key in ("dtype", "torch_dtype") if key in section}
        for key in list(filter(_KERNEL_CHOICE.fullmatch, section)):
            del section[key]
    if quantization_config:
        config["quantization_config"] = quantization_config
    write_json(path, config)


def _uncount_absent_mtp(path: Path, model: TrainedModel, settings: ExportSettings) -> None:
    """A source that transformers saved has lost its MTP layers, but still counts them. llama.cpp then fails."""
    before, config = path.read_bytes(), read_json(path)
    sections = (config, *(value for value in config.values() if isinstance(value, dict)))
    counts = [(section, key) for section in sections for key in _MTP_COUNTS if section.get(key)]
    if not counts or _may_have_mtp(model):
        return
    for section, key in counts:
        section[key] = 0
    write_json(path, config)
    try:
        load_config(path.parent, settings.trust_remote_code)
    except UserError:  # Its lists of layers include them.
        path.write_bytes(before)


def _may_have_mtp(model: TrainedModel) -> bool:
    names, carried = list(model.skeleton.state_dict()), model.shards.path / CARRIED_NAME
    if model.manifest.files_with(CARRIED):
        if not tower_paths(model.skeleton) or not carried.is_file():
            return True
        names += TensorFile(carried).entries
    return any(part in name for name in names for part in ("mtp", "nextn", "eh_proj"))


def _tokenizer(folder: Path, names: list[str], settings: ExportSettings) -> Any:
    if not has_vocabulary(names):
        warn(f"{settings.shards} has no tokenizer, so the export has none.")
        return None
    try:
        return load_tokenizer(folder, settings.trust_remote_code)
    except UserError:
        if settings.run:  # Its chat template and stop tokens could not be written.
            raise
        warn(f"the tokenizer in {settings.shards} does not load here. Its files are copied as they are.")
        return None


def _with_trained_templates(
    folder: Path, tokenizer: Any, arguments: str | None, settings: ExportSettings
) -> Any:
    """The tokenizer gets the template that only the processor had, and the run's arguments as defaults."""
    trained_with = RecordSettings(chat_template_kwargs=arguments)
    templates = templates_in_force(tokenizer, trained_with)
    if not templates or (tokenizer.chat_template and not arguments):
        return tokenizer
    defaults, processors = trained_with.template_arguments, processor_template(folder)
    _write_templates(folder, {name: with_defaults(text, defaults) for name, text in templates.items()})
    if isinstance(processors, str) and templates.keys() == {
        DEFAULT
    }:  # It may be the only one that takes images.
        write_json(folder / "chat_template.json", {"chat_template": with_defaults(processors, defaults)})
    return load_tokenizer(folder, settings.trust_remote_code)


def _write_templates(folder: Path, templates: dict[str, str]) -> None:
    """Any other that stayed in the folder would be chosen over these, for a chat with tools or by the processor."""
    shutil.rmtree(folder / _NAMED_TEMPLATES, ignore_errors=True)
    (folder / "chat_template.json").unlink(missing_ok=True)
    for path in (folder / _TOKENIZER_CONFIG_NAME, folder / "processor_config.json"):
        if path.is_file() and (config := read_json(path)).pop("chat_template", None) is not None:
            write_json(path, config)
    for name, text in templates.items():
        path = folder / (
            CHAT_TEMPLATE_NAME if name == DEFAULT else f"{_NAMED_TEMPLATES}/{Path(name).name}.jinja"
        )
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _add_stops(path: Path, tokenizer: Any, used_template: bool) -> tuple[bool, str]:
    """A base model that has learned a chat template ends its turn with something that its config lacks.

    Returns whether anything was added, and the end of turn if that is no token.
    """
    try:
        encoder = Encoder(tokenizer, RecordSettings(), report=lambda _: None)
        learned, text = encoder.stop_ids, encoder.stop_text if used_template else ""
    except UserError:  # training cannot have used this template or end-of-text token either
        return False, ""
    config = read_json(path)
    changes: dict[str, Any] = {}
    known = listed_ids(config.get("eos_token_id"))
    if added := [token for token in learned if token not in known]:
        changes["eos_token_id"] = [*known, *added]
    if text:
        changes["stop_strings"] = list(dict.fromkeys([*listed_strings(config.get("stop_strings")), text]))
    if changes:
        config.pop("_from_model_config", None)
        write_json(path, config | changes)
    return bool(text or set(added) - {tokenizer.eos_token_id}), text


def listed_strings(stated: str | list[str] | None) -> list[str]:
    """A generation config's `stop_strings`, which may be one, several or none."""
    return [stated] if isinstance(stated, str) else stated or []
