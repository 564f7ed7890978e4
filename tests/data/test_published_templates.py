"""Every published chat template that `trl` ships, against transformers' own prompt and rendering of each answer."""

import contextlib
import importlib.util
import itertools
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
from tests.data.test_encode import answers, listed

# A `_training` twin is TRL's own edit of a template, which no model comes with.
SHIPPED = Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja")
TEMPLATES = sorted(path for path in SHIPPED if not path.stem.endswith("_training"))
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
    *("s u a u a u a u a", "u a u +a u a", "u c t c t c t a"),
)


def tokenizer_for(template):
    """Two line ends are one token, which may hold both the end of a prompt and the start of its answer."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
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


def words(value, pattern):
    return set(re.findall(pattern, str(value)))


def why_refused(messages, tools, renderings):
    """What an honest refusal must say, going by transformers' renderings alone. None if none is called for."""
    for index, (prompt, finished) in renderings.items():
        if tools and "Tides." not in prompt:
            return "does not print the list of tools"
        if not words(messages[:index], r"Fed\d+|Owncall\w+") <= words(prompt, r"Fed\d+|Owncall\w+"):
            return "may rest on it"
        if not words(messages[index], r"Owncall\w+") <= words(finished, r"Owncall\w+"):
            return "cannot be learned"
        is_closed = prompt.rstrip().endswith(("</think>", "<channel|>"))
        is_dropped = f"OwnThought{index}" not in finished and not prompt.rstrip().endswith("<think>")
        if (is_closed or is_dropped) and f"OwnThought{index}" in str(messages[index]):
            return "has reasoning"
    return None


def test_trl_ships_its_templates():
    assert len(TEMPLATES) > 30


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_answer_is_learned_after_the_prompt_that_a_server_feeds(path):
    source = re.sub(r"strftime_now\([^()]*\)", "'today'", path.read_text(encoding="utf-8"))
    tokenizer = tokenizer_for(source)
    apply, encoder = served_by(tokenizer), Encoder(tokenizer, RecordSettings(), lambda _: None)
    for script in SCRIPTS:
        messages, tools = chat(script), TOOLS if "c" in script else None
        record = Columns(RecordSettings(), print).record("line 1", {"messages": messages, "tools": tools})
        apart, tagged = ("".join(apply(chat(each), tokenize=False).split()) for each in ("u +a", "u <a"))
        if apart != tagged and all("OwnThought" in each for each in (apart, tagged)):
            messages = chat(
                script.replace("<", "+")
            )  # Under this template, a server parses the reasoning out.
        try:
            apply(messages, tools=tools, tokenize=False)
            renderings = {
                index: [
                    apply(
                        messages[: index + 1 - is_prompt],
                        tools=tools,
                        tokenize=False,
                        add_generation_prompt=is_prompt,
                    )
                    for is_prompt in (True, False)
                ]
                for index in record.learned
            }
            refusal = why_refused(messages, tools, renderings)
        except TemplateError:
            refusal = "the chat template fails"
        if refusal:
            with pytest.raises(UserError, match=f"line 1: .*{refusal}"):
                encoder.encode(record)
            continue

        encoded = encoder.encode(record)
        learned = answers(listed(encoded))
        assert answers(listed(encoder.encode(record))) == learned, (
            "an answer of a known kind takes a shorter way"
        )
        for (index, (prompt, finished)), (fed, labels) in zip(renderings.items(), learned, strict=True):
            assert fed == tokenizer.encode(prompt), script
            assert [token in encoder.stop_ids for token in labels].index(True) == len(labels) - 1, script
            written, own = tokenizer.decode(labels), words(messages[index], r"Own\w+")
            in_thought = prompt.rstrip().endswith("<think>")
            assert words(written, r"(?:Own|Fed)\w+") == (
                own if in_thought else own & words(finished, r"Own\w+")
            ), script
            assert written.count("</think>") == 1 or not in_thought, script
            if finished.startswith(prompt):
                rest = finished[len(prompt) :]
                # A template with no end of turn is given one. Others print a line end, EOS or a prompt after theirs.
                header = "<|start_header_id|>assistant<|end_header_id|>"
                assert written == rest + "</s>" or rest.startswith(written), script
                assert rest[len(written) :].strip() in ("", "</s>", header), script
            else:
                assert written.rpartition("</think>")[2].strip().removesuffix("</s>") in finished, script
        breaks = sum(
            later[: len(fed + labels)] != fed + labels
            for (fed, labels), (later, _) in itertools.pairwise(learned)
        )
        assert len(encoded.sequences) == 1 + breaks, script
