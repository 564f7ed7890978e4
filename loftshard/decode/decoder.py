"""The decoder: requests in, and completions out as they end.

    decoder = Decoder(model)
    for completion in decoder.decode([Request(prompt, 512, seed, stop_ids) for seed in range(8)], Sampling(1.0)):
        ...

On the fast path, the model's parameters must be whole while a call lasts, and its forward pass must make no collective
calls. Between calls they may change in place, at no cost, or move, at the cost of new CUDA graphs. The cache exists
only in a call.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from loftshard.base.errors import first_line
from loftshard.decode.request import Completion, Request
from loftshard.decode.sampling import Sampling
from loftshard.decode.stock import decode_stock
from loftshard.hf.text_config import TextConfig
from loftshard.kernels.dispatch import tensor_cores_take, why_not_triton
from loftshard.kernels.target import target_of
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.model.compute import ComputePath, SlowPathWarning
from loftshard.model.proof import verdicts

if TYPE_CHECKING:
    from loftshard.decode.passes import Passes

_FAST_BATCH, _STOCK_BATCH = 64, 16
_CACHE_SHARE, _PREFILL_BYTES = (
    0.85,
    2 << 30,
)  # of the GPU's free memory; and what is left of that for activations


class Decoder:
    def __init__(
        self,
        model: QuantizedCausalLM,
        batch_size: int | None = None,
        memory_bytes: int | None = None,
        why_stock: str | None = None,
    ) -> None:
        """`batch_size` rows run at once, if their cache fits in `memory_bytes`: by default, most of what is free.

        `why_stock` is a reason of the caller's to decode with transformers' own code.
        """
        self._model, self._batch_size, self._memory_bytes = model, batch_size, memory_bytes
        self._reason = why_stock or _why_not_fast(model)
        self.passes: Passes | None = None

    @property
    def path(self) -> ComputePath:
        """Final once `prepare` or `decode` has run."""
        if self.passes is None:
            return ComputePath("transformers'", self._reason)
        failure = self.passes.graphs.failure
        return ComputePath("eager steps", failure) if failure else ComputePath("CUDA graphs")

    def prepare(self, sampling: Sampling) -> None:
        """Choose the path. On a GPU the fast one must first agree with the model's own forward pass."""
        if self.passes or self._reason:
            return
        from loftshard.decode.passes import Passes  # These need Triton.
        from loftshard.decode.proof import difference

        try:
            with _inferring(self._model):
                passes = Passes(self._model, self._batch_size or _FAST_BATCH)
                passes.follow_weights()
                proves = verdicts.proves_on(self._model.options.device)
                found, limit = difference(passes, sampling) if proves else (0.0, 0.0)
            if found <= limit:
                self.passes = passes
                return
            self._reason = f"the fast decoder's states are off by {found:.0%} on this GPU"
        except torch.OutOfMemoryError:
            raise
        except NotImplementedError as error:
            self._reason = first_line(error)
            return
        except Exception as error:  # A family's code or the compiler may raise anything.
            self._reason = f"the fast decoder raised {type(error).__name__}: {first_line(error)}"
        warnings.warn(f"A fast path is lost: {self._reason}", SlowPathWarning, stacklevel=2)

    def decode(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Completion]:
        """Neighbours with the same prompt share its prefill. A completion also ends where the model's context does."""
        context = TextConfig.of(self._model.config).max_positions or 2**62
        completions = [
            Completion(index, each, min(each.max_new_tokens, context - len(each.prompt)))
            for index, each in enumerate(requests)
        ]
        assert all(each.request.prompt and each.limit > 0 for each in completions), "a prompt leaves no room"
        self.prepare(sampling)
        ending = self._decode(completions, sampling)
        while True:
            with _inferring(self._model):  # but not while the caller has a completion
                completion = next(ending, None)
            if completion is None:
                return
            yield completion

    def _decode(self, completions: list[Completion], sampling: Sampling) -> Iterator[Completion]:
        if self.passes:
            from loftshard.decode.scheduler import Scheduler

            self.passes.follow_weights()
            memory_bytes = self._memory_bytes or _free_bytes(self._model.options.device)
            yield from (
                each for each in Scheduler(self.passes, sampling, memory_bytes).run(completions) if each.done
            )
        if left := [each for each in completions if not each.done]:
            yield from decode_stock(self._model, left, sampling, self._batch_size or _STOCK_BATCH)


def _why_not_fast(model: QuantizedCausalLM) -> str | None:
    options = model.options
    if reason := why_not_triton(options.device):
        return reason
    if not target_of(options.device).decodes:
        return "the decoding kernels need an NVIDIA or AMD GPU"
    if not tensor_cores_take(options.dtype, options.device):
        return "the decoding kernels need bf16"
    if not model.takes_segments:
        return model.paths.attention.reason
    if not model.takes_positions:
        return "the model takes no positions"
    return model.leak or model.paths.head.reason


@contextmanager
def _inferring(model: QuantizedCausalLM) -> Iterator[None]:
    """Without gradients or LoRA dropout."""
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(was_training)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 2**62
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(_CACHE_SHARE * (torch.cuda.mem_get_info(device)[0] + idle)) - _PREFILL_BYTES
