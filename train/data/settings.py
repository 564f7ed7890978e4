"""The options that turn records into training sequences."""

from dataclasses import dataclass
from pathlib import Path

from prep.data.settings import RecordSettings
from prep.options import option

SAMPLE_PATH = Path(__file__).with_name("sample.jsonl")


@dataclass(frozen=True)
class DataSettings(RecordSettings):
    seq_len: int = option(1024, "Most tokens in one sequence.", minimum=2, maximum=2**24)
    packing: bool = option(True, "Fill each sequence with several examples, which cannot see one another.")
    trust_remote_code: bool = option(False, "Run the Python code that came with the model, if there is any.")
