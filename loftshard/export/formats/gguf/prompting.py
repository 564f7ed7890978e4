"""How a prompt starts and an answer ends: the special tokens and the chat template, as they were trained."""

from contextlib import suppress
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.chat.anchors import THOUGHT_ENDS
from loftshard.data.chat.dialect import ANSWER, ANSWERED, ASKED, REASONED, REASONED_IN_TAGS, THOUGHT
from loftshard.data.chat.endings import TAG
from loftshard.data.chat.source import DEFAULT, templates_in_force
from loftshard.data.record import Chat, Message
from loftshard.data.settings import NO_TEMPLATE, RecordSettings
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tokenizer import listed_ids
from loftshard.export.formats.gguf.architectures import NotForGguf
from loftshard.export.formats.gguf.template import served_template
from loftshard.export.formats.gguf.vocabulary import Vocabulary
from loftshard.export.formats.gguf.writer import Metadata
from loftshard.export.model_files import listed_strings
from loftshard.hf.detokenize import detokenize

# The keys whose tokens end generation in llama.cpp, which has no list for them.
_STOP_KEYS = tuple(f"{name}_token_id" for name in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))


class Prompting:
    """`generation` is the generation config of any other export of the run.

    transformers treats a plain text and a rendered chat differently at their start; llama.cpp has one setting
    for both. Where they differ, the file follows the kind of prompt that the model was trained on.
    """

    def __init__(
        self, tokenizer: Any, generation: dict[str, Any], vocabulary: Vocabulary, use_template: bool
    ) -> None:
        settings = RecordSettings(chat_template=None if use_template else NO_TEMPLATE)
        encoder = Encoder(tokenizer, settings, report=lambda _: None)
        self.tokenizer = tokenizer
        self.warnings: list[str] = []
        if encoder.opening not in ([], [tokenizer.bos_token_id]):
            raise NotForGguf("its tokenizer starts a text with something other than its BOS token")
        self.adds_bos = encoder.opening == encoder.encode_prompt("Hello")[:1]
        if encoder.opening and not self.adds_bos:
            self._warn_of_plain_prompts(tokenizer.bos_token)

        # llama.cpp's own rule is `prepend`. The others are left to the template, if there is one.
        prefix = vocabulary.space_prefix
        in_template = prefix if encoder.has_template and prefix in ("first", "always") else "never"
        adds_space = prefix != "never" and in_template == "never"
        if in_template != "never":
            self._warn_of_plain_prompts("a space")
        elif not encoder.has_template:
            self._warn_of_added_tokens(spaced=prefix in ("first", "always"))
        self._templates = {
            name: served_template(text, tokenizer, in_template)
            for name, text in templates_in_force(tokenizer, RecordSettings()).items()
        }
        self.template = self._templates.get(DEFAULT) if use_template else None
        self.thought_marks = _thought_marks(tokenizer, encoder) if self.template else None

        stops = list(dict.fromkeys([*encoder.stop_ids, *listed_ids(generation.get("eos_token_id"))]))
        stops = [token for token in stops if 0 <= token < vocabulary.size]
        spelled = [encoder.stop_text, *listed_strings(generation.get("stop_strings"))]
        self.stop_tokens: list[str] = [detokenize(tokenizer, [token]) for token in stops]
        # What the file cannot hold, and a server must be told.
        self.stop_texts = list(dict.fromkeys(filter(None, [*self.stop_tokens[len(_STOP_KEYS) :], *spelled])))
        self.metadata: Metadata = {
            **dict(zip(_STOP_KEYS, stops, strict=False)),
            "eos_token_ids": stops,  # Ollama's own key
            "token_type": vocabulary.token_types(silent=stops[: len(_STOP_KEYS)]),
            # Without one, llama.cpp would take token 11 for it.
            "bos_token_id": stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
            "unknown_token_id": tokenizer.unk_token_id,
            "padding_token_id": tokenizer.pad_token_id,
            "add_bos_token": self.adds_bos,
            "add_eos_token": False,
            "add_space_prefix": adds_space,
        }

    @property
    def templates(self) -> Metadata:
        """The tokenizer's chat templates under their GGUF keys, even if the run used none."""
        named = dict(self._templates)
        return {
            "tokenizer.chat_template": named.pop(DEFAULT, None),
            "tokenizer.chat_templates": list(named) or None,
            **{f"tokenizer.chat_template.{name}": text for name, text in named.items()},
        }

    def _warn_of_plain_prompts(self, start: str) -> None:
        self.warnings.append(
            f"The tokenizer starts a plain text with {start}, and the GGUF file is set up for chats. Start a prompt "
            f"that bypasses the template with {start} yourself."
        )

    def _warn_of_added_tokens(self, spaced: bool) -> None:
        """With no template, nothing can apply the tokenizer's rules about the spaces beside them."""
        for token in self.tokenizer.added_tokens_decoder.values():
            if not token.special and (spaced or token.lstrip or token.rstrip or token.single_word):
                self.warnings.append(
                    f"llama.cpp treats the spaces beside an added token, such as {token.content!r}, differently. "
                    "Send a prompt that holds one as token ids."
                )
                return


def _thought_marks(tokenizer: Any, encoder: Encoder) -> tuple[str, str] | None:
    """What opens and closes the reasoning that the model learns to write. None if the template has it write none."""

    def learned(answer: Message) -> tuple[str, str]:
        with suppress(UserError):
            for ids, supervised in encoder.encode(Chat((ASKED, answer), (1,))).sequences:
                before = ids[: supervised.argmax()]
                return detokenize(tokenizer, before), detokenize(tokenizer, ids[supervised])
        return "", ""

    prompt, written = learned(REASONED)
    if THOUGHT not in written and THOUGHT_ENDS in encoder.template_text:
        prompt, written = learned(REASONED_IN_TAGS)
    opening, _, rest = written.partition(THOUGHT)
    closing, found, _ = (each.strip() for each in rest.partition(ANSWER))
    closing = tag[0] if (tag := TAG.match(closing)) else closing
    if not opening.strip() and closing in learned(ANSWERED)[1]:  # The prompt opens every thought.
        opening = "".join(tag for tag in TAG.findall(prompt)[-1:] if prompt.rstrip().endswith(tag))
    return (opening.strip(), closing) if found and opening.strip() and closing else None
