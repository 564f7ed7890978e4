"""The autograd function on its PyTorch path."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from loftshard.base.errors import UserError
from loftshard.format.matrix import view_lora, view_matrix
from loftshard.kernels.dispatch import forget_choices, require_eight_bit
from loftshard.kernels.linear import projection
from loftshard.kernels.linear.autograd import lowbit_linear
from loftshard.kernels.linear.projection import joinable
from loftshard.kernels.linear.torch_path import dequantize_portable
from tests.support.matrices import draw, error, stored


@pytest.mark.parametrize("bits", [2, 3, 4, 8, 16])
@pytest.mark.parametrize("scale_format", ["int8", "float32"])
def test_dequantization_equals_the_reference_to_the_bit(bits, scale_format):
    matrix = stored(37, 131, bits, scale_format=scale_format)
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(
            dequantize_portable(view_matrix(matrix.packed, matrix.spec), matrix.spec, dtype),
            matrix.base(dtype),
        )


@pytest.mark.parametrize("bits", [3, 4, 16])
def test_output_and_gradients_match_float64(bits):
    matrix = stored(37, 131, bits)
    x, lora, bias = (t.requires_grad_() for t in (draw(2, 131, 5).mT, matrix.lora.clone(), draw(37)))
    y = lowbit_linear(x, matrix.packed, matrix.spec, *view_lora(lora, matrix.spec), bias)
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, lora, bias)]
    a, b = view_lora(exact[1], matrix.spec)
    expected = exact[0] @ matrix.base().T + matrix.spec.lora_scale * exact[0] @ a.T @ b.T + exact[2]
    dy = draw(*y.shape)
    ours = (y, *torch.autograd.grad(y, (x, lora, bias), dy))
    for got, wanted in zip(ours, (expected, *torch.autograd.grad(expected, exact, dy.double())), strict=True):
        assert error(got, wanted) < 1e-6


def test_the_packed_data_can_be_freed_between_forward_and_backward():
    matrix = stored(37, 131, lora_rank=0)
    packed, x = nn.Parameter(matrix.packed.clone(), requires_grad=False), draw(3, 131).requires_grad_()
    gathered = StorageWeakRef(packed.untyped_storage())
    y = lowbit_linear(x, packed, matrix.spec, None, None)
    packed.data = packed.new_empty(0)
    assert gathered.expired()
    with pytest.raises(AssertionError, match="not gathered"):
        y.sum().backward(retain_graph=True)
    packed.data = matrix.packed
    y.sum().backward()
    assert error(x.grad, matrix.base().sum(0).expand(3, -1)) < 1e-6


def test_only_matrices_that_lie_as_one_are_joined():
    specs = stored([128, 128, 40, 128], 200).specs
    assert joinable(specs[:3])
    assert not joinable(specs[2:])  # 40 rows end inside a tile
    assert not joinable(specs[1::-1]) and not joinable([specs[0], specs[2]])
    assert not joinable(stored([128, 128], 200, lora_rank=3).specs)  # padding parts the two A


@pytest.mark.parametrize(("kind", "capability"), [("fp8", "8.9"), ("int8", "8.0")])
def test_eight_bit_gemms_are_refused_where_there_are_none(kind, capability):
    with pytest.raises(UserError, match=f"--compute {kind} .*compute capability {capability}.*on the CPU"):
        require_eight_bit(kind, torch.device("cpu"))


def test_the_pytorch_path_needs_no_triton():
    code = (
        "import sys; sys.modules['triton'] = None\n"
        "from tests.support.matrices import draw, stored\n"
        "from loftshard.kernels.linear.autograd import lowbit_linear\n"
        "matrix = stored(8, 64, lora_rank=0)\n"
        "lowbit_linear(draw(2, 64), matrix.packed, matrix.spec, None, None)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_matrix_that_has_run_chooses_again_once_kernels_are_set_aside(monkeypatch):
    matrix, used = stored(8, 64, lora_rank=0), []
    monkeypatch.setattr(
        projection.Projection, "forward", lambda own, x, *_: used.append(own) or (x + 1, None)
    )
    for step in (lambda: None, lambda: None, forget_choices):
        step()
        lowbit_linear(draw(2, 64), matrix.packed, matrix.spec, None, None)
    assert used[0] is used[1] is not used[2]
