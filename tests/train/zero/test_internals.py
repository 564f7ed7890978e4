"""`train.zero` replaces these parts of DeepSpeed by assignment, which would pass in silence if one were renamed."""

import functools
import importlib
import inspect

import pytest

from train.zero.init import import_deepspeed

REPLACED = {
    "comm.torch": ["build_shm_op"],
    "utils.nvtx": ["enable_nvtx"],
    "runtime.zero.parameter_offload": ["print_rank_0", "iter_params"],
    "runtime.zero.partition_parameters": [
        "print_rank_0",
        "debug_param2name_id_shape_device",
        "see_memory_usage",
    ],
    "runtime.zero.partitioned_param_coordinator": ["print_rank_0", "iter_params"],
    "runtime.zero.stage3": [
        "print_rank_0",
        "defragment",
        "DeepSpeedZeroOptimizer_Stage3._partition_all_parameters",
        "DeepSpeedZeroOptimizer_Stage3._get_norm_groups",
    ],
    "accelerator.cuda_accelerator": ["CUDA_Accelerator.current_stream", "CUDA_Accelerator.stream"],
}


@pytest.mark.parametrize("path", REPLACED)
def test_deepspeed_still_has_what_we_replace(path):
    import_deepspeed()
    module = importlib.import_module(f"deepspeed.{path}")
    for name in REPLACED[path]:
        # The source is read too, since an earlier test in this process may have made the attribute.
        assert name.rpartition(".")[2] in inspect.getsource(module)
        functools.reduce(getattr, name.split("."), module)
