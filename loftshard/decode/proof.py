"""Check the fast decoder against the model's own forward pass, on the user's GPU and weights."""

import torch
from torch import Tensor

from loftshard.decode.passes import Passes, Row
from loftshard.decode.request import Completion, Request
from loftshard.decode.sampling import Sampling

_LENGTHS = (190, 62, 1)  # The steps of the first two cross into a new block of the cache.
_STEPS = 5
_FLOOR = {torch.float32: 1e-3, torch.bfloat16: 0.05}


def difference(passes: Passes, sampling: Sampling) -> tuple[float, float]:
    """How far the steps' final states are from those of whole passes, and how far rounding alone may put them.

    That shows in a second whole pass, with PyTorch's attention and mixers.
    """
    generator, longest = torch.Generator().manual_seed(0), (passes.longest or 2**62) - _STEPS
    vocabulary = passes.model.causal_lm.get_output_embeddings().out_features
    rows = []
    for index, length in enumerate(_LENGTHS[: passes.batch_size]):
        prompt = torch.randint(min(vocabulary, 30000), (min(length, longest),), generator=generator).tolist()
        completion = Completion(index, Request(prompt, _STEPS + 1, index), _STEPS + 1)
        rows.append(Row(completion, passes.cache.allocate(len(prompt) + _STEPS)))
    drawn, states = passes.prefill([[row] for row in rows], sampling), []
    for _ in range(_STEPS):
        for row, each in zip(rows, drawn, strict=True):
            row.completion.add(*each)
        (drawn,) = passes.steps(rows, 1, sampling)
        states.append(passes.states[: len(rows)].float().clone())

    def whole(plain: bool) -> Tensor:
        examples = ([*row.completion.request.prompt, *row.completion.tokens] for row in rows)
        return torch.stack([passes.forward([ids], plain=plain)[-_STEPS:] for ids in examples], 1).float()

    expected = whole(plain=False)
    # Against the states' spread, since they have a large part in common whatever the tokens are.
    spread = passes.forward([rows[0].completion.request.prompt]).float().std(0).norm()

    def distance(found: Tensor) -> float:
        """The median over steps, since rounding breaks some near ties between experts the other way."""
        errors = (found - expected).norm(dim=2).nan_to_num(torch.inf, torch.inf)
        return float(errors.median(0).values.max() / spread)

    return distance(torch.stack(states)), max(
        _FLOOR[passes.model.options.dtype], 3 * distance(whole(plain=True))
    )
