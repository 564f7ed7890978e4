"""Answer prompts, one by one or in batches, from weights that stay packed.

An answer does not depend on the batch that its prompt is in, except for rounding: each prompt has its own random
stream, and prompts are padded to one length only where the model cannot tell.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList, TopPLogitsWarper

from loftshard.base.console import Progress, note
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.data.answers import Answer, AnswerReader
from loftshard.data.prompts import Prompt
from loftshard.data.record import Pair
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tokenizer import listed_ids, load_tokenizer
from loftshard.format.hub import open_folder
from loftshard.hf.layer.rope import fixed_rope_length
from loftshard.hf.meta_model import load_config
from loftshard.hf.text_config import TextConfig
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.run.folder import Run
from train.generate.printer import Printer
from train.load import load_whole, open_weights
from train.settings import GenerateSettings, SamplingSettings

_COLDEST = 1e-5  # Sampling below this temperature is greedy in effect, and its logits may overflow.
_SORTED_BATCHES = (
    16  # Prompts are sorted by length within this many batches, so answers come out as work goes on.
)
LONGEST_ANSWER = 32768  # by default
_SHORTEST_LOOP = 512


class Generator:
    """The weights load at the first answer, so that a bad prompt is refused before that."""

    def __init__(self, settings: GenerateSettings, run: Run | None = None) -> None:
        """`run` is the one that the settings name, if the caller has opened it."""
        self.settings, self.folder = settings, open_folder(settings.model.shards)
        self.run = run = run or (Run(settings.weights.run) if settings.weights.run else None)
        self.tokenizer = load_tokenizer(self.folder.path, settings.model.trust_remote_code)
        self.encoder = Encoder(self.tokenizer, run.as_trained(settings.records) if run else settings.records)
        config = TextConfig.of(load_config(self.folder.path, settings.model.trust_remote_code))
        self.max_positions = config.max_positions or 2**62
        self.reader = AnswerReader(self.tokenizer, self.encoder, _own_stop_ids(self.folder.path, config))
        self._device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    @cached_property
    def model(self) -> QuantizedCausalLM:
        weights = open_weights(self.folder, self.run, self.settings.weights, self.settings.model)
        try:
            return load_whole(self.settings.model, weights, self._device)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The quantized model does not fit on one device. Export it with `train export`, and serve it "
                "from there."
            ) from error

    def encode(self, prompt: Prompt) -> list[int]:
        ids = self.encoder.encode_prompt(prompt.record)
        if len(ids) >= self.max_positions:
            where = "" if prompt.record.where == Pair.where else f"{prompt.record.where}: "
            raise UserError(
                f"{where}The prompt has {len(ids):,} tokens, and the model has {self.max_positions:,} "
                "positions. Shorten it."
            )
        return ids

    def stream(self, prompt: list[int], number: int = 0) -> Answer:
        """Print the answer as it comes. `number` is added to the seed."""
        return self._answer([prompt], [number], 0, Printer(self.reader, prompt))[0]

    def answer_all(self, prompts: Sequence[list[int]], references: Sequence[str] = ()) -> Iterator[Answer]:
        """In the prompts' order. By default, an answer is never cut before it has twice any reference's length."""
        lengths = map(len, self.tokenizer(list(references), verbose=False)["input_ids"] if references else ())
        expected = 2 * max(lengths, default=0)
        size, longest_padded = self.settings.answers.batch_size, self._longest_padded()
        if size > 1 and len(prompts) > 1 and longest_padded <= 0:
            note("Padding could change this model's answers, so only prompts of one length share a batch.")

        def kind(number: int) -> int:
            return 0 if len(prompts[number]) <= longest_padded else len(prompts[number])

        with Progress("Answering", len(prompts), "prompt") as progress:
            for window in _pieces(range(len(prompts)), size * _SORTED_BATCHES):
                answers: dict[int, Answer] = {}
                by_length = sorted(window, key=lambda number: -len(prompts[number]))
                for _, alike in itertools.groupby(by_length, kind):
                    for batch in _pieces(list(alike), size):
                        answers.update(
                            zip(
                                batch, self._answer([prompts[n] for n in batch], batch, expected), strict=True
                            )
                        )
                        progress.update(len(batch))
                yield from (answers[number] for number in window)

    def _longest_padded(self) -> int:
        """Padding runs through recurrences. And a long prompt would set its batch's RoPE, or cut its answers short."""
        if self.model.has_mixers or not self.model.takes_positions:
            return 0
        limit = min(self.max_positions, fixed_rope_length(self.model.causal_lm) or self.max_positions)
        return limit - (self.settings.answers.max_new_tokens or limit // 2)

    def _answer(
        self,
        prompts: Sequence[list[int]],
        numbers: Sequence[int],
        expected: int,
        printer: Printer | None = None,
    ) -> list[Answer]:
        causal_lm, settings, pad = self.model.causal_lm, self.settings, self.reader.stop_ids[0]
        width = max(map(len, prompts))
        ids = torch.tensor([[pad] * (width - len(each)) + each for each in prompts], device=self._device)
        mask = torch.tensor(
            [[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=self._device
        )
        limit = settings.answers.max_new_tokens or max(LONGEST_ANSWER, expected)
        config = GenerationConfig(
            max_new_tokens=min(limit, self.max_positions - width),
            eos_token_id=self.reader.stop_ids,
            pad_token_id=pad,
            use_cache=True,
            do_sample=False,
        )
        written: list[list[int]] = [[] for _ in prompts]
        ended = [False] * len(prompts)

        def have_ended(rows: Tensor, *_: Any) -> Tensor:
            for row, token in enumerate(rows[:, -1].tolist()):
                if not ended[row]:
                    written[row].append(token)
                    if printer:
                        printer.show(written[row])
                    ended[row] = token in self.reader.stop_ids or self._ends(written[row], expected)
            return torch.tensor(ended, device=rows.device)

        processors = LogitsProcessorList()
        if settings.sampling.temperature >= _COLDEST:
            processors.append(_Sampler(settings.sampling, numbers, self._device))
        try:
            causal_lm.generate(
                ids,
                attention_mask=mask,
                generation_config=config,
                logits_processor=processors,
                stopping_criteria=StoppingCriteriaList([have_ended]),
            )
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The GPU ran out of memory for {len(prompts)} prompt(s) of up to {width:,} tokens. Lower "
                "--batch-size or --max-new-tokens."
            ) from error
        answers = list(map(self.reader.read, prompts, written))
        if printer:
            printer.finish(answers[0])
        return answers

    def _ends(self, written: list[int], expected: int) -> bool:
        """Whether an answer ends here though it has no stop token: at a spelled end of turn, or in a loop."""
        stop = self.reader.stop_text
        if stop and stop in self.reader.spell(written[-len(stop.encode()) - 1 :]):
            return True
        may_cut = not self.settings.answers.max_new_tokens and len(written) >= expected
        return may_cut and len(written) % _SHORTEST_LOOP == 0 and _loops(written)


def _loops(ids: list[int]) -> bool:
    """Whether the later half is one passage, three times or more."""
    half = ids[len(ids) // 2 :]
    periods = (n for n in range(1, len(half) // 3 + 1) if half[n : n + 8] == half[:8])
    return any(half[period:] == half[:-period] for period in periods)


class _Sampler:
    """Draws each row's token from that row's own random stream, and leaves greedy decoding no other choice."""

    def __init__(self, settings: SamplingSettings, numbers: Sequence[int], device: torch.device) -> None:
        self._temperature = settings.temperature
        self._nucleus = TopPLogitsWarper(settings.top_p) if settings.top_p < 1 else None
        self._streams = [torch.Generator(device).manual_seed(settings.seed + number) for number in numbers]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores / self._temperature
        rows = (self._nucleus(input_ids, scores) if self._nucleus else scores).softmax(-1)
        drawn = [
            torch.multinomial(row, 1, generator=own) for row, own in zip(rows, self._streams, strict=True)
        ]
        return torch.full_like(scores, -torch.inf).scatter_(1, torch.stack(drawn), 0.0)


def _own_stop_ids(folder: Path, config: TextConfig) -> list[int]:
    """Those at which the source model stops, and so its export."""
    path = folder / "generation_config.json"
    if path.is_file():
        return listed_ids(read_json(path).get("eos_token_id"))
    return listed_ids(config.eos_token_id)


def _pieces(numbers: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (numbers[start : start + size] for start in range(0, len(numbers), size))
