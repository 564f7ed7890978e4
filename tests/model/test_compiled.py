"""What is compiled, what shares a compilation, and why the rest is not. tests/gpu has the results."""

import pytest
import torch

from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble
from loftshard.model.compiled import choose, program
from loftshard.model.compiled.part import CompiledPart
from loftshard.model.compute import ModelOptions, SlowPathWarning
from loftshard.model.fused import select
from loftshard.model.fused.projections import Flat
from loftshard.model.fused.stock import StockPart
from tests.support.matrices import draw, error
from tests.support.random_shards import SHAPES, write_random_shards

SMALL = SHAPES["tiny"] | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "model_type": "arcee"}


@pytest.fixture(autouse=True)
def with_triton(monkeypatch):
    """No kernel is launched before the first call, so the choice can be seen without a GPU."""
    monkeypatch.setattr(select, "why_not_triton", lambda _: None)
    monkeypatch.setattr(choose, "_programs", {})


def built(tmp_path, **changes):
    folder = ModelFolder(write_random_shards(tmp_path / "shards", SMALL | changes, lora_rank=4))
    return assemble(folder, ModelOptions(torch.device("cpu"), torch.bfloat16))


def with_mlp(monkeypatch, activation):
    def forward(mlp, x):
        return mlp.down_proj(activation(mlp, mlp.up_proj(x)))

    monkeypatch.setattr("transformers.models.arcee.modeling_arcee.ArceeMLP.forward", forward)


def test_layers_share_a_program_only_if_they_compute_alike(tmp_path, monkeypatch):
    scales = {}
    with_mlp(monkeypatch, lambda mlp, x: x * torch.tensor(scales.setdefault(mlp, len(scales) % 2 + 1.0)))
    model = built(tmp_path, num_hidden_layers=4)
    programs = [layer.fused._recipe.blocks[1].part.compiled.program for layer in model.layers]
    assert programs[0] is programs[2] is not programs[1] is programs[3]
    assert "Layers: 4 fused around compiled mlp." in model.paths.text()


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (lambda _, x: torch.cat([each.tanh() for each in x.split(1, 1)], 1), "its steps depend on the size"),
        (lambda _, x: x.tanh() if x.shape[1] > 1000 else x.sin(), "its steps depend on the size"),
        (lambda _, x: x + 0 * torch.rand_like(x), "it draws random numbers"),
        (lambda _, x: x.detach(), "one of its matrices does not depend on its input"),
    ],
)
def test_code_that_cannot_be_traced_runs_as_it_is(tmp_path, monkeypatch, activation, reason):
    with_mlp(monkeypatch, activation)
    assert (
        f"2 fused around mlp (it is not a gated MLP, and it is not compiled because {reason}"
        in built(tmp_path).paths.text()
    )


def test_a_failure_of_the_compiler_is_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "_compile", lambda *_: 1 / 0)
    with pytest.warns(SlowPathWarning):
        assert "not compiled because compiling it raised ZeroDivisionError" in built(tmp_path).paths.text()
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert "2 stock (its parts do not each read" in (
        text := built(tmp_path / "off", model_type="cohere").paths.text()
    )
    assert "TORCH_COMPILE_DISABLE is set" in text


def test_inductors_code_gives_the_stock_parts_results(whole, monkeypatch):
    """This fails when PyTorch moves the private names that are used. On a CPU, Inductor needs a C++ compiler."""
    monkeypatch.setattr(program, "uses_inductor", lambda _: True)
    # Inductor would spend most of this test on trying vector instructions and precompiling its headers.
    for name, value in (
        ("cpp.simdlen", 1),
        ("cpp.vec_isa_ok", False),
        ("cpp_cache_precompile_headers", False),
    ):
        monkeypatch.setattr(f"torch._inductor.config.{name}", value)
    layer = whole("arcee", bits=4, num_hidden_layers=1)[0].layers[0]
    recipe, device = layer.fused._recipe.blocks[1].part, torch.device("cpu")
    eager = StockPart(layer, recipe, device)
    for rows, length in ((1, 5), (3, 2)):
        x, dy, found = draw(rows, length, 80), draw(rows * length, 80), []
        for part in (CompiledPart(layer, recipe.compiled, None, device), eager):
            flat = Flat(
                layer.module.packed, layer.module.lora.data, 0, None, torch.zeros_like(layer.module.lora)
            )
            y, backward = part(
                x.flatten(0, 1), {**recipe.compiled.code.call, 0: x}, flat, keep=True, update=True
            )
            found.append((y, backward(dy, flat)[0], flat.d_lora))
        assert max(map(error, *found)) < 1e-5
