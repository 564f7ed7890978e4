"""A tokenizer loads from whichever files its model has, and whatever else is installed."""

import base64
import io
import json

import pytest
import sentencepiece
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.models.auto import tokenization_auto

from loftshard.data.tokenize.tokenizer import load_tokenizer, write_tokenizer
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from tests.support.models import save_tiny_model, tiny_model, tiny_tokenizer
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


def with_own_rules(folder, config, model_type="llama"):
    """A byte-level tokenizer that cuts numbers into threes, under a config that may name a class with other rules."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "34", "12", "1234"]
    merges = [("3", "4"), ("1", "2"), ("12", "34")]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    threes = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([threes, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>"])
    folder.mkdir()
    core.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return core


NUMBERS, EOS = "it is 1234 fathoms", {"eos_token": "<|endoftext|>"}


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", **EOS},
        {
            "tokenizer_class": "Qwen2Tokenizer",
            **EOS,
            **dict.fromkeys(("bos_token", "unk_token", "pad_token")),
        },
        {"tokenizer_class": "TokenizersBackend", **EOS, "extra_special_tokens": ["<|endoftext|>"]},
        EOS,
    ],
    ids=lambda config: config.get("tokenizer_class"),
)
def test_tokenizer_json_decides_the_ids_in_training_and_wherever_the_tokenizer_is_written(tmp_path, config):
    core = with_own_rules(tmp_path / "source", config)
    tokenizer, expected = load_tokenizer(tmp_path / "source"), core.encode(NUMBERS).ids
    assert (tokenizer.encode(NUMBERS), tokenizer.decode(expected)) == (expected, NUMBERS)
    assert (len(tokenizer), tokenizer.eos_token) == (core.get_vocab_size(), "<|endoftext|>")
    for folder in (tmp_path / "beside an adapter", tmp_path / "source"):
        write_tokenizer(tokenizer, folder)
        loaded, written = (
            transformers.AutoTokenizer.from_pretrained(folder),
            (folder / "tokenizer_config.json").read_text(),
        )
        assert (loaded.encode(NUMBERS), loaded.eos_token) == (expected, "<|endoftext|>")
        assert "PreTrainedTokenizerFast" in written and "extra_special_tokens" not in written


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "TokenizersBackend"])
def test_bpe_dropout_is_off_in_training_and_in_serving(tmp_path, name):
    core, text = with_own_rules(tmp_path / "source", {"tokenizer_class": name, **EOS}), "123 1234 " * 50
    expected = core.encode(text).ids
    core.model.dropout = 0.5
    core.save(str(tmp_path / "source" / "tokenizer.json"))
    write_tokenizer(tokenizer := load_tokenizer(tmp_path / "source"), tmp_path / "out")
    assert tokenizer.encode(text) == expected != core.encode(text).ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == expected


def test_files_that_load_alike_are_written_unchanged(tmp_path):
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(tmp_path / "source")
    write_tokenizer(load_tokenizer(tmp_path / "source"), tmp_path / "out")
    source, out = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("source", "out")
    )
    assert source == out and b"GPT2Tokenizer" in out["tokenizer_config.json"]


def test_a_rule_that_few_texts_meet_is_kept(tmp_path):
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(tmp_path)
    core, text = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), "see https://tide.example now"
    core.normalizer = normalizers.Replace(Regex(r"https://\S+"), "URL")
    core.save(str(tmp_path / "tokenizer.json"))
    write_tokenizer(load_tokenizer(tmp_path), tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == core.encode(text).ids


def test_a_model_type_whose_class_transformers_insists_on_loads_right_from_shards_and_exports(tmp_path):
    source = tmp_path / "source"
    expected = (
        with_own_rules(source, {"tokenizer_class": "GPT2Tokenizer", **EOS}, "qwen2").encode(NUMBERS).ids
    )
    tiny_model("qwen2", vocab_size=320).save_pretrained(source)
    folders = [shards := prepare(source, tmp_path / "shards", bits=16)]
    for format, trust in (("merged", False), ("peft", True)):
        folders.append(
            export(ExportSettings(shards, format=format, out=tmp_path / format, trust_remote_code=trust))
        )
    for folder in folders:
        for trust in (None, True):
            loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
            assert loaded.encode(NUMBERS) == expected
