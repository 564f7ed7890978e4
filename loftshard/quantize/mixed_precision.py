"""Mixed precision: measure each matrix's sensitivity to quantization, and give the sensitive ones more bits."""

import heapq
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from loftshard.base.console import Progress
from loftshard.format.layout import LayerSpec, MatrixSpec
from loftshard.format.matrix import as_in_model
from loftshard.format.safetensors_io import TensorFile
from loftshard.format.writer import write_tensors
from loftshard.quantize.calibration.layerwise import CalibrationBatch, LayerwiseModel, hidden_of, with_hidden
from loftshard.quantize.layers import QuantizeJob
from loftshard.quantize.resume import ResumeState
from loftshard.quantize.solver.matrix import effective_weight

_WIDER = {2: 3, 3: 4, 4: 8}


def allocate_bits(sensitivities: Mapping[MatrixSpec, float], average: float) -> dict[str, int]:
    """Each matrix's width, given its sensitivity at `spec.bits`. The mean does not exceed `average`.

    A bit more quarters the squared error, so the next bit always goes where it saves most for each weight.
    """
    specs = list(sensitivities)
    widths = [2] * len(specs)
    spare = (average - 2) * sum(spec.weight_count for spec in specs) + 0.5

    def offer(index: int) -> tuple[float, int]:
        spec, bits = specs[index], widths[index]
        saved = sensitivities[spec] * (4.0 ** (spec.bits - bits) - 4.0 ** (spec.bits - _WIDER[bits]))
        return -saved / ((_WIDER[bits] - bits) * spec.weight_count), index

    offers = sorted(offer(index) for index in range(len(specs)))
    while offers:
        _, index = heapq.heappop(offers)
        price = (_WIDER[widths[index]] - widths[index]) * specs[index].weight_count
        if price <= spare:
            spare, widths[index] = spare - price, _WIDER[widths[index]]
            if widths[index] in _WIDER:
                heapq.heappush(offers, offer(index))
    return {spec.name: bits for spec, bits in zip(specs, widths, strict=True)}


def measure_sensitivities(
    job: QuantizeJob, layers: Sequence[LayerSpec], trial: ResumeState, probes: Tensor
) -> dict[MatrixSpec, float]:
    """For each quantized matrix, the KL per token that its error E in the `trial` quantization causes alone.

    To second order that is half the mean of ⟨G, E⟩², where G is the gradient for labels that the model
    draws itself. Rows err independently, so summing ⟨G, E⟩² row by row needs only one draw.
    Backward runs one layer at a time too, from inputs that wait on the disk.
    """
    model, batch = job.open_model(probes), CalibrationBatch(probes.to(job.world.device))
    sensitivities = {}
    with (
        Progress(
            "Measuring sensitivity (forward and backward)", 2 * len(layers), "layer", leave=True
        ) as progress,
        sdpa_kernel(SDPBackend.MATH),  # The fused kernels sum their gradients in no fixed order.
        torch.autograd.set_multithreading_enabled(False),  # Its own thread would warn of having no context.
    ):
        with torch.no_grad():
            for index in range(len(layers)):
                batch.output = model.run(index, model.placed(job.read_layer(index)), model.call(index, batch))
                write_tensors(trial.folder / f"hidden-{index}", {"hidden": hidden_of(batch.output)})
                progress.update()
        gradient = _gradient_from_head(model, batch, job.settings.seed)
        for index, layer in reversed(list(enumerate(layers))):
            weights = model.placed(job.read_layer(index))
            matrices = {
                s: m for s, m in zip(layer.matrices, trial.load(index, layer), strict=True) if s.quantized
            }
            leaves = [weights[spec.name].requires_grad_() for spec in matrices]
            if index:
                hidden = TensorFile(trial.folder / f"hidden-{index - 1}").read("hidden").to(model.device)
                leaves.append(hidden.requires_grad_())
                batch.output = with_hidden(batch.output, hidden)
            if leaves:
                output = hidden_of(model.run(index, weights, model.call(index, batch)))
                gradients = torch.autograd.grad(output, leaves, gradient, materialize_grads=True)
                gradient = gradients[-1]
                for (spec, matrix), weight_gradient in zip(matrices.items(), gradients, strict=False):
                    error = effective_weight(matrix, spec, model.device, torch.float32).sub_(
                        weights[spec.name].detach()
                    )
                    by_row = as_in_model(error.mul_(weight_gradient), spec).sum(-1)
                    sensitivities[spec] = by_row.double().square().sum().item() / (2 * probes.numel())
            progress.update()
    return sensitivities


def _gradient_from_head(model: LayerwiseModel, batch: CalibrationBatch, seed: int) -> Tensor:
    hidden = hidden_of(batch.output).requires_grad_()
    logits = model.head()(batch)
    probabilities = logits.detach().float().softmax(-1).flatten(0, 1)
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(probabilities.cpu(), 1, generator=generator).to(model.device)
    # Softmax less the one-hot label is the gradient of cross-entropy.
    probabilities.scatter_(1, labels, probabilities.gather(1, labels) - 1)
    return torch.autograd.grad(logits, hidden, probabilities.view_as(logits).to(logits.dtype))[0]
