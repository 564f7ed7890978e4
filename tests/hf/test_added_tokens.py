"""`--add-tokens`: the tokenizer, the config and every table agree, and the model is otherwise as it was."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from loftshard.base.errors import UserError
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.reader import ModelFolder
from tests.support.models import VOCAB_SIZE, load_stock, save_tiny_model, tiny_tokenizer
from tests.support.stage_one import prepare

TOKENS = ("<|tide|>", "a,b é")


@pytest.mark.parametrize(
    ("family", "details", "size"),
    [
        ("llama", {}, 262),  # tied
        ("phi", {}, 262),  # with a bias in its head
        ("qwen2", {"vocab_size": 320}, 320),  # with spare rows
        ("gemma4", {}, 262),  # with a nested config and a second table
    ],
)
def test_an_export_has_the_tokens_and_their_rows(tmp_path, family, details, size):
    source = save_tiny_model(tmp_path / "source", family, **details)
    settings = json.loads((source / "tokenizer_config.json").read_text())
    del settings["tokenizer_class"]  # It changes where AutoTokenizer would give other ids.
    out = prepare(source, tmp_path / "loftq", bits=16, add_tokens=TOKENS)
    assert settings.items() <= json.loads((out / "tokenizer_config.json").read_text()).items()
    merged = export(ExportSettings(shards=out, format="merged", out=tmp_path / "merged"))
    tokenizer = AutoTokenizer.from_pretrained(merged)
    ids = ModelFolder(out).manifest.added_tokens
    assert list(ids) == list(TOKENS) and min(ids.values()) == len(AutoTokenizer.from_pretrained(source))
    assert tokenizer("".join(TOKENS), add_special_tokens=False).input_ids == list(ids.values())
    assert tokenizer.decode(list(ids.values()), skip_special_tokens=True) == "".join(TOKENS)

    before, (after, report) = load_stock(source), load_stock(merged, output_loading_info=True)
    assert not any(report.values()) and after.config.get_text_config().vocab_size == size
    old_tokenizer = AutoTokenizer.from_pretrained(source)
    for name, old in before.named_parameters():
        new = after.get_parameter(name)
        if len(old) != before.config.get_text_config().vocab_size:
            assert torch.equal(new, old), name
            continue
        assert torch.equal(new[:VOCAB_SIZE], old[:VOCAB_SIZE])
        for token, index in ids.items():
            pieces = old_tokenizer(token, add_special_tokens=False).input_ids
            torch.testing.assert_close(new[index], old[pieces].mean(0))
    assert after(torch.tensor([list(ids.values())])).logits.isfinite().all()


def test_an_aligned_table_stays_aligned_and_an_mtp_layers_copy_grows_too(tmp_path):
    source = save_tiny_model(tmp_path / "source", vocab_size=320)
    extra = {"mtp.embed_tokens.weight": torch.ones(320, 80)}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors")
    tokens = [f"<{number}>" for number in range(61)]
    folder = ModelFolder(prepare(source, tmp_path / "loftq", add_tokens=tokens))
    assert folder.read("model.embed_tokens.weight").shape == (384, 80)
    assert torch.equal(folder.carried().read("mtp.embed_tokens.weight"), torch.ones(384, 80))


@pytest.mark.parametrize(("family", "rows", "count"), [("llama", 320, 61), ("phi", 260, 2), ("phi", 320, 2)])
def test_exports_on_the_original_weights_have_the_rows_too(tmp_path, family, rows, count):
    source = save_tiny_model(tmp_path / "source", family, vocab_size=rows)
    out = prepare(source, tmp_path / "loftq", calibration="none", add_tokens=[f"<{n}>" for n in range(count)])
    merged, adapter = (
        export(ExportSettings(shards=out, format=kind, base="original", out=tmp_path / kind))
        for kind in ("merged", "peft")
    )
    ids = torch.tensor([[5, VOCAB_SIZE, VOCAB_SIZE + count - 1]])
    logits = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)(ids).logits
    expected = load_stock(merged, dtype=torch.float32)(ids).logits
    torch.testing.assert_close(logits[..., : VOCAB_SIZE + count], expected[..., : VOCAB_SIZE + count])


def test_a_known_token_changes_nothing_and_an_empty_one_is_refused(tmp_path, capsys):
    source = save_tiny_model(tmp_path / "source")
    known = prepare(source, tmp_path / "known", bits=16, add_tokens=["a", tiny_tokenizer().eos_token])
    assert capsys.readouterr().err.count("in the vocabulary already") == 2
    plain = prepare(source, tmp_path / "plain", bits=16)
    assert ModelFolder(known).manifest.model_id == ModelFolder(plain).manifest.model_id
    with pytest.raises(UserError, match="empty token"):
        prepare(source, tmp_path / "empty", add_tokens=[" "])
