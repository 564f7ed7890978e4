"""How a prompt starts and an answer ends: the special tokens and the chat template, as they were trained."""

from typing import Any

from loftshard.data.chat.source import DEFAULT, templates_in_force
from loftshard.data.settings import NO_TEMPLATE, RecordSettings
from loftshard.data.tokenize.encode import Encoder
from loftshard.export.formats.gguf.architectures import NotForGguf
from loftshard.export.formats.gguf.writer import Metadata

# The keys whose tokens end generation. GGUF has no list for them.
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


class Prompting:
    """`stop_ids` are the generation config's, and `space_prefix` is the `Vocabulary`'s.

    transformers treats a plain text and a rendered chat differently at their start; llama.cpp has one setting
    for both. Where they differ, the file follows the kind of prompt that the model was trained on.
    """

    def __init__(self, tokenizer: Any, stop_ids: list[int], space_prefix: str, use_template: bool) -> None:
        settings = RecordSettings(chat_template=None if use_template else NO_TEMPLATE)
        encoder = Encoder(tokenizer, settings, report=lambda _: None)
        self.tokenizer, self.template = tokenizer, templates_in_force(tokenizer, settings).get(DEFAULT)
        self.warnings: list[str] = []
        if encoder.opening not in ([], [tokenizer.bos_token_id]):
            raise NotForGguf("its tokenizer starts a text with something other than its BOS token")

        first = encoder.encode_prompt("Hello")[0]
        self.adds_bos = encoder.opening == [first]
        if encoder.opening and not self.adds_bos:
            self._warn_of_plain_prompts(tokenizer.bos_token)
        adds_space = space_prefix != "never"
        if space_prefix == "first" and self.template and first in tokenizer.added_tokens_decoder:
            adds_space = False
            self._warn_of_plain_prompts("a space")
        elif space_prefix == "first" and self.template:
            self.warnings.append(
                "llama.cpp puts a space after each special token of a chat, which this tokenizer does not."
            )

        stops = list(dict.fromkeys([*encoder.stop_ids, *stop_ids]))
        spelled = [encoder.stop_text] if encoder.stop_text else []
        self.stop_strings: list[str] = [tokenizer.decode([token]) for token in stops] + spelled
        if unstored := self.stop_strings[min(len(stops), len(_STOP_KEYS)) :]:
            self.warnings.append(
                f"GGUF cannot store that an answer ends at {', '.join(map(repr, unstored))}. The Modelfile "
                "has that; give it to llama.cpp as a `stop` string."
            )
        self.metadata: Metadata = {
            **dict(zip(_STOP_KEYS, stops, strict=False)),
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
        named = templates_in_force(self.tokenizer, RecordSettings())
        return {
            "tokenizer.chat_template": named.pop(DEFAULT, None),
            "tokenizer.chat_templates": list(named) or None,
            **{f"tokenizer.chat_template.{name}": text for name, text in named.items()},
        }

    def _warn_of_plain_prompts(self, start: str) -> None:
        self.warnings.append(
            f"The tokenizer starts a plain text with {start}, but not a chat. The GGUF file follows the chat: "
            f"start a prompt that bypasses the template with {start} yourself."
        )
