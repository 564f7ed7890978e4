"""The model card: what an export is, how to load it, and how it was made."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prep.console import warn
from prep.data.settings import NO_TEMPLATE
from train.export.formats.peft import BASE_FOLDER, CONFIG_NAME
from train.export.settings import BNB, MERGED, ExportSettings
from train.export.weights import TrainedModel
from train.run.adapter import SETTINGS_NAME

_MERGED_USE = """\
These are the merged weights, in {dtype}.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("DIR")
tokenizer = AutoTokenizer.from_pretrained("DIR")
```
"""

_ADAPTER_USE = f"""\
This is a LoRA adapter with its own base in `{BASE_FOLDER}/`: {{base}}.
**The adapter is right only on that base.** On the original weights it loads with no error and is wrong.

```python
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained("DIR")
tokenizer = AutoTokenizer.from_pretrained("DIR/{BASE_FOLDER}")
```

`{CONFIG_NAME}` names the base by its absolute path. After moving this folder, set
`base_model_name_or_path` there to the new path of `{BASE_FOLDER}/`, or load the two yourself:

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("DIR/{BASE_FOLDER}"), "DIR")
```
"""


def model_card(model: TrainedModel, settings: ExportSettings, remarks: Sequence[str]) -> str:
    source, run = model.manifest.source, settings.run
    widths = ", ".join(map(str, sorted({matrix.bits for matrix in model.manifest.matrices})))
    facts = {
        "source": source.name,
        "revision": source.revision,
        "model_type": source.model_type,
        "bits": widths,
        "steps trained": model.weights.step,
        "format": settings.format,
        "model_id": model.manifest.model_id,
    }
    trained_with = _run_settings(run / SETTINGS_NAME) if run else {}
    if trained_with.get("chat_template") == NO_TEMPLATE:
        remarks = [*remarks, "It was trained with no chat template: give it prompts as plain text."]
    sections = [
        _front_matter(model, settings),
        f"# {Path(source.name).name}, {'fine-tuned' if run else 'prepared'} with loftshard\n",
        _usage(settings),
        *(f"{remark}\n" for remark in remarks),
        "The source model's licence applies.\n",
        _table("Source", facts),
        _table("Settings of `prep loftq`", model.manifest.settings),
    ]
    if trained_with:
        sections.append(_table("Settings of `train`", trained_with))
    return "\n".join(sections)


def _front_matter(model: TrainedModel, settings: ExportSettings) -> str:
    lines = [
        f"library_name: {'transformers' if settings.format == MERGED else 'peft'}",
        "pipeline_tag: text-generation",
        "tags: [loftshard]",
    ]
    # The hub takes only its own ids here, and tools would put an adapter on the model that this names.
    if settings.format == MERGED and model.manifest.source.revision:
        lines.append(f"base_model: {model.manifest.source.name}")
    return "\n".join(["---", *lines, "---\n"])


def _usage(settings: ExportSettings) -> str:
    if settings.format == MERGED:
        return _MERGED_USE.format(dtype=settings.dtype)
    if settings.format != BNB:
        return _ADAPTER_USE.format(base=f"the weights that it was fitted to, in {settings.dtype}")
    return _ADAPTER_USE.format(base="the 4-bit codes that it was fitted to, for bitsandbytes") + (
        "\nDo not call `merge_and_unload`: on a 4-bit base it quantizes again. "
        "`train export --format merged` does not.\n"
    )


def _run_settings(path: Path) -> Mapping[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())["settings"])
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError):
        warn(f"{path} is damaged, so the model card leaves out the run's settings.")
        return {}


def _table(title: str, values: Mapping[str, Any]) -> str:
    return "\n".join([f"## {title}\n", "| Name | Value |", "|---|---|", *_rows(values, "")]) + "\n"


def _rows(values: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _rows(value, f"{prefix}{name}.")
        elif value is not None and value != []:
            text = value if isinstance(value, str) else json.dumps(value)
            cell = " ".join(text.split()).replace("|", "\\|")
            yield f"| {prefix}{name} | `{cell}` |"
