"""The options that say how a data file is read. Training and calibration share them."""

from dataclasses import dataclass

from prep.errors import UserError
from prep.options import option, validate

NO_TEMPLATE = "none"


@dataclass(frozen=True)
class RecordSettings:
    text_column: str | None = option(None, "Column of plain text, all of which is learned.", metavar="NAME")
    prompt_column: tuple[str, ...] = option(
        (), "Column of prompts. Repeat the flag to join several columns.", metavar="NAME"
    )
    completion_column: str | None = option(None, "Column of the answers to the prompts.", metavar="NAME")
    messages_column: str | None = option(None, "Column of chats, as lists of messages.", metavar="NAME")
    chat_template: str | None = option(
        None, "A Jinja chat template to use in place of the model's own, or `none`.", metavar="FILE"
    )
    text_unit: str = option(
        "line", "What makes one example in a plain text file.", choices=("line", "paragraph", "file")
    )
    encoding: str | None = option(
        None, "Encoding of data that is not in UTF-8, UTF-16 or UTF-32, such as cp1252.", metavar="NAME"
    )
    dataset_config: str | None = option(None, "Configuration of a hub data set.", metavar="NAME")

    def __post_init__(self) -> None:
        validate(self)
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
    def maps_columns(self) -> bool:
        return bool(self.text_column or self.prompt_column or self.completion_column or self.messages_column)
