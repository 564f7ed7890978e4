"""What `train.zero` relies on inside DeepSpeed, where a change would raise no error.

Assigning to a name that DeepSpeed no longer reads succeeds, and so does `getattr` with a default. So these tests
parse DeepSpeed's installed source: a comment cannot satisfy them, and neither can a patch that we have applied.
"""

import ast
import functools
import importlib.util
from pathlib import Path

import pytest

DEEPSPEED = Path(importlib.util.find_spec("deepspeed").origin).parent
PATCHES = Path(__file__).parents[3] / "train" / "zero" / "patches.py"
OFFLOAD, STAGE3 = "runtime/zero/parameter_offload", "runtime/zero/stage3"

# File, function ("" for any), and an expression that the function must evaluate for a patch to take effect.
READ = [
    ("comm/torch", "__init__", "build_shm_op()"),
    ("utils/nvtx", "wrapped_fn", "enable_nvtx"),
    (STAGE3, "", "print_rank_0"),
    (STAGE3, "", "defragment"),
    (STAGE3, "step", "self._get_norm_groups()"),
    (STAGE3, "step", "self._partition_all_parameters()"),
    (STAGE3, "_post_step", "self.persistent_parameters"),
    (STAGE3, "independent_gradient_partition_epilogue", "self.reduce_and_partition_stream.synchronize()"),
    (STAGE3, "", "get_accelerator().current_stream()"),
    (STAGE3, "", "get_accelerator().stream"),
]
# File, and an attribute that it must set, because we look for it and carry on if it is absent.
WRITTEN = [
    (OFFLOAD, "module.pre_bwd_fn"),
    (OFFLOAD, "module.post_bwd_fn"),
    (OFFLOAD, "module.ds_id"),
    (STAGE3, "p._z3_optimizer"),
]
# File, a function that we replace or call, and the parameters that we assume.
SIGNATURES = [
    ("runtime/zero/utils", "defragment", ["tensors"]),
    (STAGE3, "_get_norm_groups", ["self"]),
    (OFFLOAD, "_remove_module_hooks", ["self"]),
    (STAGE3, "_partition_all_parameters", ["self"]),
    (STAGE3, "__reduce_and_partition_ipg_grads", ["self", "communication_data_type"]),
    ("accelerator/cuda_accelerator", "current_stream", ["self", "device_index"]),
    ("accelerator/cuda_accelerator", "stream", ["self", "stream"]),
    ("accelerator/cuda_accelerator", "device_count", ["self"]),
]


@functools.cache
def functions(file):
    tree = ast.parse((DEEPSPEED / f"{file}.py").read_text(encoding="utf-8"))
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


@functools.cache
def expressions(file, function="", stored=False):
    return {
        ast.unparse(node)
        for definition in functions(file)
        if function in ("", definition.name)
        for node in ast.walk(definition)
        if isinstance(node, ast.Name | ast.Attribute | ast.Call)
        and isinstance(getattr(node, "ctx", None), ast.Store) == stored
    }


@pytest.mark.parametrize(("file", "function", "expression"), READ)
def test_deepspeed_still_uses_what_we_replace(file, function, expression):
    assert expression in expressions(file, function)


@pytest.mark.parametrize(("file", "attribute"), WRITTEN)
def test_deepspeed_still_sets_what_we_look_for(file, attribute):
    assert attribute in expressions(file, stored=True)


@pytest.mark.parametrize(("file", "function", "parameters"), SIGNATURES)
def test_deepspeed_keeps_the_signatures_that_we_assume(file, function, parameters):
    found = [[a.arg for a in node.args.args] for node in functions(file) if node.name == function]
    assert found == [parameters]


def test_every_patch_is_listed_here():
    nodes = list(ast.walk(ast.parse(PATCHES.read_text())))
    assigned = {n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    replaced = {
        n.args[1].value for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "_replaced"
    }
    listed = {expression.removesuffix("()").rpartition(".")[2] for *_, expression in READ}
    listed |= {function for _, function, _ in SIGNATURES}
    of_torch = {"compile", "data", "_parameters"}
    assert assigned | replaced <= listed | of_torch
