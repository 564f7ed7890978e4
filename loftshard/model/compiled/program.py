"""Stock code as two compiled graphs, forward and backward. The compiler's private names are used here."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from loftshard.model.compiled.partition import partition
from loftshard.model.compiled.trace import StockCode

_INDUCTOR_OPTIONS = {
    # Our kernels keep their inputs and outputs for backward, of which Inductor knows nothing.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # These cost the host a call for each tensor, and `CompiledPart` has checked the inputs.
    "size_asserts": False,
    "alignment_asserts": False,
    "comprehensive_padding": False,
    # One config for each kernel compiles sooner, and gives the same bits on every rank and in every run.
    "triton.autotune_pointwise": False,
    "deterministic": True,
    "compile_threads": 1,  # A pool would start a process for each core, on each rank.
}


def uses_inductor(device: torch.device) -> bool:
    """Beside Triton's interpreter, the graphs run as they are traced."""
    return device.type != "cpu"


class Program:
    """It is tuned for `rows` and `length`, and right for any for which it `serves`."""

    def __init__(self, code: StockCode, device: torch.device, rows: int, length: int) -> None:
        shapes = ShapeEnv()
        sizes = [_symbol(shapes, name, hint) for name, hint in (("rows", max(rows, 2)), ("length", length))]
        with FakeTensorMode(shape_env=shapes):
            inputs = [torch.empty(slot.size(*sizes), dtype=slot.dtype, device=device) for slot in code.slots]
            gradient = torch.empty_like(inputs[0])
        self.halves = halves = partition(_trace(code, inputs, gradient))
        self.kernels = code.kernels
        self.forward, self.backward = (_compile(graph, device) for graph in (halves.forward, halves.backward))
        guards = shapes.produce_guards_expression(sizes)
        # Tracing takes a size to be at least 2. What it finds for two rows holds for one.
        self.serves: Callable[[int, int], bool] = lru_cache(1024)(
            lambda rows, length: (
                not guards or shapes.evaluate_guards_expression(guards, [max(rows, 2), length])
            )
        )


def _symbol(shapes: ShapeEnv, name: str, hint: int) -> Any:
    source = ConstantSource(name)
    return shapes.create_symintnode(
        shapes.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source
    )


def _trace(code: StockCode, inputs: list[Tensor], gradient: Tensor) -> fx.GraphModule:
    """Forward and backward as one graph of Inductor's operators, in which no tensor changes."""

    def both(x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):  # Tracing is by thread.
            output = code(leaf := x.detach().requires_grad_(), *others[:-1])
            return output.detach(), torch.autograd.grad(output, leaf, others[-1])[0].contiguous()

    eager = make_fx(both, tracing_mode="symbolic")(*inputs, gradient)
    with torch.no_grad():
        functional = make_fx(torch.func.functionalize(eager), select_decomp_table(), tracing_mode="symbolic")
        return functional(*inputs, gradient)


def _compile(graph: fx.GraphModule, device: torch.device) -> Callable[[list[Any]], Sequence[Any]]:
    """The result empties its list of arguments, so that each is freed after its last use."""
    if not uses_inductor(device):
        return fx.Interpreter(graph).boxed_run
    examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    # Past AOTAutograd, which has nothing left to do, and would add its wrappers to each call.
    with (
        torch.no_grad(),
        enable_python_dispatcher(),
        tracing(TracingContext(detect_fake_mode(examples))),
        config.patch(_INDUCTOR_OPTIONS),
    ):
        return compile_fx_inner(graph, examples, is_inference=True)
