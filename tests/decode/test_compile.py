"""The decoder's kernels compile at real models' sizes, and fit each generation's shared memory."""

import pytest
import torch

pytest.importorskip("triton")

from loftshard.decode.attention import CachedAttention
from loftshard.decode.mixers import CachedConvolution, CachedDeltaRule
from loftshard.decode.places import Places
from loftshard.kernels.launch import Launch
from tests.kernels.test_compile import AMD, architecture, check, on, pytestmark  # noqa: F401


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@on(86, 90, AMD)
def test_they_compile(architecture, monkeypatch):  # noqa: F811
    monkeypatch.setattr(
        Launch, "__call__", lambda launch, _, *leading: check(launch.compile(*leading), architecture)
    )
    rows = empty(2, dtype=torch.int64)
    places = Places(empty(8), rows, rows, 16)
    for heads, key_heads, width, softcap in [(32, 8, 128, None), (16, 1, 512, 50.0)][architecture != 90 :]:
        query, key = empty(2, heads, width), empty(2, key_heads, width)
        kernel = CachedAttention([query, key, key], 0.1, softcap, bool(softcap), 2**19)
        kernel.store(places, key, key)
        kernel.attend(places, query, None, empty(heads) if softcap else None)
    if architecture != 86:
        given = {
            "hidden_states": empty(2, 1, 8192),
            "weight": empty(8192, 4),
            "bias": empty(8192),
            "activation": "silu",
        }
        CachedConvolution(given)(places, given, rows, True)
        given = {"query": empty(2, 1, 16, 128), "key": empty(2, 1, 16, 128), "value": empty(2, 1, 32, 128)}
        given |= {"g": empty(2, 1, 32).float(), "beta": empty(2, 1, 32), "use_qk_l2norm_in_kernel": True}
        CachedDeltaRule(given)(
            places._replace(anchor=empty(8).float()), given, empty(3, dtype=torch.int32), True
        )
