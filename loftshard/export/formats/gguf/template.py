"""A chat template, rewritten so that llama.cpp turns a chat into the tokens that training did.

llama.cpp gives a template other variables than transformers does, and its tokenizer lacks some rules about spaces.
The rewritten template resets those variables, and applies those rules to the text that it prints.
"""

import json
import re
from typing import Any

from loftshard.data.chat.render import Renderer, TemplateRefusalError
from loftshard.export.formats.gguf.architectures import NotForGguf

_SPACE = "▁"
# llama-server defines these for every request. In training they were undefined, or had the run's values.
_SERVER_VARIABLES = ("enable_thinking", "date_string", "datetime")
_STRIP = (
    "{%% set parts = served.text.split(%(token)s) %%}{%% set served.text = '' %%}{%% for part in parts %%}"
    "{%% set served.text = served.text ~ (part if loop.%(end)s else %(joined)s) %%}{%% endfor %%}"
)


def served_template(template: str, tokenizer: Any, space_prefix: str) -> str:
    """`space_prefix` is where the template must put SentencePiece's space: "never", "first" or "always"."""
    values = {name: _literal(text) for name, text in _unknown_tokens(tokenizer).items()}
    values |= {name: f"override_{name}" for name in _SERVER_VARIABLES}
    # transformers always defines these two, and llama.cpp only if a request has them.
    values |= {name: f"{name} if {name} is defined else none" for name in ("tools", "documents")}
    if _thinks_by_default(template, tokenizer):
        del values["enable_thinking"]
    resets = "".join(
        f"{{% set {name} = {value} %}}\n"
        for name, value in values.items()
        if re.search(rf"\b{name}\b", template)
    )
    tokens = _printed_tokens(template, tokenizer)
    if edits := [*_strips(tokens), *_spaces([token.content for token in tokens], space_prefix)]:
        body = (
            template.removesuffix("\n") + "{{ '' }}"
        )  # Jinja drops a last newline, and spaces before a tag.
        start = "{% set printed %}\n" + body + "{% endset %}{% set served = namespace(text=printed) %}"
        return resets + start + "".join(edits) + "{{ served.text }}"
    return resets + template


def _unknown_tokens(tokenizer: Any) -> dict[str, str]:
    """The special tokens that llama.cpp does not give a template. A GGUF file names a BOS even if there is none."""
    named = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    others = {name: text for name, text in named.items() if name not in ("bos_token", "eos_token")}
    return others if "bos_token" in named else others | {"bos_token": ""}


def _thinks_by_default(template: str, tokenizer: Any) -> bool:
    """llama-server turns thinking on where it finds `<think>`, which is then right, and lets a request turn it off."""
    chat: list[Any] = [{"role": "user", "content": "Hello"}]
    try:
        trained, on = (
            Renderer(tokenizer, template, arguments)([chat], prompt=True)
            for arguments in ({}, {"enable_thinking": True})
        )
    except TemplateRefusalError:
        return False
    return "<think>" in template and "reasoning_content" in template and trained == on


def _printed_tokens(template: str, tokenizer: Any) -> list[Any]:
    """The added tokens that a chat may hold: the template's own, and those that are meant for its messages."""
    named = {
        text
        for name, text in tokenizer.special_tokens_map.items()
        if name in template and isinstance(text, str)
    }
    chat: list[Any] = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    shown = template
    for messages in (chat, chat[1:]):  # It may build a token from parts, as in <|{{ role }}|>.
        try:
            shown += Renderer(tokenizer, template, {})([messages], prompt=True)[0]
        except TemplateRefusalError:
            continue
    added = tokenizer.added_tokens_decoder.values()
    return [token for token in added if not token.special or token.content in named or token.content in shown]


def _strips(tokens: list[Any]) -> list[str]:
    """An added token may swallow the whitespace on either side of it."""
    if whole := [token.content for token in tokens if token.single_word]:
        raise NotForGguf(f"its token {whole[0]!r} counts only as a whole word, which GGUF cannot store")
    edits = []
    for token in tokens:
        text = _literal(token.content)
        if token.lstrip:
            edits.append(_STRIP % {"token": text, "end": "last", "joined": f"part.rstrip() ~ {text}"})
        if token.rstrip:
            edits.append(_STRIP % {"token": text, "end": "first", "joined": f"{text} ~ part.lstrip()"})
    return edits


def _spaces(tokens: list[str], space_prefix: str) -> list[str]:
    """A space goes before a stretch of text that has none, where llama.cpp would add one to every stretch."""
    if space_prefix == "never":
        return []
    marks = [f"{{% set served.text = '{_SPACE}' ~ served.text %}}"]
    if space_prefix == "always":
        marks.append(_for_each(tokens, f"token, token ~ '{_SPACE}'"))
    return [
        *marks,
        _for_each(tokens, f"'{_SPACE}' ~ token, token"),
        f"{{% set served.text = served.text.replace('{_SPACE} ', ' ').rstrip('{_SPACE}') %}}",
    ]


def _for_each(tokens: list[str], replacement: str) -> str:
    listed = ", ".join(map(_literal, tokens))
    return f"{{% for token in [{listed}] %}}{{% set served.text = served.text.replace({replacement}) %}}{{% endfor %}}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
