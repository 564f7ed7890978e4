"""The options that say how a data file is read, and how its records become training sequences."""

import enum
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError
from loftshard.base.options import Group, Settings, option, trust_remote_code_option

NO_TEMPLATE = "none"
USUAL_SEQ_LEN = 1024  # With no --seq-len, plain text is split at this length, and examples are packed to it.
# `apply_chat_template` takes these itself, or gives them to the template.
_NOT_ARGUMENTS = (
    *("self", "messages", "conversation", "conversations", "tools", "chat_template", "tokenize"),
    *(
        "add_generation_prompt",
        "continue_final_message",
        "return_assistant_tokens_mask",
        "sanitize_control_tokens",
    ),
)


def check_template_arguments(names: Iterable[Any], where: str) -> None:
    for name in names:
        if not str(name).isidentifier() or name in _NOT_ARGUMENTS:
            raise UserError(f"{where}: `{name}` cannot be an argument of the chat template. Remove it.")


@dataclass(frozen=True)
class RecordSettings(Settings):
    text_column: str | None = option(
        None,
        "Column that holds plain text. The loss covers all of its tokens. Default: columns are recognized "
        "by name.",
        group=Group.DATA_FORMAT,
        metavar="NAME",
    )
    prompt_column: tuple[str, ...] = option(
        (),
        "Column that holds the prompt, which is masked from the loss. Repeat the flag to join several "
        "columns with a blank line.",
        group=Group.DATA_FORMAT,
        metavar="NAME",
    )
    completion_column: str | None = option(
        None,
        "Column that holds the answer to the prompt. The loss covers its tokens.",
        group=Group.DATA_FORMAT,
        metavar="NAME",
    )
    messages_column: str | None = option(
        None,
        "Column that holds a chat, as a list of messages. The loss covers the assistant's turns.",
        group=Group.DATA_FORMAT,
        metavar="NAME",
    )
    chosen_column: str | None = option(
        None,
        "Column that holds the chosen answer of a preference pair, as text or as messages.",
        group=Group.DATA_FORMAT,
        metavar="NAME",
    )
    rejected_column: str | None = option(
        None,
        "Column that holds the rejected answer of a preference pair.",
        group=Group.DATA_FORMAT,
        metavar="NAME",
    )
    chat_template: str | None = option(
        None,
        "A Jinja chat template to use instead of the tokenizer's, or `none` to use no template.",
        group=Group.DATA_FORMAT,
        metavar="FILE",
    )
    chat_template_kwargs: str | None = option(
        None,
        "Arguments of the chat template, as JSON: '{\"enable_thinking\": false}'. A record's own "
        "`chat_template_kwargs` override them, and an export has them as its defaults.",
        group=Group.DATA_FORMAT,
        metavar="JSON",
    )
    text_unit: str | None = option(
        None,
        "What counts as one example in a plain text file. Default: each line, unless the lines are wrapped prose "
        "(paragraph) or run on with no blank lines (file).",
        group=Group.DATA_FORMAT,
        choices=("line", "paragraph", "file"),
    )
    encoding: str | None = option(
        None,
        "The data file's text encoding, such as cp1252. UTF-8, UTF-16 and UTF-32 need no flag.",
        group=Group.DATA_FORMAT,
        metavar="NAME",
    )
    dataset_config: str | None = option(
        None,
        "The configuration (subset) of a Hugging Face dataset, such as `main` for openai/gsm8k.",
        group=Group.DATA_FORMAT,
        metavar="NAME",
    )
    # It is no option. A run that was begun in format version 1 goes on reading its data as that did: with no column
    # beside the prompt but Alpaca's, and with no refusal of what is in doubt or what the template leaves out.
    as_in_version_1: bool = False
    # Nor is this one. Data that a stored run has trained on is not searched for lost images, whichever release took it.
    is_accepted: bool = False
    matches_answers: bool = False  # Nor this: whether GRPO rewards a match with the records' own answers.

    def __post_init__(self) -> None:
        if isinstance(self.chat_template_kwargs, dict):  # a TOML table
            object.__setattr__(
                self, "chat_template_kwargs", json.dumps(self.chat_template_kwargs, default=str)
            )
        super().__post_init__()
        check_template_arguments(self.template_arguments, "--chat-template-kwargs")
        pair = self.prompt_column or self.completion_column
        if sum(map(bool, (self.text_column, pair, self.messages_column))) > 1:
            raise UserError(
                "Give only one of --text-column, --messages-column, and --prompt-column with "
                "--completion-column."
            )
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise UserError(
                    f"--encoding {self.encoding} is not a text encoding. Use a name such as cp1252."
                ) from None

    @property
    def template_arguments(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(self.chat_template_kwargs or "{}"), dict):
                return arguments
        raise UserError(
            f"--chat-template-kwargs {self.chat_template_kwargs} is not a JSON object. Write it as in "
            "'{\"enable_thinking\": false}'."
        )

    @property
    def reads_pairs(self) -> bool:
        """Whether each row must be a preference pair."""
        return bool(self.chosen_column or self.rejected_column)

    @property
    def reads_tasks(self) -> bool:
        """Whether each row is a prompt, with all its other columns."""
        return False

    @property
    def maps_columns(self) -> bool:
        answers = (self.completion_column, self.chosen_column, self.rejected_column)
        return any((self.text_column, self.prompt_column, self.messages_column, *answers))


SAMPLE_PATH = Path(__file__).with_name("sample.jsonl")


class RecordKind(enum.Enum):
    """What an objective learns from. The values complete "data with ..."."""

    ANSWERS = "plain text, or an answer to each prompt"
    PAIRS = "a chosen and a rejected answer to each prompt"
    PROMPTS = "prompts, and any columns that the rewards need"

    @property
    def sequences(self) -> int:
        """Of up to --seq-len tokens each, in one example."""
        return 2 if self is RecordKind.PAIRS else 1


@dataclass(frozen=True)
class DataSettings(RecordSettings):
    """How a data set's records become sequences of tokens."""

    seq_len: int | None = option(
        None,
        "Maximum sequence length in tokens. Longer texts are split; longer chats and prompt-completion "
        "pairs are truncated. Under DPO, it is the limit for the prompt with each of its two answers. Default: what "
        f"the longest chat or pair needs, so that none is cut, and at least {USUAL_SEQ_LEN:,}; or a run's own.",
        group=Group.DATA,
        minimum=2,
        maximum=2**24,
        fixed=True,
    )
    packing: bool = option(
        True,
        "Sequence packing: put several examples in each sequence, with no attention between them. On by "
        "default.",
        group=Group.DATA,
        fixed=True,
    )
    share_prefixes: bool = option(
        True,
        "Compute text that a step's sequences start with only once: a system prompt, a pair's prompt, a chat's "
        "history. This changes speed but not the result. On by default.",
        group=Group.DATA,
    )
    trust_remote_code: bool = trust_remote_code_option()
    kind: RecordKind = RecordKind.ANSWERS  # It is no option, nor are the next two: the objective sets them.
    group_size: int = 1  # the completions that are sampled for each prompt
    completion_tokens: int = 0  # the most in one of those

    @property
    def reads_pairs(self) -> bool:
        return self.kind is RecordKind.PAIRS

    @property
    def reads_tasks(self) -> bool:
        return self.kind is RecordKind.PROMPTS
