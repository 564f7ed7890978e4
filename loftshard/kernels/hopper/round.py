"""Launch round.cu for one stored matrix."""

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.hopper.config import OUTPUTS, ROUNDING, STAGE_DEPTH, Variant
from loftshard.kernels.hopper.kernel import ARGUMENTS, MatrixKernel, aligned
from loftshard.kernels.launch import ceil_div, current_stream


class RoundWeights(MatrixKernel):
    """`UnpackWeights`' result."""

    def __init__(self, spec: MatrixSpec, device: torch.device, backward: bool) -> None:
        super().__init__(spec, device, Variant(ROUNDING, spec.bits, spec.scale_format == "int8", backward, 1))
        panels = ceil_div(self._width, OUTPUTS) * ceil_div(self._depth, STAGE_DEPTH)
        self._blocks = min(panels, self._multiprocessors)

    def __call__(self, packed: Tensor, output_scales: Tensor, row_sizes: Tensor) -> Tensor:
        self._kernel.enter_context()
        packed, codes = aligned(packed), packed.new_empty((self._width, self._depth), dtype=torch.int8)
        argument = ARGUMENTS.pack(
            b"", b"", b"", *self._weights_at(packed.data_ptr()), 0, 0, codes.data_ptr(), 0, 0,
            0, output_scales.data_ptr(), row_sizes.data_ptr(), *self._sizes, *[0] * 9,
        )  # fmt: skip
        self._kernel.launch(self._blocks, current_stream(self._device), argument)
        return codes
