"""Ollama's Modelfile.

Ollama renders prompts with a Go template. Given none, it may pick one that merely resembles the file's Jinja, and
older versions cannot run Jinja at all. So the Modelfile has one, built from what the Jinja prints around each message.
"""

import re
from contextlib import suppress
from typing import Any

from loftshard.data.chat.render import Renderer, TemplateRefusalError
from loftshard.data.record import REASONING_KEYS
from loftshard.export.formats.gguf.architectures import NotForGguf
from loftshard.export.formats.gguf.prompting import Prompting

_CONTENT = "Zq7content{}Xv3"
_ANY_CONTENT = re.compile(_CONTENT.format(r"(S|T|\d+)"))
_SYSTEM, _THOUGHT = "S", "T"
_GO_TEMPLATE = (
    "{{ if .System }}%(system)s{{ else }}%(start)s{{ end }}"
    "{{ $asked := false }}{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq $m.Role "user" }}{{ $asked = true }}%(late_system)s%(question)s'
    "{{ if $last }}%(prompt)s{{ end }}"
    '{{ else if eq $m.Role "assistant" }}{{ if $asked }}%(before_answer)s{{ end }}'
    "%(answer)s{{ if not $last }}%(after_answer)s{{ end }}"
    "{{ end }}{{ end }}"
)
# Go's templates have no function for it.
_TRIM = (
    '{{ define "trimmed" }}{{ if . }}{{ $end := len (slice . 1) }}'
    '{{ if eq (slice . 0 1) " " "\\n" "\\r" "\\t" }}{{ template "trimmed" (slice . 1) }}'
    '{{ else if eq (slice . $end) " " "\\n" "\\r" "\\t" }}{{ template "trimmed" (slice . 0 $end) }}'
    "{{ else }}{{ . }}{{ end }}{{ end }}{{ end }}"
)
_REFUSE_SYSTEM = '{{ slice "This model takes no system message" 99 }}'  # Go shows the call that failed.


def modelfile(model_file: str, prompting: Prompting) -> str | None:
    """None if the chat template cannot be written in Go."""
    template = _go_template(prompting) if prompting.template else "{{ .Prompt }}"
    if template is None:
        return None
    if lost := [text for text in prompting.stop_texts if not _quoted(text)]:
        raise NotForGguf(f"its answers end at {lost[0]!r}, which neither GGUF nor a Modelfile can hold")
    stops = dict.fromkeys(map(_quoted, [*prompting.stop_tokens, *prompting.stop_texts]))
    lines = [f"FROM ./{model_file}", f'TEMPLATE """{template}"""']
    return "\n".join([*lines, *(f"PARAMETER stop {text}" for text in stops if text)]) + "\n"


def _quoted(text: str) -> str | None:
    """A Modelfile has no escapes. It loses most control characters, and quotes at a line's end close a value."""
    if not text or not re.sub(r"[\t\r\n]", "", text).isprintable() or re.search(r'"""\s*[\r\n]', text):
        return None
    return f'"{text}"' if text.isprintable() and '"' not in text else f'"""{text}"""'


def _go_template(prompting: Prompting) -> str | None:
    """For chats with no tools. None if the Jinja does more there than put fixed text between the messages."""
    plain = [_pieces(prompting, turns, system=False) for turns in range(3)]
    if len(plain[1]) != 7:
        return None
    start, _, after_user, _, after_answer, _, prompt = plain[1]

    def history(turns: int) -> list[str]:
        return [
            piece for n in range(turns) for piece in (str(2 * n), after_user, str(2 * n + 1), after_answer)
        ]

    if plain != [[start, *history(turns), str(2 * turns), prompt] for turns in range(3)]:
        return None
    texts = {"start": start, "after_answer": after_answer, "prompt": prompt}
    parts = {name: _go_literal(text) for name, text in texts.items()} | {
        "system": _REFUSE_SYSTEM,
        "late_system": "",
        "before_answer": _before_answer(prompting, after_user),
        "question": _printed(prompting, "user", "$m.Content"),
        "answer": _printed(prompting, "assistant", "$m.Content"),
    }
    system = _printed(prompting, "system", "$.System")
    found = [_pieces(prompting, turns, system=True) for turns in range(3)]
    if len(found[0]) == 5:
        before, _, after, _, _ = found[0]
        if found == [[before, _SYSTEM, after, *history(n), str(2 * n), prompt] for n in range(3)]:
            parts["system"] = _go_literal(before) + system + _go_literal(after)
        elif found == [[start, *history(n), _SYSTEM, after, str(2 * n), prompt] for n in range(3)]:
            # Mistral's put it before the last question.
            parts["system"] = parts["start"]
            parts["late_system"] = "{{ if and $last $.System }}" + system + _go_literal(after) + "{{ end }}"
    template = _GO_TEMPLATE % parts
    return template + _TRIM if "{{ template " in template else template


def _printed(prompting: Prompting, role: str, variable: str) -> str:
    """A message's text, trimmed if the Jinja trims that role's."""
    plain, padded = (_pieces(prompting, 1, role == "system", padded=each) for each in ("", role))
    return _trimmed(variable) if plain == padded else f"{{{{ {variable} }}}}"


def _trimmed(variable: str) -> str:
    return f'{{{{ template "trimmed" {variable} }}}}'


def _before_answer(prompting: Prompting, plain: str) -> str:
    """Ollama parts a reply at the texts around `.Thinking`. Or else later prompts would get it back whole."""
    text = _go_literal(plain)
    if not prompting.thought_marks or re.search(r'[{}"]', "".join(prompting.thought_marks)):
        return text
    reasoned = _pieces(prompting, 1, system=False, reasoning=True)
    if len(reasoned) == 9 and reasoned[3] == _THOUGHT:  # The Jinja keeps earlier reasoning.
        kept = _go_literal(reasoned[2]) + _trimmed("$m.Thinking") + _go_literal(reasoned[4])
        text = "{{ if $m.Thinking }}" + kept + "{{ else }}" + text + "{{ end }}"
    opening, closing = prompting.thought_marks
    return text + "{{ if false }}" + opening + "{{ .Thinking }}" + closing + "{{ end }}"


def _pieces(
    prompting: Prompting, turns: int, system: bool, reasoning: bool = False, padded: str = ""
) -> list[str]:
    """The prompt after so many answers, as the template's own texts with the messages' names between them."""
    roles = {_SYSTEM: "system"} if system else {}
    roles |= {str(number): ("user", "assistant")[number % 2] for number in range(2 * turns + 1)}
    words = {
        name: (" {} " if r == padded else "{}").format(_CONTENT.format(name)) for name, r in roles.items()
    }
    tokenizer = prompting.tokenizer
    assert prompting.template
    text, render = "", Renderer(tokenizer, prompting.template, {})
    # A multimodal model's template may print only contents that are lists of parts.
    for content in (str, lambda own: [{"type": "text", "text": own}]):
        messages: list[Any] = [{"role": r, "content": content(words[name])} for name, r in roles.items()]
        if reasoning:
            messages[-2] |= dict.fromkeys(REASONING_KEYS, _CONTENT.format(_THOUGHT))
        with suppress(TemplateRefusalError):
            if _ANY_CONTENT.search(text := render([messages], prompt=True)[0]):
                break
    return _ANY_CONTENT.split(text.removeprefix(tokenizer.bos_token) if prompting.adds_bos else text)


def _go_literal(text: str) -> str:
    """As a quoted string, so that no character of it means anything to Go or to the Modelfile's parser."""
    simple = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
    escaped = (simple.get(char) or (char if char.isprintable() else f"\\U{ord(char):08x}") for char in text)
    return '{{ "' + "".join(escaped) + '" }}'
