"""Accumulate each matrix's Hessian from its inputs, and pose the solver's `Problem`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from loftshard.base.errors import UserError
from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import as_in_model
from loftshard.quantize.calibration.layerwise import Weights, expert_activation, is_first_of_experts
from loftshard.quantize.solver.hessian import Hessian, cholesky, damped_hessian
from loftshard.quantize.solver.matrix import Problem, as_batch

# The share of the correction for propagated error that is applied. All of it overfits the calibration text.
_CORRECTION = 0.5


class SharedInput:
    """The input of linear layers that all read the same tensor, such as q, k and v.

    If X is that input in the full model and X̃ in the quantized one, the weight that gives the full
    model's output from X̃ is W + W (X − X̃)ᵀX̃ H⁻¹, with H = X̃ᵀX̃ (as in GPTAQ and QEP).
    """

    def __init__(self, specs: Sequence[MatrixSpec], originals: Weights, device: torch.device) -> None:
        self._specs, self._originals, self._device = specs, originals, device
        self._xtx = torch.zeros(1, specs[0].columns, specs[0].columns, device=device)
        self._input_error: Tensor | None = None
        self._tokens = 0
        self._hessian: Hessian | None = None
        self._corrections: dict[str, Tensor] = {}

    def add(self, arguments: Sequence[Tensor], in_full_model: Sequence[Tensor] | None = None) -> None:
        inputs = arguments[0].reshape(-1, self._specs[0].columns).float()
        self._tokens += len(inputs)
        with _allow_tf32(self._device):
            self._xtx[0].addmm_(inputs.T, inputs)
            if in_full_model is not None:
                if self._input_error is None:
                    self._input_error = torch.zeros_like(self._xtx)
                self._input_error[0].addmm_((in_full_model[0].reshape(inputs.shape) - inputs).T, inputs)

    def problem(self, spec: MatrixSpec, chunk: range) -> Problem:
        if self._hessian is None:
            self._hessian = _checked_hessian(self._xtx, [self._tokens], spec)
            self._solve_corrections(self._hessian)
        weight = self._weight(spec)
        correction = self._corrections.pop(spec.name, None)
        target = weight if correction is None else correction.add_(weight)
        return Problem(weight, target, self._hessian, int(not self._tokens))

    def _solve_corrections(self, hessian: Hessian) -> None:
        if self._input_error is None:
            return
        self._input_error *= _CORRECTION / hessian.divisor
        cross_terms = {spec.name: self._weight(spec) @ self._input_error for spec in self._specs}
        self._input_error = None
        factor = cholesky(hessian.matrix.clone, 1e-3 * hessian.damping)
        for name, term in cross_terms.items():
            torch.linalg.solve_triangular(factor.mT, term, upper=True, left=False, out=term)
            self._corrections[name] = torch.linalg.solve_triangular(
                factor, term, upper=False, left=False, out=term
            )

    def _weight(self, spec: MatrixSpec) -> Tensor:
        return as_batch(self._originals[spec.name], spec, range(1), self._device)


class RoutedInput:
    """The tokens that enter an MoE layer's experts, and their routes.

    A Hessian for every expert would outweigh the tokens, so each is formed only when it is needed.
    """

    def __init__(
        self, experts: Any, specs: Sequence[MatrixSpec], originals: Weights, weights: Weights
    ) -> None:
        self._experts, self._originals, self._weights = experts, originals, weights
        self._first = next(spec for spec in specs if is_first_of_experts(spec.name))
        self._batches: list[list[Tensor]] = []

    def add(self, arguments: Sequence[Tensor], in_full_model: None = None) -> None:
        """`arguments` are the hidden states, each token's experts, and their routing weights."""
        self._batches.append([tensor.flatten(0, -2).clone() for tensor in arguments[:3]])

    def problem(self, spec: MatrixSpec, chunk: range) -> Problem:
        first = as_in_model(self._weights[self._first.name], self._first)
        stacked, counts = torch.zeros(len(chunk), spec.columns, spec.columns, device=first.device), []
        if len(self._batches) > 1:
            self._batches = [[torch.cat(parts) for parts in zip(*self._batches, strict=True)]]
        for xtx, expert in zip(stacked, chunk, strict=True):
            counts.append(0)
            for hidden, routes, routing_weights in self._batches:
                tokens, slots = torch.where(routes == expert)
                inputs = hidden[tokens]
                if spec.name != self._first.name:
                    projected = inputs @ first[expert].T
                    inputs = expert_activation(
                        self._experts, self._first.name, expert, projected, self._weights
                    )
                # An error in an expert's output reaches the layer's multiplied by its routing weight.
                inputs = inputs.float() * routing_weights[tokens, slots].unsqueeze(-1)
                with _allow_tf32(first.device):
                    xtx.addmm_(inputs.T, inputs)
                counts[-1] += len(tokens)
        weight = as_batch(self._originals[spec.name], spec, chunk, first.device)
        return Problem(weight, weight, _checked_hessian(stacked, counts, spec), counts.count(0))


def _checked_hessian(xtx: Tensor, tokens: list[int], spec: MatrixSpec) -> Hessian:
    if not xtx.diagonal(dim1=-2, dim2=-1).sum().isfinite():
        raise UserError(
            f"The inputs of {spec.label} overflow or are NaN when the model runs, so it cannot be calibrated. "
            "Check that the model works in transformers, or use --calibration none."
        )
    return damped_hessian(xtx, torch.tensor(tokens, device=xtx.device))


@contextmanager
def _allow_tf32(device: torch.device) -> Iterator[None]:
    """On a GPU the activations are bf16, which TF32 holds exactly."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(before if device.type == "cpu" else "high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
