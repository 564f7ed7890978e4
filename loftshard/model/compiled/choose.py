"""Compile the stock code of a model's layers, once for all the layers that compute alike."""

import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from loftshard.base.console import note
from loftshard.model.compiled.part import Compiled
from loftshard.model.compiled.program import Program, uses_inductor
from loftshard.model.compiled.trace import StockCode
from loftshard.model.fused.probe.layer import evaluating, why_not
from loftshard.model.fused.probe.stubs import require
from loftshard.model.fused.recipe import Call, StockRecipe
from loftshard.model.layer import QuantizedLayer

_MOST_PROGRAMS = 6  # Each takes some seconds to compile.
_USUAL_SIZE = 2, 2048
_OTHER_SIZES = (1, 3), (1, 4099), (7, 130)  # Rows and their length vary from step to step.
_BY_SIZE = "its steps depend on the size of the batch"

# By device and fingerprint: the program, or why there is none.
_programs: dict[tuple[torch.device, str], Program | str] = {}


def compile_stock_code(sites: Sequence[tuple[QuantizedLayer, StockRecipe, Call]]) -> list[StockRecipe]:
    """Each recipe with its compiled form, or with the reason why it has none."""
    found = [_sketch(*site) for site in sites]
    kinds = {each[1] for each in found if not isinstance(each, str)}
    recipes = []
    for (layer, recipe, _), each in zip(sites, found, strict=True):
        if isinstance(each, str):
            program: Program | str = each
        elif len(kinds) > _MOST_PROGRAMS:
            program = f"its layers have {len(kinds)} kinds of stock code"
        else:
            program = _program(layer, *each)
        if isinstance(program, str) or isinstance(each, str):
            recipes.append(
                replace(recipe, reason=f"{recipe.reason}, and it is not compiled because {program}")
            )
        else:
            recipes.append(replace(recipe, compiled=Compiled(each[0], program, each[1])))
    return recipes


def _sketch(layer: QuantizedLayer, recipe: StockRecipe, call: Call) -> tuple[StockCode, str] | str:
    try:
        require(os.environ.get("TORCH_COMPILE_DISABLE") != "1", "TORCH_COMPILE_DISABLE is set")
        code = StockCode(layer, recipe, call)
        with evaluating(layer.module):
            return code, code.fingerprint()
    except Exception as error:  # A family's code may raise anything on stubs.
        return why_not(error, "tracing")


def _program(layer: QuantizedLayer, code: StockCode, fingerprint: str) -> Program | str:
    device = layer.options.device
    if (key := (device, fingerprint)) not in _programs:
        if uses_inductor(device) and not _programs and os.environ.get("RANK", "0") == "0":
            note("Compiling this model's own code. That is slow only the first time.")
        try:
            with evaluating(layer.module):
                # A loop over tokens would take minutes to trace, and to no purpose.
                require(len(code.sketch(2, 3)) == len(code.sketch(3, 257)), _BY_SIZE)
                program = Program(code, device, *_USUAL_SIZE)
            require(all(program.serves(*size) for size in _OTHER_SIZES), _BY_SIZE)
            _programs[key] = program
        except Exception as error:  # So may the compiler, on a family's code.
            _programs[key] = why_not(error, "compiling")
    return _programs[key]
