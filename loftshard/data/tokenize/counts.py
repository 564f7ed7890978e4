"""What became of a file's records."""

from dataclasses import dataclass

OF_EXAMPLES = ("examples", "pairs", "prompts", "images", "split_chats")  # These grow with a source's weight.


@dataclass(frozen=True)
class Counts:
    """`examples`, `tokens` and `supervised_tokens` count what is trained on."""

    seq_len: int = 0  # 0 for data that has not been fitted to a length
    records: int = 0
    examples: int = 0
    pairs: int = 0  # the examples that are preference pairs: all or none
    prompts: int = 0  # those that are prompts to sample completions of: all or none
    tokens: int = 0
    supervised_tokens: int = 0
    images: int = 0  # the different ones of each example
    split: int = 0  # long texts that became several examples, with nothing lost
    split_chats: int = 0  # the examples with a sequence for each answer, or for each run of answers
    truncated: int = 0
    truncated_tokens: int = 0
    dropped_empty: int = 0
    dropped_long_prompt: int = 0
    dropped_marked: int = 0
    dropped_unprinted: int = 0
    dropped_identical: int = 0
    omitted_messages: int = 0
    quoting_special: int = 0
    longest_record: int = 0  # the least --seq-len at which nothing would be cut or split

    @property
    def dropped(self) -> int:
        unusable = self.dropped_empty + self.dropped_unprinted + self.dropped_identical
        return unusable + self.dropped_long_prompt + self.dropped_marked

    @property
    def sequences_per_example(self) -> int:
        return 2 if self.pairs else 1

    def drop_reasons(self) -> str:
        reasons = (
            (self.dropped_empty, "with an empty text, prompt or answer"),
            (self.dropped_long_prompt, f"whose prompt fills all {self.seq_len:,} tokens of --seq-len"),
            (self.dropped_marked, "marked as not to be learned"),
            (self.dropped_unprinted, "whose answers the chat template has no prompt for"),
            (self.dropped_identical, "whose chosen and rejected answers are identical"),
        )
        return ", ".join(f"{count:,} {reason}" for count, reason in reasons if count)

    def summary(self) -> str:
        lost = _counted(self.truncated_tokens, "token")
        cut = f" at --seq-len {self.seq_len} ({lost} lost)" if self.truncated else ""
        examples = _counted(self.examples, "pair" if self.pairs else "example")
        parts = [
            f"{examples}, {self.tokens:,} tokens, {self.supervised_tokens:,} supervised",
            f"{self.truncated:,} truncated{cut}",
            f"{self.dropped:,} dropped" + (f" ({self.drop_reasons()})" if self.dropped else ""),
        ]
        if self.images:
            parts.append(_counted(self.images, "image"))
        if self.split:
            parts.append(f"{_counted(self.split, 'long text')} split over several examples")
        if self.split_chats:
            parts.append(
                f"{_counted(self.split_chats, 'chat')} in several sequences, since the prompts rewrite earlier turns"
            )
        if self.omitted_messages:
            parts.append(
                f"{_counted(self.omitted_messages, 'answer')} with a part that the chat template leaves out"
            )
        if self.quoting_special:
            parts.append(
                f"{_counted(self.quoting_special, 'record')} with special tokens in a message's text"
            )
        return "; ".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
