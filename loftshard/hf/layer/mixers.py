"""The mixers of hybrid layers: modules that mix tokens by a convolution or a recurrence, and not by attention.

transformers computes those in functions of the family's Python module, which it replaces with a package's kernels
where that is installed. `route_kernels` puts other functions in their place, for the length of one mixer's call.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Function = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    name: str  # as the package that has the kernel spells it, such as "chunk_gated_delta_rule"
    stock: Function  # the package's if it is installed, else the reference
    pytorch: Function

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' own PyTorch code. Callers also pass keywords that only the package knows."""
        signature = inspect.signature(self.pytorch)
        call = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & signature.parameters})
        call.apply_defaults()
        # A scan pads to a whole chunk, at a quadratic cost. At a real model's width that is gigabytes in a dry run.
        if chunk_size := call.arguments.get("chunk_size"):
            call.arguments["chunk_size"] = min(chunk_size, call.args[0].shape[1])
        return self.pytorch(*call.args, **call.kwargs)

    def __call__(self, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The packages run only on a GPU, but transformers 5.17 gives them CPU tensors too."""
        return (self.reference if first.device.type == "cpu" else self.stock)(first, *args, **kwargs)


def find_mixers(root: nn.Module) -> list[nn.Module]:
    """The modules that have a convolution or a decay rate of their own."""
    return [
        module
        for module in root.modules()
        if hasattr(module, "A_log") or any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def kernels_of(family: type) -> dict[str, Kernel]:
    """The replaceable functions in the Python module that defines a class, by their names there."""
    kernels = {}
    for name, stock in _namespace(family).items():
        # Where the `kernels` package is installed, each is wrapped in a module.
        function = _closure(type(stock).forward).get("func") if isinstance(stock, nn.Module) else stock
        if {"func_name", "torch_function"} <= (closure := _closure(function)).keys():
            kernels[name] = Kernel(closure["func_name"], stock, closure["torch_function"])
    return kernels


def route_kernels(
    mixer: nn.Module, replacement: Callable[[Kernel], Function] = lambda kernel: kernel
) -> None:
    """Have this mixer call `replacement(kernel)` for each kernel. Other models in the process are left alone."""
    namespace = _namespace(type(mixer))
    functions = {name: replacement(kernel) for name, kernel in kernels_of(type(mixer)).items()}

    def forward(*args: Any, **kwargs: Any) -> Any:
        before = {name: namespace[name] for name in functions}
        namespace.update(functions)
        try:
            return type(mixer).forward(mixer, *args, **kwargs)
        finally:
            namespace.update(before)

    mixer.forward = forward


def _namespace(family: type) -> dict[str, Any]:
    return vars(sys.modules[family.__module__])


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}
