"""A run's chat template, its arguments and its labels, through resuming, generation and export."""

import json
import shutil

import pytest
from click.testing import CliRunner
from transformers import AutoTokenizer

import loftshard
from loftshard.base.errors import UserError
from loftshard.run.folder import Run
from tests.support.models import save_tiny_model, tiny_tokenizer
from train.cli import main
from train.resolve import resolve_training

TURNS = "{% for m in messages %}<s>{{ m.role }}{{ tone | default(':') }}{{ m.content }}</s>{% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}<s>assistant{{ tone | default(':') }}{% endif %}"
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def train(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    source, tokenizer = save_tiny_model(folder / "source"), tiny_tokenizer()
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools[0].function.name }}" + TEMPLATE}
    tokenizer.save_pretrained(source)
    shards = loftshard.prepare(source, folder / "shards", rank=4, alpha=8, calibration="none")
    (folder / "chat.jsonl").write_text(json.dumps({"messages": CHAT, "tools": TOOLS}))
    flags = ("--shards", shards, "--seq-len", 64, "--chat-template-kwargs", '{"tone": "\'s:"}')
    shown = train("data", folder / "chat.jsonl", *flags)
    assert "Generation stops at: </s>\n" in shown
    assert shown.endswith("tide<s>user's:Why?</s><s>assistant's:[[So.</s>]]\n")
    train(*flags, "--data", folder / "chat.jsonl", "--steps", 1, "--out", folder / "run")
    return shards, folder / "run"


def exported(shards, run, out):
    train("export", "--shards", shards, "--run", run, "--format", "merged", "--out", out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    return lambda **options: tokenizer.apply_chat_template(CHAT, tokenize=False, **options)


def test_an_export_renders_every_chat_as_it_was_trained(trained, tmp_path):
    shards, run = trained
    render, text = exported(shards, run, tmp_path / "own"), "<s>user's:Why?</s><s>assistant's:So.</s>"
    assert (render(), render(tools=TOOLS)) == (text, "tide" + text)
    assert render(tone="=") == text.replace("'s:", "=")

    given = shutil.copytree(run, tmp_path / "run")
    (given / "chat_template.jinja").write_text("MINE" + TEMPLATE)
    render = exported(shards, given, tmp_path / "given")
    assert render() == render(tools=TOOLS) == "MINE" + text


def test_generation_takes_the_runs_template_arguments(trained):
    """A random model's answer hardly depends on its prompt, but the refusal of a long one counts its tokens."""
    flags = ["generate", "--shards", str(trained[0]), "--run", str(trained[1]), "--prompt", "x" * 3000]
    for tone, given in (("'s:", []), ("=", ["--chat-template-kwargs", '{"tone": "="}'])):
        fed = tiny_tokenizer().encode(
            f"<s>user{tone}{'x' * 3000}</s><s>assistant{tone}", add_special_tokens=False
        )
        assert f"The prompt has {len(fed):,} tokens" in CliRunner().invoke(main, flags + given).stderr


def test_an_earlier_run_resumes_or_is_told_that_its_labels_were_corrected(trained, tmp_path):
    run = Run(shutil.copytree(trained[1], tmp_path / "run"))
    record = json.loads((run.path / "settings.json").read_text())
    info = run.record.info

    def resume(relabel=False, **changes):
        changed = {key: value for key, value in (record | changes).items() if value is not None}
        (run.path / "settings.json").write_text(json.dumps(changed))
        job = resolve_training({"resume": True, "out": run.path, "relabel": relabel})
        job.out.check_same_data(job.settings, info)

    resume(encoder_version=None)
    with pytest.raises(UserError, match=r"labels have been corrected.*add --relabel"):
        resume(encoder_version=None, data_fingerprint="other")
    resume(relabel=True, encoder_version=None, data_fingerprint="other")
    with pytest.raises(UserError, match="trained on other data"):
        resume(relabel=True, data_fingerprint="other")
