"""The options that turn records into training sequences."""

from dataclasses import dataclass
from pathlib import Path

from prep.data.settings import RecordSettings
from prep.errors import UserError
from prep.options import Group, option

SAMPLE_PATH = Path(__file__).with_name("sample.jsonl")
SFT, DPO = "sft", "dpo"


@dataclass(frozen=True)
class DataSettings(RecordSettings):
    objective: str | None = option(
        None,
        "sft reads one answer to each prompt, and dpo reads preference pairs. Default: whichever the data "
        "holds; if it holds both, the run's objective, or sft.",
        group=Group.DATA,
        choices=(SFT, DPO),
    )
    seq_len: int = option(
        1024,
        "Maximum sequence length in tokens. Longer texts are split; longer chats and prompt-completion "
        "pairs are truncated. Under DPO, it is the limit for the prompt with each of its two answers.",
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective == SFT and self.reads_pairs:
            raise UserError(
                "--chosen-column and --rejected-column name a preference pair. Add --objective dpo, or leave them out."
            )

    @property
    def reads_pairs(self) -> bool:
        return self.objective == DPO or super().reads_pairs

    @property
    def row_len(self) -> int:
        """The most tokens in one of --batch-size's rows."""
        return 2 * self.seq_len if self.reads_pairs else self.seq_len
