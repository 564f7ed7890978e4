"""The run that a program saves: where it may go, and the chat template that goes with it."""

from pathlib import Path
from typing import Any

from loftshard.api.tokens import shards_tokenizer
from loftshard.base.atomic import atomic_file
from loftshard.base.errors import FormatError
from loftshard.base.overwriting import other_job
from loftshard.data.chat.source import DEFAULT, templates_in_force, with_defaults
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.format.safetensors_io import TensorFile
from loftshard.hf.hub import model_files_in
from loftshard.run.folder import ADAPTER_NAME, Run
from loftshard.run.record import CHAT_TEMPLATE_NAME
from train.zero.partitions import Partitions


def check_destination(partitions: Partitions, path: Path) -> None:
    """Only an adapter that a program saved for the same shards is replaced. Every rank calls this."""
    with partitions.world.sync_errors():
        if partitions.world.is_main and (held := _other_content(path, partitions.folder.manifest.model_id)):
            raise other_job(path, held, "folder", "delete it")


def _other_content(path: Path, model_id: str) -> str | None:
    if Run(path).record or Run(path).checkpoints():
        return "a run of `train`"
    if (path / ADAPTER_NAME).exists():
        try:
            same = TensorFile(path / ADAPTER_NAME).metadata.get("model_id") == model_id
        except FormatError:
            same = False
        return None if same else "the adapter of another base model"
    return "a model" if path.is_dir() and "config.json" in model_files_in(path) else None


def run_template(run: Run, shards: Path, trust_remote_code: bool) -> str | None:
    """The template that a run was trained with, with its arguments as defaults. None if it is the shards' own."""
    settings = run.as_trained(RecordSettings())
    if settings == RecordSettings():
        return None
    template = templates_in_force(load_tokenizer(shards, trust_remote_code), settings).get(DEFAULT)
    return template and with_defaults(template, settings.template_arguments)


def own_template(partitions: Partitions, tokenizer: Any, inherited: str | None) -> str | None:
    """The template that a program has given its tokenizer, or else that of the run which it started from."""
    if not getattr(tokenizer, "chat_template", None):
        return inherited
    given, stock = (
        templates_in_force(each, RecordSettings()).get(DEFAULT)
        for each in (tokenizer, shards_tokenizer(partitions))
    )
    return inherited if given == stock else given


def save_template(run: Path, template: str | None) -> None:
    if template is None:
        (run / CHAT_TEMPLATE_NAME).unlink(missing_ok=True)
    else:
        with atomic_file(run / CHAT_TEMPLATE_NAME) as temporary:
            temporary.write_text(template, encoding="utf-8")
