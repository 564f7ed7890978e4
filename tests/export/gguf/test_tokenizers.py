"""llama.cpp tokenizes as transformers does."""

import functools

import pytest
from tokenizers import Tokenizer, models, normalizers
from transformers import PreTrainedTokenizerFast

from loftshard.base.errors import UserError
from tests.support.gguf_tokenizers import (
    LLAMA3,
    QWEN2,
    SPECIAL,
    TEXTS,
    TOKENIZERS,
    byte_level,
    exported,
    gemma_like,
    stored,
)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_the_token_ids_of_transformers(name, llama_cpp, tmp_path, capsys):
    folder, tokenizer = exported(tmp_path, TOKENIZERS[name]())
    assert ("spaces beside an added token" in capsys.readouterr().err) == (name == "sentencepiece")
    assert stored(folder, "tokenizer.ggml.pre") == ("default" if "sentencepiece" in name else name)
    with llama_cpp(folder) as server:
        for text in TEXTS[:-1] if name == "tekken" else TEXTS:  # llama.cpp's Tekken splits at combining marks
            ids = tokenizer(text)["input_ids"]
            assert server.tokenize(text) == ids, text
            assert server.ask("/detokenize", tokens=ids)["content"].removeprefix("<s>").lstrip(" ") == text
    assert (folder / "Modelfile").read_text() == (
        'FROM ./model-BF16.gguf\nTEMPLATE """{{ .Prompt }}"""\nPARAMETER stop "</s>"\n'
    )


def unigram():
    pieces = [("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0), ("a", -1.0)]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.Unigram(pieces, 0)), **SPECIAL)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (functools.partial(byte_level, LLAMA3.replace("{1,3}", "{1,2}")), "pre-tokenizer is none of"),
        (functools.partial(byte_level, QWEN2, ignore_merges=True), "pre-tokenizer is none of"),
        (functools.partial(byte_level, normalizer=normalizers.Lowercase()), "a Lowercase normalizer"),
        (unigram, "is Unigram, not BPE"),
        (functools.partial(gemma_like, lost_merges=40), "does not join"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_change_is_refused(make, cause, tmp_path):
    with pytest.raises(UserError, match=f"{cause}.*--format merged"):
        exported(tmp_path, make())
    assert not (tmp_path / "out").exists()
