"""The learning rate of each step. It has no state, so a resumed run needs only the step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    peak: float
    shape: str  # cosine, linear or constant
    warmup_steps: int
    total_steps: int

    def lr(self, step_index: int) -> float:
        """Rises to the peak over the warm-up, then decays towards zero. No step is wasted at a rate of zero."""
        if step_index < self.warmup_steps:
            return self.peak * (step_index + 1) / (self.warmup_steps + 1)
        done = (step_index - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        remaining = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
        return self.peak * remaining[self.shape]
