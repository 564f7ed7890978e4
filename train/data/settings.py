"""The options that turn records into training sequences."""

from dataclasses import dataclass
from pathlib import Path

from prep.data.settings import RecordSettings
from prep.options import Group, option

SAMPLE_PATH = Path(__file__).with_name("sample.jsonl")


@dataclass(frozen=True)
class DataSettings(RecordSettings):
    seq_len: int = option(
        1024,
        "Maximum sequence length in tokens. Longer texts are split; longer chats and prompt-completion "
        "pairs are truncated.",
        group=Group.DATA,
        minimum=2,
        maximum=2**24,
    )
    packing: bool = option(
        True,
        "Sequence packing: put several examples in each sequence, with no attention between them. On by "
        "default.",
        group=Group.DATA,
    )
    trust_remote_code: bool = option(
        False,
        "Allow the custom modeling and tokenizer code that comes with the model to run.",
        group=Group.MODEL,
    )
