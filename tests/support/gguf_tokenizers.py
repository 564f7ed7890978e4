"""A small tokenizer of each kind that llama.cpp knows, and a GGUF export of a tiny model that has one."""

import functools
import json
import re
import tempfile

import gguf
from sentencepiece import SentencePieceTrainer
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from tests.support.models import tiny_model

TEXTS = [
    "It's 1234567 apples, isn't it? WE'LL see: 3.14 + 2/3 = x_1!",
    "camelCaseWords and HTTPServer\tin  two   spaces    2024\n\n\nnew lines/\n/path\r\n",
    "Füße, naïve café; 你好，世界 🙂🙂",  # noqa: RUF001
    "def f(a):\n    return a**2  # 100%\n",
    "नमस्ते दुनिया",
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": TEXTS[0]},
    {"role": "assistant", "content": "Füße <note> 12"},
    {"role": "user", "content": "and HTTPServer"},
]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MARKED_CHATML = CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(pattern=None, ignore_merges=False, digits=False, normalizer=None):
    """Its merges were learned with no pre-tokenizer, so only the right one keeps them from crossing words."""
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = bytes_only
    pieces = [text[start : start + 4] for text in TEXTS for start in range(len(text))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        pieces, trainers.BpeTrainer(vocab_size=640, initial_alphabet=alphabet, show_progress=False)
    )
    learned = json.loads(backend.to_str())["model"]
    vocab = learned["vocab"] | {"Ġreturn": len(learned["vocab"])}  # which no merge makes
    backend = Tokenizer(models.BPE(vocab, list(map(tuple, learned["merges"])), ignore_merges=ignore_merges))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    if pattern:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only]
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True)] * digits + steps)
    backend.normalizer, backend.decoder = normalizer, decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    if ignore_merges:  # as in Llama 3 and Mistral
        bos = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=bos
        )
    return tokenizer


def gemma_like(lost_merges=0):
    """As transformers converts one: a merge for every split of a piece, in the order of the pieces' scores."""
    text = " ".join(TEXTS[:2]).replace(" ", "▁")
    pieces = {text[start : start + length] for start in range(len(text)) for length in (1, 2, 3)}
    pieces = sorted((p for p in pieces if not re.search(r"\s", p)), key=lambda piece: piece[::-1])
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [(p[:cut], p[cut:]) for p in pieces for cut in range(1, len(p))]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = GemmaTokenizer(vocab=vocab, merges=merges[lost_merges:], add_bos_token=True, **SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁", "\n", "\n\n")])
    return tokenizer


def trained_by_sentencepiece(legacy=False):
    with tempfile.TemporaryDirectory() as folder:
        SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[:2] * 4),
            model_prefix=f"{folder}/tokenizer",
            model_type="bpe",
            vocab_size=380,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            num_threads=1,
            minloglevel=2,
        )
        return LlamaTokenizer.from_pretrained(folder, add_bos_token=True, legacy=legacy)


TOKENIZERS = {
    "gpt-2": byte_level,
    "smollm": functools.partial(byte_level, digits=True),
    "llama-bpe": functools.partial(byte_level, LLAMA3, ignore_merges=True),
    "smaug-bpe": functools.partial(byte_level, LLAMA3),
    "qwen2": functools.partial(byte_level, QWEN2, normalizer=normalizers.NFC()),
    "qwen35": functools.partial(byte_level, QWEN35, normalizer=normalizers.NFC()),
    "tekken": functools.partial(byte_level, TEKKEN, ignore_merges=True),
    "sentencepiece": trained_by_sentencepiece,
    "sentencepiece with no space before a text": gemma_like,
}


def exported(folder, tokenizer, template=None, files=()):
    """A bf16 export of a model with that tokenizer, added tokens and spare embeddings; and its tokenizer."""
    tokenizer.add_tokens(["<|start|>", "<|over|>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken("<note>", normalized=False)])
    tokenizer.chat_template = template
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tiny_model(vocab_size=len(tokenizer) + 5, num_hidden_layers=1, **ids).save_pretrained(folder / "source")
    tokenizer.save_pretrained(folder / "source")
    for name, document in files:
        (folder / "source" / name).write_text(json.dumps(document))
    shards = run_loftq(
        LoftqSettings(model=str(folder / "source"), out=folder / "q", rank=2, calibration="none")
    )
    return export(ExportSettings(shards, out=folder / "out", format="gguf", quant="bf16")), load_tokenizer(
        shards
    )


def stored(folder, key):
    return gguf.GGUFReader(folder / "model-BF16.gguf").fields[key].contents()
