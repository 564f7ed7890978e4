"""A chat with a sequence for each answer is one example: in the store, in a step, in a split and in a pair."""

import numpy as np
import pytest

from loftshard.data.settings import DataSettings, RecordKind
from loftshard.data.sources import Sources, training_sources
from tests.support.models import tiny_tokenizer
from tests.train.data.test_sampler import SEQ_LEN, content, sampler
from train.data.show import show_data

# Only the last turn keeps its thought.
TEMPLATE = (
    "{% for m in messages %}<s>{{ '(' + m.reasoning + ')' if m.reasoning and loop.last }}{{ m.content }}</s>"
    "{% endfor %}{{ '<s>' if add_generation_prompt }}"
)
TOKENIZER = tiny_tokenizer()


def chat(name, answers):
    turns = [
        (
            {"role": "user", "content": f"{name}?"},
            {"role": "assistant", "content": f"{name}{n}", "reasoning": "h"},
        )
        for n in range(answers)
    ]
    return [message for turn in turns for message in turn]


def expected(messages):
    """Each answer's tokens and labels, from transformers' renderings."""
    found = []
    for index in range(1, len(messages), 2):
        prompt, whole = (
            TOKENIZER.apply_chat_template(
                messages[: index + 1 - is_prompt],
                chat_template=TEMPLATE,
                add_generation_prompt=is_prompt,
                return_dict=False,
            )
            for is_prompt in (True, False)
        )
        found.append((whole, whole[len(prompt) :]))
    return found


CHATS = [chat(name, 1 + number % 5) for number, name in enumerate("abcdefghijklmn")]


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    return lambda **options: DataSettings(
        **{"chat_template": tmp_path / "chat.jinja", "seq_len": SEQ_LEN} | options
    )


@pytest.fixture
def source(jsonl):
    return jsonl([{"messages": each} for each in CHATS])


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(("world_size", "micro_batch_size"), [(1, 1), (3, 2)])
def test_all_of_a_chats_sequences_are_in_one_step(
    source, byte_tokenizer, settings, packing, world_size, micro_batch_size
):
    data = Sources([source]).tokenize(byte_tokenizer, settings())
    assert data.lengths.max() > 2 * SEQ_LEN and not data.counts.truncated
    shape = {
        "packing": packing,
        "world_size": world_size,
        "micro_batch_size": micro_batch_size,
        "batch_size": 3,
    }
    ranks, seen = [sampler(data, process_rank=rank, **shape) for rank in range(world_size)], []
    for index in range(ranks[0].steps_per_epoch):
        steps, examples = [each.step(index) for each in ranks], np.concatenate(ranks[0].rows(index)).tolist()
        wanted = sorted(each for example in examples for each in expected(CHATS[example]))
        assert content(*steps) == wanted
        assert steps[0].label_count == sum(len(labels) for _, labels in wanted)
        assert len({len(step.micro_batches) for step in steps}) == 1
        assert all(len(batch.input_ids) <= micro_batch_size for step in steps for batch in step.micro_batches)
        seen += examples
    assert sorted(seen) == list(range(len(CHATS)))


def test_a_held_out_chat_has_all_its_sequences_on_one_side(source, byte_tokenizer, settings):
    sides = [
        each.tokenize(byte_tokenizer, settings())
        for each in training_sources([source], (), 0.3, 0, settings())
    ]
    names = [
        {TOKENIZER.decode(ids[1:2]) for n in range(len(data)) for ids, _ in data.sequences(n)}
        for data in sides
    ]
    assert not names[0] & names[1] and len(names[0] | names[1]) == len(CHATS)


def test_a_history_is_stored_once_and_each_sequence_is_cut_alone(jsonl, byte_tokenizer, settings, cache):
    sources = Sources([jsonl([{"messages": chat("a", 40)}])])
    whole = sources.whole(byte_tokenizer, settings())
    (path,) = cache.rglob("tokens.bin")
    assert path.stat().st_size / 4 < 2 * whole.needed_lengths[0] < whole.counts.tokens / 5
    assert whole.max_token_id < len(TOKENIZER)
    cut = sources.tokenize(byte_tokenizer, settings(seq_len=24))
    assert [ids.tolist() for ids, _ in cut.sequences(0)] == [ids[:24] for ids, _ in expected(chat("a", 3))]


@pytest.mark.parametrize("packing", [True, False])
def test_a_pairs_side_may_have_several_sequences(jsonl, byte_tokenizer, settings, packing):
    chosen, rejected = chat("a", 2), [chat("a", 1)[0], {"role": "assistant", "content": "no"}]
    source = jsonl([{"chosen": chosen, "rejected": rejected}] * 2)
    data = Sources([source]).tokenize(byte_tokenizer, settings(kind=RecordKind.PAIRS))
    step = sampler(data, packing=packing).step(0)
    (batch,) = step.micro_batches
    sides = [[token for _, labels in expected(side) for token in labels] for side in (chosen, rejected)]
    assert [each.tolist() for each in np.split(batch.targets.numpy(), batch.label_edges[1:-1])] == sides * 2
    assert step.token_count == 2 * sum(len(ids) for ids, _ in expected(chosen) + expected(rejected))


def test_the_preview_shows_each_sequence(jsonl, byte_tokenizer, settings, capsys):
    show_data(jsonl([{"messages": chat("a", 2)}]), byte_tokenizer, settings(), as_json=False)
    shown = capsys.readouterr().out
    assert "1 chat in several sequences" in shown
    assert shown.endswith("<s>a?</s><s>[[(h)a0</s>]]\n\n<s>a?</s><s>a0</s><s>a?</s><s>[[(h)a1</s>]]\n")
