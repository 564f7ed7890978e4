"""Ollama's Modelfile.

Ollama renders prompts with a Go template. Given none, it may pick one that merely resembles the file's Jinja, and
older versions cannot run Jinja at all. So the Modelfile has one, built from what the Jinja prints around each message.
"""

import re
from typing import Any

from loftshard.data.chat.render import Renderer, TemplateRefusalError
from loftshard.export.formats.gguf.prompting import Prompting

_CONTENT = "Zq7content{}Xv3"
_ANY_CONTENT = re.compile(_CONTENT.format(r"\d+"))
_GO_TEMPLATE = (
    "{{ if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(start)s{{ end }}"
    "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq $m.Role "user" }}{{ $m.Content }}{{ if $last }}%(prompt)s{{ else }}%(after_user)s{{ end }}'
    '{{ else if eq $m.Role "assistant" }}{{ $m.Content }}{{ if not $last }}%(after_answer)s{{ end }}'
    "{{ end }}{{ end }}"
)


def modelfile(model_file: str, prompting: Prompting) -> str:
    lines = [f"FROM ./{model_file}"]
    if not prompting.template:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif template := _go_template(prompting):
        lines.append(f'TEMPLATE """{template}"""')
    # A Modelfile has no escapes for a stop string's quotes and control characters.
    stops = (text for text in prompting.stop_strings if text.isprintable() and '"' not in text)
    lines += [f'PARAMETER stop "{text}"' for text in stops if text]
    return "\n".join(lines) + "\n"


def _go_template(prompting: Prompting) -> str | None:
    """For chats with no tools. None if the Jinja does more there than put fixed text between the messages."""
    try:
        start, after_user, after_answer, prompt = _frames(prompting, 3, system=False)
        before_system, after_system, _ = _frames(prompting, 1, system=True)
        for turns in range(3):
            for system, head in ((False, [start]), (True, [before_system, after_system])):
                expected = [*head, *[after_user, after_answer] * turns, prompt]
                if _frames(prompting, 2 * turns + 1, system) != expected:
                    return None
    except (TemplateRefusalError, ValueError):  # It refuses a message, or drops or repeats one.
        return None
    texts = {"start": start, "before_system": before_system, "after_system": after_system}
    texts |= {"after_user": after_user, "after_answer": after_answer, "prompt": prompt}
    return _GO_TEMPLATE % {name: _go_literal(text) for name, text in texts.items()}


def _frames(prompting: Prompting, count: int, system: bool) -> list[str]:
    """What the template prints around the contents of a chat of `count` messages, after any system message."""
    roles = ["system"] * system + [("user", "assistant")[number % 2] for number in range(count)]
    messages: list[Any] = [{"role": role, "content": _CONTENT.format(n)} for n, role in enumerate(roles)]
    tokenizer = prompting.tokenizer
    assert prompting.template
    (text,) = Renderer(tokenizer, prompting.template, {})([messages], prompt=True)
    if _ANY_CONTENT.findall(text) != [message["content"] for message in messages]:
        raise ValueError("the messages are not printed once each, in order")
    return _ANY_CONTENT.split(text.removeprefix(tokenizer.bos_token) if prompting.adds_bos else text)


def _go_literal(text: str) -> str:
    """As a quoted string, so that no character of it means anything to Go or to the Modelfile's parser."""
    simple = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
    escaped = (simple.get(char) or (char if char.isprintable() else f"\\U{ord(char):08x}") for char in text)
    return '{{ "' + "".join(escaped) + '" }}'
