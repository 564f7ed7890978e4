"""A stock decoder layer whose matrices are slices of its two flat parameters, `packed` and `lora`.

LoRA dropout applies to what training has changed, and not to the init. Ordinary LoRA has B = 0 at init, so its
dropout touches only what is learned. Here the init BA is a part of the weights, and dropping its input would
add noise to the model itself: on SmolLM2-135M, with W's principal subspace in BA, a rate of 0.05 raised the
loss by more than 1. So with the init B₀A₀ that the shards hold,

    y = x (Q + s B₀A₀)ᵀ + s · dropout(x) (BA − B₀A₀)ᵀ
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loftshard.format.layout import LayerSpec, MatrixSpec
from loftshard.format.matrix import as_in_model, dequantize, view_matrix
from loftshard.kernels.dispatch import EightBit
from loftshard.kernels.linear.autograd import lowbit_linear
from loftshard.kernels.linear.operands import LoraFactors
from loftshard.kernels.linear.projection import Projection
from loftshard.model.activations.offload import ActivationOffload
from loftshard.model.compute import ModelOptions
from loftshard.model.proof.gemms import proven_projection


@dataclass(frozen=True)
class Operands:
    """One matrix's tensors for the current call."""

    packed: Tensor  # the layer's Parameter itself, never a view, so that ZeRO-3 can free its data
    lora_a: Tensor | None
    lora_b: Tensor | None
    weight: Tensor | None  # only where 16-bit weights are trained in full
    lora_init: LoraFactors | None  # A and B as the shards hold them; only while dropout is on


class FastPath(Protocol):
    """A faster equivalent of a layer's whole call, recomputation included."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """None for a call that it cannot serve."""

    def forget_parameters(self) -> None: ...


class QuantizedLayer:
    """Replaces a decoder layer's `forward`.

    Activation checkpointing happens in here, inside ZeRO-3's hooks, so a layer is gathered once for forward and
    once for backward whether it is recomputed or not.
    """

    def __init__(self, module: nn.Module, spec: LayerSpec, options: ModelOptions) -> None:
        self.module, self.spec, self.options = module, spec, options
        self.recompute = False
        self.offload: ActivationOffload | None = None  # takes the input that a recomputation needs
        self.tile_tokens: int | None = None
        self.dropout = 0.0  # the LoRA dropout now in force
        self.eight_bit = options.eight_bit  # the one now in force
        self.fused: FastPath | None = None
        self.routes: list[Tensor] | None = None  # If set, it gets each MoE block's choice of experts.
        self.operands: dict[str, Operands] = {}
        self.full_weights = spec.packed_name in options.trained
        self.stock_forward = module.forward
        module.packed = _meta_parameter(spec.packed_bytes // 2, torch.bfloat16)
        if spec.lora_elements:
            module.lora = _meta_parameter(spec.lora_elements, torch.float32)
        self._parameters: list[nn.Parameter] = []

    def install(self) -> None:
        self.module.forward = self
        self.module.register_forward_pre_hook(self._start_backward_here, with_kwargs=True)

    @property
    def parameters(self) -> list[nn.Parameter]:
        # Listed at the first call, by when the meta parameters have been replaced.
        self._parameters = self._parameters or list(self.module.parameters())
        return self._parameters

    def forget_parameters(self) -> None:
        """Call this if they are replaced after the first call."""
        self._parameters = []
        if self.fused:
            self.fused.forget_parameters()

    def projection(self, specs: Sequence[MatrixSpec]) -> Projection:
        """The GEMM of these joinable matrices, once it has proven itself. The layer must be gathered."""
        return proven_projection(
            specs, self.module.get_parameter("packed"), self.options.dtype, self.eight_bit
        )

    def tensor(self, path: str | None) -> Any:
        """A parameter or a buffer, by its path within the layer; or None."""
        return attrgetter(path)(self.module) if path else None

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.offload is None:
            return self._forward(hidden, *args, **kwargs)
        with self.offload.saving(hidden):
            return self._forward(hidden, *args, **kwargs)

    def _forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.fused and (output := self.fused(hidden, *args, **kwargs)) is not None:
            return output

        def run(x: Tensor) -> Any:
            with self.using(self.spec.matrices):
                return self.stock_forward(x, *args, **kwargs)

        if not (torch.is_grad_enabled() and hidden.requires_grad):
            output = run(hidden)
        elif self.recompute:
            output = checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=self.dropout > 0)
        else:
            with saving_by_reference(self.parameters):
                output = run(hidden)
        # ZeRO-3 reduces a layer's gradients in a backward hook, which PyTorch cannot put on a list.
        return tuple(output) if isinstance(output, list) else output

    @contextmanager
    def using(self, matrices: Sequence[MatrixSpec]) -> Iterator[None]:
        """Let stock code use `matrices`, through this call's slices of them."""
        before, self.operands = self.operands, self._slice(matrices)
        try:
            yield
        finally:
            self.operands = before

    def _slice(self, matrices: Sequence[MatrixSpec]) -> dict[str, Operands]:
        packed = self.module.get_parameter("packed")
        factors: dict[int, Tensor] = {}
        inits: dict[int, Tensor] = {}
        weights: dict[int, Tensor] = {}
        if self.spec.lora_elements:
            shapes = {m.lora_a_offset: m.lora_a_shape for m in matrices if m.lora_rank}
            shapes |= {m.lora_b_offset: m.lora_b_shape for m in matrices if m.lora_rank}
            factors = _split(self.module.get_parameter("lora"), shapes)
            if self.dropout:
                inits = _split(self.module.get_parameter("lora_start"), shapes)
        if self.full_weights:
            weights = _split(packed, {m.codes_offset // 2: m.shape for m in matrices})
        return {
            m.name: Operands(
                packed,
                factors[m.lora_a_offset] if m.lora_rank else None,
                factors[m.lora_b_offset] if m.lora_rank else None,
                weights.get(m.codes_offset // 2),
                (inits[m.lora_a_offset], inits[m.lora_b_offset]) if inits and m.lora_rank else None,
            )
            for m in matrices
        }

    def _start_backward_here(
        self, _: nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        """ZeRO-3 learns that a layer's backward has ended from the gradient of its first argument.

        So the first layer that trains needs one, and the layers below it are left out of backward.
        """
        hidden = args[0] if args else kwargs.pop("hidden_states")
        if (
            torch.is_grad_enabled()
            and not hidden.requires_grad
            and any(p.requires_grad for p in self.parameters)
        ):
            if self.offload:  # The graph would keep a leaf on the GPU.
                hidden = hidden + hidden.new_zeros((), requires_grad=True)
            else:
                hidden = hidden.detach().requires_grad_()
        return (hidden, *args[1:]), kwargs


class LowBitLinear(nn.Module):
    """Takes the place of an `nn.Linear` or a `Conv1D` in a `QuantizedLayer`."""

    def __init__(self, layer: QuantizedLayer, spec: MatrixSpec, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.layer, self.spec, self.bias = layer, spec, bias
        self.in_features, self.out_features = spec.columns, spec.rows
        self._proven: set[EightBit | None] = set()

    @property
    def weight(self) -> Tensor:
        """Q + sBA, made afresh for a family whose layer reads the weight itself. It exists only in a call."""
        if not self.layer.operands:
            raise AttributeError("weight")
        own, spec = self.layer.operands[self.spec.name], self.spec
        weight = own.weight
        if weight is None:
            weight = dequantize(view_matrix(own.packed, spec), spec, self.layer.options.dtype)
        if own.lora_a is not None and own.lora_b is not None:
            weight = weight.addmm(own.lora_b, own.lora_a, alpha=spec.lora_scale)
        return as_in_model(weight, spec)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        operands = layer.operands[self.spec.name]
        if operands.weight is not None:
            return nn.functional.linear(x, operands.weight, self.bias)
        if layer.eight_bit not in self._proven:
            layer.projection([self.spec])
            self._proven.add(layer.eight_bit)
        a, b = operands.lora_a, operands.lora_b
        y = lowbit_linear(x, operands.packed, self.spec, a, b, self.bias, eight_bit=layer.eight_bit)
        if operands.lora_init and a is not None and b is not None:
            scale = self.spec.lora_scale
            y = y + dropout_term(x, layer.dropout, (a, b), operands.lora_init, scale, nn.functional.linear)
        return y

    def extra_repr(self) -> str:
        return (
            f"{self.spec.columns} -> {self.spec.rows}, bits={self.spec.bits}, lora_rank={self.spec.lora_rank}"
        )


def dropout_term(
    x: Tensor,
    rate: float,
    now: LoraFactors,
    init: LoraFactors,
    scale: float,
    multiply: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """What dropout adds to x (Q + sBA)ᵀ. `multiply(x, w)` is x wᵀ."""
    noise = nn.functional.dropout(x, rate) - x
    trained, initial = (multiply(multiply(noise, a), b) for a, b in (now, init))
    return scale * (trained - initial)


def _meta_parameter(elements: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(elements, dtype=dtype, device="meta"), requires_grad=False)


def _split(flat: Tensor, shapes: dict[int, tuple[int, ...]]) -> dict[int, Tensor]:
    """Views by offset. One `split` has one `cat` as its backward; slices would each fill a whole gradient."""
    offsets, sizes, end = sorted(shapes), [], 0
    for offset in offsets:
        size = torch.Size(shapes[offset]).numel()
        sizes += [offset - end, size]
        end = offset + size
    pieces = flat.split([*sizes, len(flat) - end])[1::2]
    return {offset: piece.view(shapes[offset]) for offset, piece in zip(offsets, pieces, strict=True)}


@contextmanager
def saving_by_reference(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Let autograd save a view of a gathered parameter as its place in that parameter.

    The view itself would keep the gathered data alive until backward, which undoes the sharding.
    """
    spans = [(p, p.data_ptr(), p.data_ptr() + p.numel() * p.element_size()) for p in parameters]

    def pack(tensor: Tensor) -> Any:
        address = tensor.data_ptr()
        for parameter, start, stop in spans:
            if start <= address < stop and tensor.dtype is parameter.dtype:
                return parameter, tensor.shape, tensor.stride(), (address - start) // tensor.element_size()
        return tensor.detach()

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        parameter, shape, stride, offset = saved
        return parameter.data.as_strided(shape, stride, parameter.storage_offset() + offset)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
