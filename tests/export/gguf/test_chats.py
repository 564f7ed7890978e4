"""llama.cpp and Ollama give a chat the tokens that training did, and stop where it does."""

import functools
import json
import shlex
import urllib.error

import pytest
from tokenizers import AddedToken

from loftshard.data.chat.source import with_defaults
from loftshard.run.record import CHAT_TEMPLATE_NAME
from tests.support.gguf_tokenizers import (
    CHAT,
    CHATML,
    MARKED_CHATML,
    TOKENIZERS,
    byte_level,
    exported,
    gemma_like,
    stored,
    trained_by_sentencepiece,
)

THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}<|over|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if CONDITION %}<think></think>{% endif %}{% endif %}"
)
THINKS_UNLESS_TOLD = THINKING.replace("CONDITION", "enable_thinking is defined and not enable_thinking")
THINKS_IF_TOLD = THINKING.replace("CONDITION", "not enable_thinking")
SPACED = (
    "{% for m in messages %}{{ m.role }} <|start|> {{ m.content }}<|over|><|start|> <|over|>{% endfor %}"
    "assistant\n"
)
LATE_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[Q] "
    "{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}\n\n{% endif %}{{ m.content | trim }} [A]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
    "{% endif %}{% endfor %}"
)
ODD_TEXT = (
    "{% if messages[0].role != 'system' %}system: \"{{ '{{' }}hi\\\t\"\"\"\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def with_no_bos():
    tokenizer = byte_level()
    tokenizer.bos_token = None
    return tokenizer


def with_greedy_tokens():
    tokenizer = byte_level()
    tokenizer.add_tokens(
        [AddedToken("[Q]", rstrip=True, special=True), AddedToken("[A]", lstrip=True, special=True)]
    )
    return tokenizer


CASES = {
    "defaults": (
        TOKENIZERS["qwen2"],
        with_defaults("{% if not terse %}x{% endif %}" + MARKED_CHATML, {"terse": True}),
    ),
    "BOS": (TOKENIZERS["llama-bpe"], LATE_SYSTEM),
    "BOS in plain text only": (TOKENIZERS["llama-bpe"], ODD_TEXT),
    "no BOS to print": (
        with_no_bos,
        "{{ bos_token }}{{ date_string | default('today') }}{{ tools | tojson }}" + CHATML,
    ),
    "thinking turned off": (byte_level, with_defaults(THINKS_UNLESS_TOLD, {"enable_thinking": False})),
    "thinking off by default": (byte_level, THINKS_IF_TOLD),
    "thinking on by default": (byte_level, THINKS_UNLESS_TOLD),
    "a space at the start only": (trained_by_sentencepiece, SPACED),
    "a space where there is none": (
        functools.partial(trained_by_sentencepiece, legacy=True),
        "{{ bos_token }}" + SPACED,
    ),
    "no space": (gemma_like, "{{ bos_token }}" + CHATML),
    "tokens that strip spaces": (with_greedy_tokens, LATE_SYSTEM),
}


@pytest.fixture(scope="module")
def export_of(tmp_path_factory):
    return functools.cache(
        lambda case: exported(tmp_path_factory.mktemp("chat"), CASES[case][0](), CASES[case][1])
    )


def trained_ids(tokenizer, chat, **arguments):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, **arguments)["input_ids"]


def forced(server, token, **body):
    body |= {"max_tokens": 3, "logit_bias": [[token, 100.0]], "temperature": 0}
    reply = server.ask("/v1/chat/completions", messages=CHAT, **body)
    (choice,) = reply["choices"]
    return choice["finish_reason"], choice["message"]["content"], reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize("case", CASES)
def test_llama_server_prompts_and_stops_as_in_training(case, export_of, llama_cpp):
    folder, tokenizer = export_of(case)
    with llama_cpp(folder) as server:
        for chat in (CHAT, CHAT[1:2]):
            assert server.tokenize(server.ask("/apply-template", messages=chat)["prompt"]) == trained_ids(
                tokenizer, chat
            )
        stop = "<|over|>" if "<|over|>" in CASES[case][1] else "</s>"
        assert forced(server, tokenizer.convert_tokens_to_ids(stop)) == (
            "stop",
            "",
            len(trained_ids(tokenizer, CHAT)),
        )
        assert forced(server, tokenizer.convert_tokens_to_ids("<note>"))[:2] == ("length", "<note>" * 3)
        if case.startswith("thinking"):  # A request can still choose.
            wanted = case != "thinking on by default"
            arguments = {"override_enable_thinking" if wanted else "enable_thinking": wanted}
            prompt = server.ask("/apply-template", messages=CHAT, chat_template_kwargs=arguments)["prompt"]
            assert server.tokenize(prompt) == trained_ids(tokenizer, CHAT, enable_thinking=wanted)


@pytest.mark.parametrize(
    "case", ["BOS", "BOS in plain text only", "thinking turned off", "a space where there is none"]
)
def test_ollama_prompts_as_in_training(case, export_of, ollama, llama_cpp):
    folder, tokenizer = export_of(case)
    ask, history = ollama(folder), [CHAT[1], {"role": "assistant", "content": "Low."}, CHAT[3]]
    with llama_cpp(folder) as server:
        padded = [{**each, "content": f"\n {each['content']} é\t\n"} for each in (CHAT[0], *history)]
        for chat in ([CHAT[0], *history], history, CHAT[1:2], padded):
            prompt = ask("/api/chat", messages=chat, _debug_render_only=True)["_debug_info"][
                "rendered_template"
            ]
            assert server.tokenize(prompt) == trained_ids(tokenizer, chat)
    reply = ask("/api/chat", messages=history, options={"num_predict": 1, "num_thread": 1})
    assert reply["prompt_eval_count"] == len(trained_ids(tokenizer, history))


@pytest.mark.parametrize("case", ["thinking on by default", "thinking turned off"])
def test_ollama_keeps_reasoning_apart_where_the_model_writes_any(case, export_of, ollama):
    folder, tokenizer = export_of(case)
    ask, thinks = ollama(folder), case == "thinking on by default"
    assert ("thinking" in ask("/api/show")["capabilities"]) == thinks
    if thinks:
        chat = [
            CHAT[1],
            {"role": "assistant", "content": "Low.", "thinking": "Hm.\n", "reasoning_content": "Hm."},
            CHAT[3],
        ]
        prompt = ask("/api/chat", messages=chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert "Hm." in prompt and prompt == tokenizer.decode(trained_ids(tokenizer, chat))


def test_every_kind_of_stop_reaches_both_servers(tmp_path, llama_cpp, ollama):
    tokenizer, texts = byte_level(), ['say "so"', "\n\nUser:", "a\tb ", "xx"]
    tokenizer.add_tokens(ordinary := [f"<{number}>" for number in range(6)])
    ids = tokenizer.convert_tokens_to_ids(ordinary)
    generation = {"eos_token_id": ids, "stop_strings": texts}
    folder, _ = exported(tmp_path, tokenizer, CHATML, files=[("generation_config.json", generation)])
    (command,) = (
        line for line in (folder / "README.md").read_text().splitlines() if line.startswith("llama-server")
    )
    with llama_cpp(folder, *shlex.split(command)[3:]) as server:
        for token in (*ids, tokenizer.convert_tokens_to_ids("x")):
            assert forced(server, token)[:2] == ("stop", "")
        # A byte that is no whole character would be an error, so the grammar picks the token.
        reply = server.ask("/completion", prompt="a", n_predict=1, grammar='root ::= "a"')
        assert reply["generation_settings"]["stop"] == [*ordinary[4:], *texts]
    shown = ollama(folder)("/api/show")["parameters"].splitlines()
    assert [json.loads(line.split(maxsplit=1)[1]) for line in shown] == [
        "</s>",
        "<|over|>",
        *ordinary,
        *texts,
    ]


def test_ollama_refuses_a_system_message_that_the_template_refuses(tmp_path, ollama):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + CHATML
    ask = ollama(exported(tmp_path, byte_level(), template)[0])
    assert ask("/api/chat", messages=CHAT[1:], _debug_render_only=True)["_debug_info"]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        ask("/api/chat", messages=CHAT, _debug_render_only=True)
    assert b"This model" in refusal.value.read()


def test_the_runs_template_is_stored_and_one_with_no_go_form_gets_no_modelfile(train, tmp_path):
    trained = train(world_size=1)
    template = "{% for m in messages %}{{ loop.index }} {{ m.role }}: {{ m.content }}<END>{% endfor %}"
    (trained.run / CHAT_TEMPLATE_NAME).write_text(template)
    folder = trained.export(tmp_path / "out", format="gguf", quant="bf16")
    assert stored(folder, "tokenizer.chat_template") == template
    card = (folder / "README.md").read_text()
    assert not (folder / "Modelfile").exists() and "ollama create" not in card
    assert "--reverse-prompt '<END>'" in card


def test_a_template_that_only_the_processor_has_is_stored(tmp_path):
    folder, _ = exported(tmp_path, byte_level(), files=[("chat_template.json", {"chat_template": CHATML})])
    assert stored(folder, "tokenizer.chat_template") == CHATML
    assert 'PARAMETER stop "<|over|>"' in (folder / "Modelfile").read_text()
