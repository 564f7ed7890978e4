"""The model card: what an export is, how to load it, and how it was made. It gets published, so it names no file."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from loftshard.base.hub import is_hub_id
from loftshard.data.locate import split_weight
from loftshard.data.settings import NO_TEMPLATE
from loftshard.export import markdown
from loftshard.export.formats.base import ExportFormat
from loftshard.export.source import model_name
from loftshard.format.hub import HUB_PREFIX
from loftshard.format.local_paths import PATH_HINT, without_local_paths
from loftshard.hf.meta_model import auto_class

# The options of `train` whose text is a choice. Any other text may be a path or a private name.
_CHOICES = (
    "objective",
    "optimizer",
    "schedule",
    "block_order",
    "compute",
    "text_unit",
    "chat_template_kwargs",
)


def model_card(plan: ExportFormat) -> str:
    model, settings, remarks = plan.model, plan.settings, [*plan.warnings, *plan.files.remarks]
    remarks = list(map(markdown.text, remarks))
    manifest, run = without_local_paths(model.manifest), settings.run
    source = manifest.source
    widths = ", ".join(map(str, sorted({matrix.bits for matrix in model.manifest.matrices})))
    facts = {
        "source": source.name,
        "revision": source.revision,
        "model_type": source.model_type,
        "published in": source.quantization,
        "bits": widths,
        "steps trained": model.weights.step,
        "format": settings.format,
        "base": settings.chosen_base,
        "model_id": model.manifest.model_id,
    }
    if plan.low_bit:
        remarks.insert(0, plan.low_bit.report())
    record = model.record
    if record and record.objective.card_remark:
        remarks.append(record.objective.card_remark)
    if record and record.dataset.chat_template == NO_TEMPLATE:
        remarks.append("This model was trained without a chat template: give it prompts as plain text.")
    sections = [
        _front_matter(plan),
        f"# {markdown.text(model_name(manifest))}, {'fine-tuned' if run else 'prepared'} with loftshard\n",
        _usage(plan),
        *(f"{remark}\n" for remark in remarks),
        "The source model's licence applies.\n",
        _table("Source", facts),
        _table("Quantization settings (`prep loftq`)", manifest.settings | {PATH_HINT: None}),
    ]
    if record:
        resolved = {"batch_size": record.info.batch_size} if record.info.batch_size else {}
        sections.append(_table("Training settings (`train`)", _public({**record.as_typed, **resolved})))
    return "\n".join(sections)


def _public(settings: Mapping[str, Any]) -> dict[str, Any]:
    shown = {
        name: value for name, value in settings.items() if isinstance(value, int | float) or name in _CHOICES
    }
    return shown | {
        name: list(filter(_is_hub_dataset, (split_weight(each)[0] for each in settings.get(name, ()))))
        for name in ("data", "eval_data")
    }


def _is_hub_dataset(name: str) -> bool:
    """OWNER/NAME may be a folder that has since been moved, unless the hub's cache has it."""
    repository = name.removeprefix(HUB_PREFIX).partition(":")[0]
    cached = Path(constants.HF_HUB_CACHE, f"datasets--{repository.replace('/', '--')}")
    return is_hub_id(repository) and (name.startswith(HUB_PREFIX) or cached.is_dir())


def _usage(plan: ExportFormat) -> str:
    """A multimodal model has its own class. AutoModelForCausalLM would refuse it, or leave out its towers."""
    loader = auto_class(plan.model.skeleton.config).__name__
    return plan.usage().replace("AutoModelForCausalLM", loader)


def _front_matter(plan: ExportFormat) -> str:
    lines = [f"library_name: {plan.library_name}", "pipeline_tag: text-generation", "tags: [loftshard]"]
    if plan.base_model:
        plain = is_hub_id(plan.base_model)
        lines.append(f"base_model: {plan.base_model if plain else json.dumps(plan.base_model)}")
    return "\n".join(["---", *lines, "---\n"])


def _table(title: str, values: Mapping[str, Any]) -> str:
    return "\n".join([f"## {title}\n", "| Name | Value |", "|---|---|", *_rows(values, "")]) + "\n"


def _rows(values: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _rows(value, f"{prefix}{name}.")
        elif value is not None and value != []:
            items = value if isinstance(value, list) else [value]
            text = ", ".join(item if isinstance(item, str) else json.dumps(item) for item in items)
            cell = markdown.code(text).replace("|", "\\|")
            yield f"| {markdown.text(prefix + name)} | {cell} |"
