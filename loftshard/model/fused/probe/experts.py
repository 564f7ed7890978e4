"""Recognize an MoE block: a top-k router, a stack of gated experts, and perhaps a shared expert with a gate."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from loftshard.format.layout import BLOCK_SIZE
from loftshard.hf.dry_run import TOKENS, replaced_forward
from loftshard.kernels.dispatch import tensor_cores_take
from loftshard.model.fused.probe.mlp import probe_mlp
from loftshard.model.fused.probe.stubs import (
    Mismatch,
    close,
    draw,
    draw_tokens,
    first,
    replaced_tensor,
    require,
)
from loftshard.model.fused.recipe import ExpertsRecipe
from loftshard.model.layer import QuantizedLayer

if TYPE_CHECKING:
    from loftshard.kernels.moe.router import RouterRule

# A router that limits its choice to some groups of experts often agrees with a plain one on a few tokens.
_DRAWS = 64


def probe_experts(
    layer: QuantizedLayer, path: str, run: Callable[[Tensor], Any], width: int
) -> ExpertsRecipe:
    """`run` calls the module at `path` as the layer does."""
    from loftshard.kernels.moe.router import MOST_EXPERTS

    prefix, options, block = f"{layer.spec.name}.", layer.options, layer.module.get_submodule(path)
    specs = {
        s.name.removeprefix(prefix): s for s in layer.spec.matrices if s.name.startswith(f"{prefix}{path}.")
    }
    stacks = {name: spec for name, spec in specs.items() if spec.experts}
    require(len(stacks) <= 2, "it has several stacks of experts")
    require(not options.lora_dropout, "its experts have LoRA dropout")
    require(tensor_cores_take(options.dtype, options.device), "the grouped GEMMs need bf16")
    blocks = {spec.block_size for spec in stacks.values()}
    require(blocks == {BLOCK_SIZE}, f"the grouped GEMMs need blocks of {BLOCK_SIZE}")
    stack_path = next(iter(stacks)).rpartition(".")[0]
    stack: Any = layer.module.get_submodule(stack_path)
    require(stack.forward.gate, "its experts' activation is not a gate that the kernels know")
    gate_up, down = stack.forward.stacks
    count = down.shape[0]
    require(count <= MOST_EXPERTS, f"it has more than {MOST_EXPERTS} experts")
    beside = [matrix.name for matrix in specs.values() if not matrix.experts]
    holders = [
        name for name, _ in block.named_children() if all(f"{path}.{name}." in each for each in beside)
    ]
    require(holders and len(beside) != 1, "it has matrices besides its experts")
    shared_path = f"{path}.{holders[0]}" if beside else ""
    shared = layer.module.get_submodule(shared_path) if shared_path else None

    state = block.state_dict(prefix=f"{path}.", keep_vars=True)
    others = {n: t.shape for n, t in state.items() if not n.startswith((f"{stack_path}.", f"{shared_path}."))}
    weight, shared_gate, vector = (
        next((name for name, shape in others.items() if shape in wanted), None)
        for wanted in ([(count, width)], [(1, width)], [(count,), (1, count)])
    )
    if weight is None or not others.keys() <= {weight, shared_gate if shared else None, vector}:
        raise Mismatch("its router is more than one linear layer")
    # A parameter has the activations' dtype, and a buffer keeps its own.
    matrices = (state[name] for name in (weight, shared_gate) if name)
    require(all(isinstance(matrix, nn.Parameter) for matrix in matrices), "its router is kept in float32")
    values = {name: draw(*shape) / width**0.5 for name, shape in others.items()}
    values[weight] += 2 * draw(width) / width**0.5  # so that even the best logits of some tokens are low
    if vector:  # Positive, or some families would choose at random among the experts that their groups bar.
        values[vector] = torch.rand(others[vector], device="cpu") / 2

    x = torch.cat([draw_tokens(width) for _ in range(_DRAWS)], 1)
    routed, shared_output = draw(*x.shape), draw(*x.shape)
    seen: dict[Tensor, list[Tensor]] = {}

    def experts_stub(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return stub(routed, hidden_states, top_k_index.long(), top_k_weights)

    def stub(output: Tensor, given: Tensor, *more: Tensor) -> Tensor:
        require(
            output not in seen and close(given.reshape(1, -1, width), x), "its experts do not read its input"
        )
        seen[output] = list(more)
        return output.view(given.shape).clone()

    with ExitStack() as stubs:
        stubs.enter_context(replaced_forward(stack, experts_stub))
        if shared:
            stubs.enter_context(replaced_forward(shared, lambda given: stub(shared_output, given)))
        for name, value in values.items():
            stubs.enter_context(replaced_tensor(layer.module, name, value))
        output = first(run(x.clone())).view(x.shape)
    if shared:
        output = output - shared_output * ((x @ values[shared_gate].T).sigmoid() if shared_gate else 1)
    scale = _ratio(output, routed)  # Some families scale the experts' sum, and others the router's weights.
    require(routed in seen and close(output, scale * routed), "it changes its experts' output")

    chosen, weights = seen[routed]
    added = values[vector].flatten() if vector else None
    rule, corrects = _find_rule(block, x[0] @ values[weight].T, added, chosen, scale * weights.nan_to_num())
    biases = [
        f"{stack_path}.{name}_bias" if stack.has_bias else None for name in ("gate_up_proj", "down_proj")
    ]
    return ExpertsRecipe(
        weight, rule, vector if corrects else None, gate_up, stack.forward.gate, down,
        (None if corrects else vector, *biases),
        probe_mlp(layer.module, shared_path, shared, width) if shared else None, shared_gate,
    )  # fmt: skip


def _find_rule(
    block: nn.Module, logits: Tensor, vector: Tensor | None, chosen: Tensor, weights: Tensor
) -> tuple["RouterRule", bool]:
    """The rule that gives this choice; and whether `vector` is its correction, and not a bias of the logits."""
    from loftshard.kernels.moe.router import RouterRule

    # The scores of the larger tokens saturate, and then tie.
    small = torch.arange(len(logits), device="cpu") % TOKENS < TOKENS // 2
    for corrects, sigmoid, normalized in product((False, True), (False, True), (True, False)):
        biased, correction = (logits, vector) if corrects or vector is None else (logits + vector, None)
        rule = RouterRule(chosen.shape[1], normalized, sigmoid)
        unscaled = rule.weights(biased, chosen)
        scale = _ratio(weights[small], unscaled[small])
        # The logits of the largest tokens are too coarse for a near tie.
        if (~((weights - scale * unscaled).norm(dim=1) <= 1e-4 * scale)).sum() > _DRAWS // 8:
            continue
        wanted, rules = (
            chosen[small].sort().values,
            _groupings(replace(rule, scale=scale), block, logits.shape[1]),
        )
        misses = {
            r: int((r.choose(biased[small], correction).sort().values != wanted).any(1).sum()) for r in rules
        }
        if (
            misses[best := min(misses, key=misses.__getitem__)] <= 1
        ):  # Rounding may break a near tie the other way.
            return best, correction is not None
    raise Mismatch("its router does not take the top k of a softmax or of sigmoids")


def _groupings(rule: "RouterRule", block: nn.Module, experts: int) -> Iterator["RouterRule"]:
    """The rule itself, and then with groups. Any two whole numbers that the block holds might count them."""
    yield rule
    numbers = sorted(
        {n for m in block.modules() for n in vars(m).values() if type(n) is int and 0 < n < experts}
    )
    for groups, kept, best in product(numbers, numbers, (2, 1)):
        if experts % groups == 0 and rule.k <= kept * experts // groups < experts:
            yield replace(rule, groups=groups, kept_groups=kept, group_best=best)


def _ratio(found: Tensor, unscaled: Tensor) -> float:
    return float(f"{(found.double() * unscaled).sum() / unscaled.double().square().sum():.6g}")
