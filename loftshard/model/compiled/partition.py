"""Cut a graph of forward and backward into two.

Backward recomputes whatever is elementwise, since Inductor fuses that into its kernels. So what is kept is mostly our
kernels' results. PyTorch's own partitioner would keep copies of slices, not knowing that a kernel keeps the whole.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from loftshard.model.compiled.kernels import OPERATOR

# With those that are tagged as pointwise, and with views.
_CHEAP = {"cat", "clone", "convert_element_type", "_to_copy", "_unsafe_view", "full", "scalar_tensor", "iota"}


@dataclass(frozen=True)
class Halves:
    forward: fx.GraphModule  # from the inputs to the output and what is kept
    backward: (
        fx.GraphModule
    )  # from the inputs, what is kept and the output's gradient to that of the first input
    used: tuple[int, ...]  # the inputs that forward takes
    read_again: tuple[int, ...]  # those that backward takes
    only_for_output: frozenset[int]  # kernels that a recomputation can skip


def partition(joint: fx.GraphModule) -> Halves:
    """`joint` takes the inputs and then the output's gradient. It returns the output and the first input's gradient."""
    *inputs, gradient = joint.graph.find_nodes(op="placeholder")
    returned: Any = joint.graph.output_node().args[0]
    later = {gradient}
    for node in joint.graph.nodes:
        if later.intersection(node.all_input_nodes):
            later.add(node)

    def is_kept(node: fx.Node) -> bool:
        return node not in later and node.op == "call_function" and not _is_cheap(node)

    in_backward = _ancestors([returned[1]], is_kept)
    kept = [node for node in joint.graph.nodes if node in in_backward and is_kept(node)]
    in_forward = _ancestors([returned[0], *kept])
    kernels = [node for node in in_forward if node.target is OPERATOR]
    read = (each for kernel in kernels for each in kernel.all_input_nodes)
    needed = _ancestors(
        [*kept, *read], lambda node: not isinstance(node.meta.get("val"), Tensor | list | tuple)
    )
    used, again = (
        [node for node in inputs if node in half] for half in (in_forward | in_backward, in_backward)
    )
    return Halves(
        _extract(joint, in_forward, used, [returned[0], *kept]),
        _extract(joint, in_backward, [*again, *kept, gradient], [returned[1]]),
        tuple(map(inputs.index, used)),
        tuple(map(inputs.index, again)),
        frozenset(kernel.args[0] for kernel in kernels if kernel not in needed),  # type: ignore[misc]
    )


def _is_cheap(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_cheap(node.all_input_nodes[0])
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):  # arithmetic on sizes
        return True
    return torch.Tag.pointwise in target.tags or target.is_view or target.overloadpacket.__name__ in _CHEAP


def _ancestors(
    nodes: Iterable[fx.Node], is_last: Callable[[fx.Node], bool] = lambda _: False
) -> set[fx.Node]:
    """With the nodes themselves. The search does not go past one that `is_last`."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if is_last(node) else node.all_input_nodes
    return found


def _extract(
    joint: fx.GraphModule, nodes: set[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.GraphModule:
    graph, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta["val"]
    for node in joint.graph.nodes:
        if node in nodes and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(joint, graph)
