"""`train generate`, against stock transformers on the same Q, A and B."""

import json

import pytest
import torch
from click.testing import CliRunner

import loftshard
from tests.support import reference
from tests.support.models import tiny_tokenizer
from tests.support.shards import make_shards
from train.cli import main

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def generate(*arguments):
    result = CliRunner().invoke(main, ["generate", *map(str, arguments)], catch_exceptions=False)
    return result.stdout if result.exit_code == 0 else result.stderr


def stock_answer(shards, text, count):
    """Greedy, with no cache."""
    model, tokenizer = reference.peft_model(shards), tiny_tokenizer()
    ids, answer = tokenizer.encode(text), []
    while len(answer) < count and tokenizer.eos_token_id not in answer:
        answer.append(model(input_ids=torch.tensor([ids + answer])).logits[0, -1].argmax().item())
    return tokenizer.decode(answer, skip_special_tokens=True) + "\n"


@pytest.mark.parametrize("family", ["qwen2", "mistral", "gemma2", "gpt2"])
def test_the_answer_is_stock_transformers_greedy_one(tmp_path, family):
    shards = make_shards(tmp_path, family, world_size=2)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    answer = generate(
        "--shards",
        shards,
        "--prompt",
        "Why?",
        "--max-new-tokens",
        12,
        "--chat-template",
        tmp_path / "chat.jinja",
    )
    assert answer == stock_answer(shards, "<s>user:Why?</s><s>assistant:", 12)


def test_sampling_follows_the_seed_and_a_prompt_must_fit(tmp_path):
    flags = ("--shards", make_shards(tmp_path), "--max-new-tokens", 12, "--temperature", 1)
    first, again, other = (generate(*flags, "--prompt", "Why?", "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    coldest, greedy = (generate(*flags, "--prompt", "Why?", "--temperature", value) for value in (1e-45, 0))
    assert coldest == greedy
    assert "Shorten it" in generate(*flags, "--prompt", "x" * 3000)
    assert "--prompt" in generate(*flags)


def test_the_answer_ends_at_the_models_own_stop_token_or_at_a_spelled_end_of_turn(tmp_path):
    shards, tokenizer = make_shards(tmp_path), tiny_tokenizer()
    flags = ("--prompt", "Why?", "--max-new-tokens", 40, "--temperature", 1)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    whole = generate("--shards", shards, *flags, "--chat-template", tmp_path / "chat.jinja")
    letter = next(each for each in whole[3:] if each.isascii() and each.isalnum() and each not in whole[:3])
    before = whole.partition(letter)[0]

    # Only the assistant's turn ends so, which leaves the prompt as it was.
    spelled = TEMPLATE.replace("</s>", "{{ '</s>' if m.role == 'user' else '" + letter + "' }}")
    (tmp_path / "spelled.jinja").write_text(spelled)
    assert (
        generate("--shards", shards, *flags, "--chat-template", tmp_path / "spelled.jinja") == before + "\n"
    )

    stops = {"eos_token_id": [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(letter)]}
    (tmp_path / "source" / "generation_config.json").write_text(json.dumps(stops))
    own = loftshard.prepare(tmp_path / "source", tmp_path / "own", rank=4, alpha=8, calibration="none")
    assert generate("--shards", own, *flags, "--chat-template", tmp_path / "chat.jinja") == before + "\n"
