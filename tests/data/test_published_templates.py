"""Every chat template that `trl` ships, against transformers' own rendering turn by turn and the generation marks."""

import contextlib
import importlib.util
import json
import re
from pathlib import Path

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from loftshard.base.errors import UserError
from loftshard.data.schema.columns import Columns
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.encode import Encoder

TEMPLATES = sorted(Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
TAG = re.compile(r"""<\|"\|>|<[^<>\s'"{}=]+>|\[/?[A-Z_]+\]""")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PARAMETERS}}
]


def chat(script):
    """The assistant's words start with `Own`, and all others with `Fed`. `c` is a call, and `+` adds reasoning."""
    messages, waiting = [], []
    for number, word in enumerate(script.split()):
        if word in "sut":
            role = {"s": "system", "u": "user", "t": "tool"}[word]
            messages.append({"role": role, "content": f"Fed{number} and Fed{number}"})
            messages[-1] |= {"tool_call_id": waiting.pop(0)} if word == "t" else {}
            continue
        message = {"role": "assistant", "content": f"Own{number} and Own{number}" * ("a" in word)}
        if "+" in word:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), f"OwnThought{number}")
        if "<" in word:
            message["content"] = f"<think>\nOwnThought{number}\n</think>\n\n{message['content']}"
        waiting = [
            f"call0000{n}" for n in range(word.count("c"))
        ]  # Each round has the same ids, as in many files.
        for name in waiting:
            function = {"name": "tide", "arguments": {"port": f"Own{name}n{number}", "days": 2}}
            message.setdefault("tool_calls", []).append(
                {"id": name, "type": "function", "function": function}
            )
        messages.append(message)
    return messages


SCRIPTS = (
    *("u a", "s u a u a u", "u +a u +a", "u <a u <a"),
    *("u c", "u c t a u a", "s u cc t t a", "u +c t +c t +a u +c t +a", "u ac t a", "u <c t <a"),
)


def tokenizer_for(template):
    core = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted(set(TAG.findall(template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def served_by(tokenizer):
    """transformers' rendering, in the first form of content and of arguments that the template prints."""

    def apply(messages, **options):
        if not takes_strings:
            messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            return tokenizer.apply_chat_template(messages, **options)
        except TypeError:
            messages = json.loads(json.dumps(messages))
            for call in (call for each in messages for call in each.get("tool_calls", ())):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            return tokenizer.apply_chat_template(messages, **options)

    takes_strings = False
    with contextlib.suppress(TemplateError):
        takes_strings = "Fed0" in tokenizer.apply_chat_template(chat("u a"), tokenize=False)
    return apply


def spans(mask):
    return [run.span() for run in re.finditer(rb"\x01+", bytes(mask))]


def test_trl_ships_its_templates():
    assert len(TEMPLATES) > 60


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_labels_are_what_the_served_model_must_write_or_a_note_says_why_not(path):
    source = re.sub(r"strftime_now\([^()]*\)", "'today'", path.read_text(encoding="utf-8"))
    tokenizer = tokenizer_for(source)
    apply = served_by(tokenizer)
    for script in SCRIPTS:
        messages, tools, notes = chat(script), TOOLS if "c" in script else None, []
        record = Columns(RecordSettings(), print).record("line 1", {"messages": messages, "tools": tools})
        encoder = Encoder(tokenizer, RecordSettings(), notes.append)
        try:
            text = apply(messages, tools=tools, tokenize=False)
        except TemplateError:
            with pytest.raises(UserError, match="line 1: the chat template fails"):
                encoder.encode(record)
            continue
        encoded = encoder.encode(record)
        assert (
            encoder.encode(record) == encoded
        )  # A plain chat takes a shorter way once its like has been seen.
        tokens = tokenizer(text, return_offsets_mapping=True)
        assert encoded.ids == tokens["input_ids"], script
        offsets = tokens["offset_mapping"]
        labels = [(offsets[first][0], offsets[last - 1][1]) for first, last in spans(encoded.supervised)]
        learned, noted = "|".join(text[start:end] for start, end in labels), " ".join(notes)
        assert "Fed" not in learned, script
        if "c" in script and "Owncall" not in text:
            assert "its turn is not learned" in noted, script
            assert len(labels) == sum("tool_calls" not in messages[index] for index in record.learned), script
            continue
        assert learned.count("Own") == text.count("Own"), script
        assert ("leaves out" in noted) >= any(
            word not in text for word in re.findall(r"(?:Own|Fed)\w+", str(messages))
        )

        is_as_served, prompt_ends = True, []
        for index in record.learned:
            prompt = apply(messages[:index], tools=tools, tokenize=False, add_generation_prompt=True)
            prompt_ends.append(prompt.rpartition("Fed")[2])
            answered = apply(messages[: index + 1], tools=tools, tokenize=False)
            answered = re.sub(r"(?<=>)\n</s>\Z", "", answered).rstrip()  # an EOS that closes the whole text
            if answered.startswith(prompt) and text.startswith(answered):
                end = next(end for start, end in labels if start == len(prompt))
                # With no end-of-turn token, an earlier turn may end in whitespace or run into the next.
                assert end == len(answered) or ("cannot learn to stop" in noted and end > len(answered)), (
                    script
                )
                assert "cannot learn to stop" in noted or any(
                    answered.endswith(stop) for stop in tokenizer.convert_ids_to_tokens(encoder.stop_ids)
                ), script
            else:
                is_as_served = False
        assert is_as_served == ("where training has" not in noted), (script, notes)

        if re.search(r"\{%-? *generation", source):
            mask = apply(messages, tools=tools, return_assistant_tokens_mask=True)["assistant_masks"]
            beyond = [
                token
                for token, *both in zip(encoded.ids, encoded.supervised, mask, strict=True)
                if both == [1, 0]
            ]
            assert set(beyond) <= set(encoder.stop_ids) or "prompt for message" in noted, script
            # The marks often include the end of the prompt, and what is printed after the end of the turn.
            missed = spans(
                marked and not label for marked, label in zip(mask, encoded.supervised, strict=True)
            )
            for first, last in missed:
                unlearned = tokenizer.decode(encoded.ids[first:last]).strip()
                assert any(unlearned in end for end in prompt_ends) or (unlearned, last) == (
                    "</s>",
                    len(mask),
                ), script
