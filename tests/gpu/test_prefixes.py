"""The kernels and whole models on prefix trees, against float64 on each sequence alone."""

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

pytest.importorskip("triton")

from loftshard.data.batch import collate, collate_tree
from loftshard.format.reader import ModelFolder
from loftshard.kernels import dispatch
from loftshard.kernels.attention import spans, triton_path
from loftshard.kernels.attention.autograd import attention
from loftshard.kernels.mixers import delta_rule
from loftshard.kernels.mixers.convolution import convolve
from loftshard.model import attention as dispatching
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ComputePath, ModelOptions, SlowPathWarning
from loftshard.model.isolation import probe_sharing
from loftshard.model.proof import layers, trees, verdicts
from tests.gpu.kernels.test_mixers import errors, recurrence
from tests.support.attention import masked_attention, segments_of
from tests.support.gradients import stock
from tests.support.long_context import gradients
from tests.support.matrices import draw, error
from tests.support.models import VOCAB_SIZE
from tests.support.prefixes import along_paths, forking, tree_of
from tests.support.shards import make_shards

# Nested forks within tiles and chunks, nodes shorter than the convolution, and a second tree.
PARENTS = (-1, 0, 1, 2, 2, 1, 0, -1, 7, 7)
WIDE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


@pytest.fixture
def lengths(device):
    return (
        (300, 2, 1, 277, 40, 515, 3, 64, 1, 130)
        if device.type == "cuda"
        else (35, 2, 1, 130, 9, 40, 3, 5, 1, 4)
    )


@pytest.mark.parametrize(("width", "windows", "softcap"), [(128, (None, 50), None), (256, (37,), 2.0)])
def test_attention_sees_only_ancestors_within_the_window(
    monkeypatch, device, dtype, lengths, width, windows, softcap
):
    if device.type == "cpu":
        monkeypatch.setattr(triton_path, "tile_configs", lambda _: triton_path.HOPPER_TILES)
    inputs = [
        draw(sum(lengths), heads, width, seed=n, device=device, dtype=dtype)
        for n, heads in enumerate((2, 1, 1))
    ]
    sinks = 2 + draw(2, device=device, dtype=dtype)
    for window in windows:
        segments = tree_of(lengths, PARENTS, window, device)
        kernel = triton_path.TritonAttention.over_tree(segments.tree, window, width**-0.5, softcap, device)

        def alone(*qkv, window=window):
            return masked_attention(*qkv, sinks.double(), segments_of((len(qkv[0]),), window), softcap)

        found = errors(
            lambda *qkv, kernel=kernel: attention(kernel, *qkv, sinks),
            lambda *qkv, segments=segments: along_paths(alone, segments, *qkv),
            inputs,
        )
        assert found.max() < (0.01 if dtype is torch.bfloat16 else 1e-5), found


def test_attention_skips_other_branches_and_what_the_window_hides(device):
    tree = tree_of((256, 128, 512, 128), (-1, 0, 0, 0)).tree

    def needed(tile, window, holds_queries):
        table = spans.spans_of(tree, window, 64, 64, holds_queries, device).tolist()
        return table[table[tile] : table[tile + 1]]

    assert needed(15, None, True) == [0, 256, 896, 1024] and needed(14, 65, True) == [192, 256, 896, 960]
    assert needed(4, None, False) == [256, 384] and needed(3, 65, False) == [192, 320, 384, 448, 896, 960]


@pytest.mark.parametrize(("taps", "dilation"), [(4, 1), (2, 3)])
def test_the_convolution_reads_across_forks(device, dtype, rounding, lengths, taps, dilation):
    segments = tree_of(lengths, PARENTS, None, device)

    def reference(x, weight, bias):
        def alone(x):
            return conv1d(
                pad(x.T, ((taps - 1) * dilation, 0)), weight[:, None], bias, dilation=dilation, groups=72
            ).T

        return silu(along_paths(alone, segments, x))

    inputs = [draw(*shape, device=device, dtype=dtype) for shape in ((sum(lengths), 72), (72, taps), (72,))]
    found = errors(
        lambda *given: convolve(*given, segments.reach, dilation, True, segments.tree), reference, inputs
    )
    assert found.max() < 2 * rounding, found


def test_the_delta_rule_forks_its_state(device, dtype):
    lengths = (70, 2, 1, 64, 9, 40, 3, 5, 1, 4)
    segments, tokens = tree_of(lengths, PARENTS, None, device), sum(lengths)
    qkv = [
        silu(draw(tokens, heads, 128, seed=n, device=device) + 1).to(dtype)
        for n, heads in enumerate((1, 1, 2))
    ]
    g, beta = (
        -0.02 * softplus(draw(tokens, 2, device=device)),
        draw(tokens, 2, device=device).sigmoid().to(dtype),
    )
    found = errors(
        lambda *given: delta_rule.gated_delta_rule(given[:3], *given[3:], lengths, True, segments.tree),
        lambda *given: along_paths(lambda *own: recurrence(*own, len(own[0]), True), segments, *given),
        [*qkv, g, beta],
    )
    assert found.max() < (0.02 if dtype is torch.bfloat16 else 1e-5), found


@pytest.fixture
def build(tmp_path, monkeypatch, device, dtype, quick_gemms):
    if device.type == "cpu":  # The interpreter would not get the attention kernels.
        monkeypatch.setattr(dispatching, "_path_of", lambda *_: ComputePath("Triton"))

    def build(family, details, **options):
        folder = ModelFolder(make_shards(tmp_path, family, model_details=WIDE | details, iters=1))
        trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
        return assemble_whole(folder, ModelOptions(device, dtype, trained, **options), folder.read), folder

    return build


@pytest.mark.parametrize(
    ("family", "details", "path"),
    [
        ("mistral", {"num_hidden_layers": 1}, "1 fused."),
        ("qwen3_5_text", {}, "1 fused around compiled linear_attn, 1 fused."),
    ],
)
def test_fused_and_compiled_layers_match_stock_transformers(build, device, dtype, family, details, path):
    model, folder = build(family, details)
    assert path in model.paths.text()
    sequences = forking(9) if device.type == "cuda" else [forking()[n] for n in (1, 5, 8)]
    loss, gradient = stock(folder, [sequences], dtype)
    # In bf16, it is about as near to the truth as the same layers are with nothing shared.
    allowed = (
        1e-5
        if dtype is torch.float32
        else 2 * error(-gradients(model, collate([sequences]))[1].cpu(), gradient)
    )
    tile = None if family == "qwen3_5_text" else 16 if device.type == "cpu" else 200
    for savings in ((0, None, 0), (len(model.layers), tile, len(model.layers))):
        logprobs, found = gradients(model, collate_tree(sequences), *savings)
        assert error(-logprobs.sum().cpu(), loss) < (1e-6 if dtype is torch.float32 else 3e-3)
        assert error(-found.cpu(), gradient) < allowed
    with torch.no_grad():
        assert device.type == "cpu" or not probe_sharing(
            lambda batch: model(batch, states_only=True), VOCAB_SIZE
        )


def test_a_wrong_kernel_for_trees_costs_only_the_sharing(build, tmp_path, monkeypatch, device):
    model, folder = build("qwen3_5_text", {}, compile=device.type == "cuda")
    monkeypatch.setattr(verdicts, "proves_on", lambda _: True)
    monkeypatch.setattr("loftshard.model.build.prove_layers", lambda _, __, paths, ___: paths)
    monkeypatch.setattr("loftshard.model.build.prove_head", lambda *_: None)
    if device.type == "cpu":
        monkeypatch.setattr("loftshard.model.proof.gemms.TOKEN_COUNTS", (3,))
        monkeypatch.setattr(trees, "BATCHES", [layers.Batch(1, (3, 2, 2), 2, False, (-1, 0, 0))])
    monkeypatch.setenv("LOFTSHARD_CACHE", str(tmp_path / "right"))
    assert trees.prove_trees(model, folder) is None

    levels_of = delta_rule.levels_of

    def forgetful(tree, backward, device):
        """Only backward is spoiled: it loses what the branches pass to their prefix."""
        levels = levels_of(tree, backward, device)
        for rows in levels.rows if backward else ():
            rows[:, 3] = rows[:, 2]
        return levels

    monkeypatch.setattr(delta_rule, "levels_of", forgetful)
    monkeypatch.setenv("LOFTSHARD_CACHE", str(tmp_path / "wrong"))
    with pytest.warns(SlowPathWarning):
        assert "failed its check" in trees.prove_trees(model, folder)
    assert not dispatch.kernels_set_aside()
