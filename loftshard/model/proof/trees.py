"""Whether a model may run on prefix trees. Their kernels are compiled and checked only for data that needs them."""

from loftshard.format.reader import ModelFolder
from loftshard.hf.text_config import TextConfig
from loftshard.kernels.dispatch import why_not_triton
from loftshard.model.build import assemble
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.model.mixers import mixers_fork
from loftshard.model.proof import verdicts
from loftshard.model.proof.layers import Batch, check_batches, subject_of

BATCHES = (
    # Nested forks within tiles and chunks, a node shorter than a convolution, a window across forks, and a second root.
    Batch(1, (150, 2, 70, 45, 133, 33), 70, recompute=False, parents=(-1, 0, 1, 1, 0, -1)),
    # A random recurrence forgets within a few tokens. Only in short nodes does a fault at a fork stand out.
    Batch(1, (3,) * 14, None, recompute=True, parents=(-1, 0, 1, 2, 2, 1, 5, 5, 0, 8, 9, 9, 8, 8)),
)


def why_not_shared(model: QuantizedCausalLM) -> str | None:
    """What is known without running it."""
    if model.options.lora_dropout:
        return "--lora-dropout gives each example a mask of its own"
    if not model.takes_segments:
        return "this model needs transformers' own attention, which cannot follow a tree"
    if not mixers_fork(model.causal_lm):
        return "this model's recurrence has no kernel that forks its state"
    if model.leak:
        return f"this model does not keep examples apart: {model.leak}"
    if not model.takes_positions:
        return "this model cannot be told its tokens' positions"
    if "FlashAttention" in model.paths.attention.name and (reason := why_not_triton(model.options.device)):
        return f"attention over a tree would be too slow without Triton ({reason})"
    return None


def prove_trees(model: QuantizedCausalLM, folder: ModelFolder) -> str | None:
    """Check each kind of layer on a tree. A failure costs only the sharing, since other batches run other kernels."""
    if not verdicts.proves_on(device := model.options.device):
        return None
    kinds = {
        subject_of(*each): index for index, each in enumerate(zip(model.layers, model.calls, strict=True))
    }

    def check() -> str | None:
        twin = assemble(folder, model.options)  # The model's own parameters are partitioned by now.
        text = TextConfig.of(twin.config)
        failures = (check_batches(twin.layers[i], twin.calls[i], text, BATCHES) for i in kinds.values())
        return next(filter(None, failures), None)

    failure = verdicts.verdict(device, f"prefix trees: {list(kinds)}", check)
    return failure and verdicts.report("the code for prefix trees", failure, "prefixes are not shared")
