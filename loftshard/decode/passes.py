"""The fast decoder's two passes over the model: a prefill of packed prompts, and a step of one token in each row.

Both are the model's own forward pass, with its fused layers. A step reads and writes only tensors that stay put,
and never waits for the GPU, so it is replayed as a CUDA graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from loftshard.data.batch import images_of_segments
from loftshard.data.record import images_in
from loftshard.decode.cache import Cache
from loftshard.decode.graphs import Graphs
from loftshard.decode.request import Completion
from loftshard.decode.sampling import Sampling, sample
from loftshard.hf.dry_run import TOKENS, replaced_forward
from loftshard.hf.layer.rope import fixed_rope_length
from loftshard.hf.vision.inputs import ImageInputs
from loftshard.kernels.launch import ceil_div
from loftshard.model.attention import Past, Segments
from loftshard.model.causal_lm import QuantizedCausalLM

# For each row, the next token and its log-probability.
Drawn = list[tuple[int, float]]


@dataclass(eq=False)
class Row:
    """A completion that is being decoded. Its buffer holds all its tokens but the last."""

    completion: Completion
    buffer: Tensor
    shift: int = 0  # of its next positions in RoPE. Under M-RoPE, an image takes fewer than it has tokens.


class Passes:
    def __init__(self, model: QuantizedCausalLM, batch_size: int) -> None:
        self.model, self.batch_size, options = model, batch_size, model.options
        self._device, self._head = options.device, model.causal_lm.get_output_embeddings()
        self.longest = fixed_rope_length(model.causal_lm)  # Beyond it, RoPE depends on a row's length.
        scaled = (each for each in model.causal_lm.modules() if hasattr(each, "rope_type"))
        self._ropes = {
            each: _RopeTable(each, self.longest or 0) for each in scaled if fixed_rope_length(each)
        }
        self.cache = Cache(partial(self.forward, [range(1, 1 + TOKENS)]), options.device, options.dtype)
        self.graphs, self._addresses = Graphs(options.device), list[int]()
        # Each row's last token, its position, its buffer and its key. An even width keeps all four aligned.
        self._inputs = torch.zeros((4, batch_size + batch_size % 2), dtype=torch.int64, device=self._device)
        self._shifts = torch.empty_like(self._inputs[0])  # read only by the steps of rows that have one
        self._drawn = self._inputs.new_zeros((batch_size, 2), dtype=torch.float32)  # exact for ids below 2²⁴
        self._bounds = torch.arange(batch_size + 1, dtype=torch.int32, device=self._device)
        self.states = self._drawn.new_zeros((batch_size, self._head.in_features), dtype=options.dtype)

    def follow_weights(self) -> None:
        """Graphs read the weights where they were. A change in place needs nothing, and a move needs new graphs."""
        addresses = [each.data_ptr() for each in self.model.parameters()]
        if addresses != self._addresses:
            self._addresses = addresses
            self.graphs.clear()

    def forward(
        self,
        examples: Sequence[Sequence[int]],
        past: Past | None = None,
        plain: bool = False,
        seen: ImageInputs | None = None,
    ) -> Tensor:
        """The final states [tokens, width] of whole examples, packed."""
        lengths = [len(each) for each in examples]
        segments = Segments.of(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), self._device)
        ids = torch.tensor(list(chain(*examples)), device=self._device)
        return self._states(
            ids[None], self._positions(lengths)[None], replace(segments, past=past, plain=plain), seen
        )

    def prefill(self, groups: Sequence[Sequence[Row]], sampling: Sampling) -> Drawn:
        """Fill the buffer of each group's first row. All the rows of a group have the same tokens so far."""
        examples = [[*group[0].completion.request.prompt, *group[0].completion.tokens] for group in groups]
        lengths = [len(each) for each in examples]
        buffers = torch.tensor([self.cache.distance(group[0].buffer) for group in groups])
        buffers = buffers.repeat_interleave(torch.tensor(lengths)).to(self._device)
        past = self.cache.past(buffers, self._positions(lengths), stepping=False)
        states = self.forward(examples, past, seen=self._see(groups, examples))
        wanted = [
            (end - 1, row.completion.key, row.completion.length)
            for end, group in zip(accumulate(lengths), groups, strict=True)
            for row in group
        ]
        lasts, keys, positions = torch.tensor(wanted, device=self._device).T
        tokens, logprobs = self._sample(states[lasts], keys, positions, sampling)
        return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))

    def steps(self, rows: Sequence[Row], count: int, sampling: Sampling) -> list[Drawn]:
        """`count` steps, with one wait for the GPU. Every buffer has room for them."""
        size = min(2 ** (len(rows) - 1).bit_length(), ceil_div(len(rows), 32) * 32, self.batch_size)
        if shifted := any(row.shift for row in rows):
            self._shifts[:size] = torch.tensor([row.shift for row in rows] + [0] * (size - len(rows)))
        step, kind = partial(self.step, size, sampling, shifted), (size, sampling, shifted)
        if self.graphs.lacks(kind):
            self._inputs.zero_()  # Every row is idle.
            self.graphs.capture(kind, step)
        given = [
            (each.tokens[-1], each.length - 1, self.cache.distance(row.buffer), each.key)
            for row in rows
            for each in [row.completion]
        ]
        self._inputs[:, :size] = torch.tensor(given + [(0, 0, 0, 0)] * (size - len(rows))).T
        drawn = []
        for _ in range(count):
            self.graphs.run(kind, step)
            drawn.append(self._drawn[: len(rows)].clone())
        return [[(int(token), logprob) for token, logprob in each] for each in torch.stack(drawn).tolist()]

    def step(self, size: int, sampling: Sampling, shifted: bool = False) -> None:
        """Draw a token for each of the first `size` rows, and make it the next step's input."""
        tokens, positions, buffers, keys = self._inputs[:, :size]
        past = self.cache.past(buffers, positions, stepping=True)
        segments = Segments(self._bounds[: size + 1], (1,) * size, past=past)
        rotated = positions + self._shifts[:size] if shifted else positions
        self.states[:size] = states = self._states(tokens[:, None], rotated[:, None], segments)
        positions += buffers != 0
        drawn, logprobs = self._sample(states, keys, positions, sampling)
        tokens.copy_(drawn)
        self._drawn[:size, 0], self._drawn[:size, 1] = drawn, logprobs

    def _see(self, groups: Sequence[Sequence[Row]], examples: Sequence[Sequence[int]]) -> ImageInputs | None:
        """The prompts' images, if they have any. It gives each row its shift."""
        bounds = [0, *accumulate(map(len, examples))]
        if not (
            images := images_of_segments(
                [images_in(group[0].completion.request.prompt) for group in groups], bounds
            )
        ):
            return None
        seen = self.model.see(torch.tensor([list(chain(*examples))]), images)
        if seen and seen.offsets is not None:
            for group, shift in zip(
                groups, seen.offsets[0, 0, [end - 1 for end in bounds[1:]]].tolist(), strict=True
            ):
                for row in group:
                    row.shift = shift
        return seen

    def _positions(self, lengths: Sequence[int]) -> Tensor:
        return torch.cat([torch.arange(length) for length in lengths]).to(self._device)

    def _states(
        self, ids: Tensor, positions: Tensor, segments: Segments, seen: ImageInputs | None = None
    ) -> Tensor:
        # Given a mask, transformers does not search the positions, which would be a host sync.
        inputs = {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": torch.ones_like(ids, dtype=torch.bool),
        }
        with self._fixed_rope():
            return self.model.outputs(inputs, segments, seen=seen).flatten(0, 1)

    def _sample(
        self, states: Tensor, keys: Tensor, positions: Tensor, sampling: Sampling
    ) -> tuple[Tensor, Tensor]:
        return sample(self._head.transform(self._head(states).float()), keys, positions, sampling)

    @contextmanager
    def _fixed_rope(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module, table in self._ropes.items():
                undo.enter_context(replaced_forward(module, table))
            yield


class _RopeTable:
    """Looks up the angles of a RoPE that scales with the length, which would wait for the GPU to learn the length."""

    def __init__(self, module: Any, length: int) -> None:
        self._stock: Callable[..., Any] = module.forward
        self._length, self._tables = length, dict[str, Sequence[Tensor]]()

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if (kind := repr((args, kwargs))) not in self._tables:
            every = torch.arange(self._length, device=x.device)[None]
            self._stock(
                x, every[:, :1], *args, **kwargs
            )  # It remembers a long sequence until it sees a short one.
            self._tables[kind] = self._stock(x, every, *args, **kwargs)
        return tuple(table[0][position_ids] for table in self._tables[kind])
