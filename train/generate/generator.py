"""Prompts to answers, in words: the tokenizer, the template and the stops around the decoder."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch

from loftshard.base.console import Progress, note
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.data.answers import Answer, AnswerReader
from loftshard.data.prompts import Prompt
from loftshard.data.record import Pair, images_in
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tokenizer import listed_ids, load_tokenizer
from loftshard.decode.decoder import Decoder
from loftshard.decode.request import Request
from loftshard.decode.sampling import Sampling
from loftshard.format.hub import open_folder
from loftshard.hf.meta_model import load_config
from loftshard.hf.text_config import TextConfig
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.run.folder import Run
from train.generate.printer import Printer
from train.load import load_whole, open_weights
from train.settings import GenerateSettings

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
        self.reader = AnswerReader(self.tokenizer, self.encoder, own_stop_ids(self.folder.path, config))
        self._sampling = Sampling(settings.sampling.temperature, settings.sampling.top_p)

    @cached_property
    def decoder(self) -> Decoder:
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        device = (
            device
            if device.type == "cpu"
            else torch.device(device.type, torch.accelerator.current_device_index())
        )
        weights = open_weights(self.folder, self.run, self.settings.weights, self.settings.model)
        try:
            self._model: QuantizedCausalLM = load_whole(self.settings.model, weights, device)
            decoder = Decoder(self._model, self.settings.answers.batch_size)
            decoder.prepare(self._sampling)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The model does not fit on one device. Export it with `train export`, and serve it from there."
            ) from error
        note(f"Decoding: {decoder.path}.")
        return decoder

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
        printer = Printer(self.reader, prompt)
        ((_, answer),) = self._answers([self._request(prompt, number, show=printer.show)])
        printer.finish(answer)
        return answer

    def answer_all(self, prompts: Sequence[list[int]], references: Sequence[str] = ()) -> Iterator[Answer]:
        """In the prompts' order. By default, an answer is never cut before it has twice any reference's length."""
        lengths = map(len, self.tokenizer(list(references), verbose=False)["input_ids"] if references else ())
        expected, ended, following = 2 * max(lengths, default=0), {}, 0
        answers = self._answers(
            [self._request(prompt, number, expected) for number, prompt in enumerate(prompts)]
        )
        _ = self.decoder  # before the progress bar's clock starts
        with Progress("Answering", len(prompts), "prompt") as progress:
            for number, answer in progress.track(answers):
                ended[number] = answer
                while following in ended:
                    yield ended.pop(following)
                    following += 1

    def _request(
        self,
        prompt: list[int],
        number: int,
        expected: int = 0,
        show: Callable[[list[int]], None] | None = None,
    ) -> Request:
        limit, reader = self.settings.answers.max_new_tokens, self.reader

        def ends(written: list[int]) -> bool:
            """With no stop token: at a spelled end of turn, or in a loop."""
            if show:
                show(written)
            return reader.spells_stop(written) or (
                not limit
                and len(written) >= expected
                and len(written) % _SHORTEST_LOOP == 0
                and _loops(written)
            )

        seed = self.settings.sampling.seed + number
        return Request(prompt, limit or max(LONGEST_ANSWER, expected), seed, reader.stop_ids, ends)

    def _answers(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        try:
            decoder = self.decoder
            if any(images_in(each.prompt) for each in requests):
                self._model.load_tower(self.folder, self.encoder)
            for each in decoder.decode(requests, self._sampling):
                yield each.index, self.reader.read(each.request.prompt, each.tokens)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory for the answers. Lower --batch-size or --max-new-tokens, or shorten the "
                "prompts."
            ) from error


def _loops(ids: list[int]) -> bool:
    """Whether the later half is one passage, three times or more."""
    half = ids[len(ids) // 2 :]
    periods = (n for n in range(1, len(half) // 3 + 1) if half[n : n + 8] == half[:8])
    return any(half[period:] == half[:-period] for period in periods)


def own_stop_ids(folder: Path, config: TextConfig) -> list[int]:
    """Those at which the source model stops, and so its export."""
    path = folder / "generation_config.json"
    if path.is_file():
        return listed_ids(read_json(path).get("eos_token_id"))
    return listed_ids(config.eos_token_id)
