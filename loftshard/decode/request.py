"""What the decoder is asked for, and an answer in the making."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    seed: int = 0  # With a token's position, it fixes that token's draw, whatever else is in the batch.
    stop_ids: Collection[int] = ()
    # Is shown the answer after each token. It returns True to end the answer there.
    watch: Callable[[list[int]], bool] | None = None


@dataclass(eq=False)
class Completion:
    index: int  # among the requests
    request: Request
    limit: int  # the request's own, or what the model's context leaves
    tokens: list[int] = field(default_factory=list)  # with the stop token, if it has one
    logprobs: list[float] = field(default_factory=list)  # of those, as `sample` gives them
    stopped: bool = False  # by a stop token
    done: bool = False

    @property
    def length(self) -> int:
        """With its prompt."""
        return len(self.request.prompt) + len(self.tokens)

    @cached_property
    def key(self) -> int:
        """The seed as an int64, hashed so that neighbouring seeds draw unrelated tokens."""
        return int.from_bytes(hashlib.sha256(str(self.request.seed).encode()).digest()[:8], signed=True)

    def add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.stopped = token in self.request.stop_ids
        ended = self.request.watch is not None and self.request.watch(self.tokens)
        self.done = self.stopped or ended or len(self.tokens) == self.limit
