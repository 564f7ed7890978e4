"""A tokenizer loads from whichever files its model has, and whatever else is installed."""

import base64
import io
import json

import pytest
import sentencepiece
import transformers
from transformers.models.auto import tokenization_auto

from loftshard.data.tokenize.tokenizer import load_tokenizer
from tests.support.models import save_tiny_model, tiny_tokenizer
from tests.support.stage_one import prepare

TEXT = "the heron wades by the old mill"
TEKKEN = {
    "config": {
        "pattern": r"\S+|\s+",
        "version": "v3",
        "num_vocab_tokens": 256,
        "default_vocab_size": 260,
        "default_num_special_tokens": 4,
    },
    "vocab": [{"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode()} for i in range(256)],
    "special_tokens": [
        {"rank": rank, "token_str": token, "is_control": True}
        for rank, token in enumerate(["<unk>", "<s>", "</s>", "<pad>"])
    ],
}


def without_tokenizer(folder, family):
    for path in save_tiny_model(folder, family).glob("tokenizer*"):
        path.unlink()
    return folder


def ids_of(folder, text=TEXT):
    return load_tokenizer(folder)(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_sentencepiece_model_alone_gives_sentencepieces_ids(tmp_path, family):
    if family == "mistral" and transformers.__version__.startswith("5.17."):
        pytest.skip("this version's generic converter leaves out the first word's leading space")
    source, proto = without_tokenizer(tmp_path / "source", family), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=proto,
        model_type="bpe",
        vocab_size=30,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (source / "tokenizer.model").write_bytes(proto.getvalue())
    (source / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}'
    )
    expected = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()).encode(TEXT)
    assert ids_of(source) == expected
    assert ids_of(prepare(source, tmp_path / "out", bits=16, add_tokens=["<new>"]), TEXT + "<new>") == [
        *expected,
        30,
    ]


def test_tekken_alone_loads_without_mistral_common(tmp_path):
    source, expected = without_tokenizer(tmp_path / "source", "mistral"), [4 + byte for byte in TEXT.encode()]
    (source / "tekken.json").write_text(json.dumps(TEKKEN))
    assert ids_of(source) == expected
    out = prepare(source, tmp_path / "out", bits=16, add_tokens=["<new>"])
    assert ids_of(out, TEXT + "<new>") == [*expected, 260] and not (out / "tekken.json").exists()


def test_tokenizer_json_is_used_even_where_transformers_would_prefer_mistral_common(tmp_path, monkeypatch):
    (save_tiny_model(tmp_path, "mistral") / "tekken.json").write_text(json.dumps(TEKKEN))
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    assert ids_of(tmp_path) == tiny_tokenizer()(TEXT).input_ids
