"""`prep loftq` from a tiny model to its folder."""

import errno
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file, save_file

from loftshard.base.errors import UserError
from loftshard.format.manifest import read_manifest
from loftshard.format.matrix import view_lora
from loftshard.format.reader import ModelFolder
from loftshard.quantize import layers
from loftshard.quantize.prefetch import Prefetcher
from loftshard.quantize.resume import ResumeState
from loftshard.quantize.settings import LoftqSettings, Rule
from loftshard.quantize.solver import matrix as matrix_solver
from tests.support.models import VOCAB_SIZE, save_tiny_model, tiny_model
from tests.support.stage_one import divergence, folder_bytes, merged_weights, prepare, write_text_data


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def report_of(out):
    return json.loads((out / "report.json").read_text())


def edited_copy(source, folder, edit):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon", "opt", "qwen3_moe"])
def test_calibration_with_or_without_data_halves_plain_loftqs_kl(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family)
    plain = divergence(source, prepare(source, tmp_path / "out", calibration="none"))
    for calibration in ("synthetic", write_text_data(tmp_path)):
        assert divergence(source, prepare(source, tmp_path / "out", calibration=calibration)) < 0.5 * plain


def test_each_bit_more_lowers_the_kl(llama, tmp_path):
    kl = [divergence(llama, prepare(llama, tmp_path / "out", bits=bits)) for bits in (2, 2.5, 3, 4, 8)]
    assert kl == sorted(kl, reverse=True)


@pytest.mark.parametrize("calibration", ["none", "synthetic", "data"])
def test_the_init_is_the_same_whatever_alpha_is(llama, tmp_path, calibration):
    calibration = write_text_data(tmp_path) if calibration == "data" else calibration
    usual, odd = (
        prepare(llama, tmp_path / f"{alpha}", alpha=alpha, calibration=calibration) for alpha in (None, 11)
    )
    assert {spec.lora_scale for spec in read_manifest(odd).matrices} == {11 / 4}
    torch.testing.assert_close(merged_weights(odd), merged_weights(usual), atol=1e-6, rtol=0)


def test_the_seed_alone_decides_the_bytes(llama, tmp_path):
    first, again, other = (
        prepare(llama, tmp_path / name, seed=seed) for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert folder_bytes(first) == folder_bytes(again)
    assert read_manifest(first).model_id != read_manifest(other).model_id


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_sixteen_bits_pass_the_weights_through(tmp_path, family, lora_rank):
    out = prepare(save_tiny_model(tmp_path / "source", family), tmp_path / "out", bits=16, rank=lora_rank)
    folder = ModelFolder(out)
    stored = merged_weights(out) | {
        p.name: folder.read(p.name).float() for p in folder.manifest.ordinary_parameters
    }
    expected = {name: parameter.float() for name, parameter in tiny_model(family).named_parameters()}
    torch.testing.assert_close(stored, expected, atol=0, rtol=0)
    layer = folder.manifest.layers[0]
    assert (layer.lora_name in folder.manifest.parameter_by_name) == bool(lora_rank)
    for spec in layer.matrices if lora_rank else ():
        a, b = view_lora(folder.read(layer.lora_name), spec)
        assert not b.any()
        assert a.std().item() == pytest.approx((3 * spec.columns) ** -0.5, rel=0.15)


def test_untargeted_matrices_are_quantized_with_no_adapter(llama, tmp_path):
    out = prepare(llama, tmp_path / "out", target_modules=("q_proj, v_proj", "layers.1.mlp.d*"))
    matrices = read_manifest(out).matrices
    assert {spec.bits for spec in matrices} == {4}
    assert [spec.label.removeprefix("model.layers.") for spec in matrices if spec.lora_rank] == [
        *(f"{layer}.self_attn.{name}_proj" for layer in "01" for name in "qv"),
        "1.mlp.down_proj",
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [({"rank": 24}, (24, 16)), ({"rank": 4}, (4, 4)), ({"rank": 4, "expert_rank": 6}, (4, 6))],
)
def test_routed_experts_have_their_own_rank_and_shared_ones_do_not(tmp_path, values, expected):
    source = save_tiny_model(tmp_path / "source", "qwen2_moe")
    matrices = read_manifest(prepare(source, tmp_path / "out", calibration="none", **values)).matrices
    assert any("shared_expert" in spec.name for spec in matrices)
    assert all(spec.lora_rank == expected[".experts." in spec.name] for spec in matrices)
    with pytest.raises(UserError, match=f"with --expert-rank {expected[1]}"):
        prepare(source, tmp_path / "out", calibration="none", **values | {"expert_rank": 2}, overwrite=False)


def test_rules_fix_their_matrices_and_the_average_covers_the_rest(llama, tmp_path):
    rules = (
        Rule("self_attn", bits=8),
        Rule("layers.0.*.k_proj", bits=16, lora_rank=0),
        Rule("up_proj", lora_rank=2),
    )
    out = prepare(llama, tmp_path / "out", bits=2.5, rules=rules)
    by_label = {spec.label.removeprefix("model.layers."): spec for spec in read_manifest(out).matrices}
    assert (by_label["0.self_attn.k_proj"].bits, by_label["0.self_attn.k_proj"].lora_rank) == (16, 0)
    assert (by_label["1.self_attn.k_proj"].bits, by_label["1.mlp.up_proj"].lora_rank) == (8, 2)
    assert sum(spec.bits for label, spec in by_label.items() if "mlp" in label) / 6 == 2.5
    assert "model.layers.0.self_attn.k_proj.weight" in [t["name"] for t in report_of(out)["left_in_16_bits"]]


@pytest.mark.parametrize("bits", [3, 4])
def test_calibration_passes_through_a_layer_that_stays_in_16_bits(llama, tmp_path, bits):
    kept = prepare(llama, tmp_path / "kept", bits=bits, rules=(Rule("layers.0", bits=16),))
    assert divergence(llama, kept) < divergence(llama, prepare(llama, tmp_path / "out", bits=bits))


def test_prefetching_changes_no_byte_and_hides_no_fault(llama, tmp_path, monkeypatch):
    expected = folder_bytes(prepare(llama, tmp_path / "in turn"))
    monkeypatch.setattr(layers, "Prefetcher", lambda device: Prefetcher(torch.device("meta")))
    assert folder_bytes(prepare(llama, tmp_path / "beside")) == expected

    def save(state, index, *_, stock=ResumeState.save):
        if index == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        stock(state, index, *_)

    monkeypatch.setattr(ResumeState, "save", save)
    with pytest.raises(OSError, match="No space"):
        prepare(llama, tmp_path / "full")
    assert not (tmp_path / "full").exists()


def test_an_expert_that_calibration_never_reached_is_quantized_without_data(tmp_path, monkeypatch):
    # The experts are quantized in several chunks.
    monkeypatch.setattr(matrix_solver, "_CHUNK_ELEMENTS", 5 * 80 * 176)
    source = save_tiny_model(tmp_path / "source", "mixtral")
    out = prepare(source, tmp_path / "out", calibration_tokens=2)
    plain = merged_weights(prepare(source, tmp_path / "plain", calibration="none"))
    ours, model = merged_weights(out), tiny_model("mixtral")
    for entry in report_of(out)["matrices"]:
        if "experts" in (name := entry["name"]):
            assert entry["unreached"] >= 8  # Two tokens reach at most four of the twelve.
            weight = model.get_parameter(name).float()
            assert ((ours[name] - weight).norm(dim=(1, 2)) < (plain[name] - weight).norm(dim=(1, 2))).all()
    assert "model.layers.0.mlp.gate.weight" in [
        tensor["name"] for tensor in report_of(out)["left_in_16_bits"]
    ]


def test_the_report_tells_the_truth_and_its_chart_opens(llama, tmp_path):
    out = prepare(llama, tmp_path / "out", calibration="none")
    report, model, stored = report_of(out), tiny_model(), merged_weights(out)
    for entry in report["matrices"]:
        weight = model.get_parameter(name := entry["name"] + ".weight").float()
        assert entry["error"] == pytest.approx(
            ((weight - stored[name]).norm() / weight.norm()).item(), rel=1e-3
        )
        assert entry["error"] < entry["plain_error"] < 0.11
    packed = sum(
        t.nbytes for f in out.glob("layer-*") for name, t in load_file(f).items() if "packed" in name
    )
    assert report["bits_per_weight"]["stored"] == 8 * packed / sum(
        weight.numel() for weight in stored.values()
    )
    assert {tensor["name"] for tensor in report["left_in_16_bits"]} == dict(
        model.named_parameters()
    ).keys() - stored.keys()
    chart = ElementTree.fromstring(re.search("(?s)<svg.*</svg>", (out / "report.html").read_text())[0])
    assert len(chart.findall("{*}circle")) == 2 * len(stored)


def test_the_first_line_names_the_model_and_progress_shows_the_time_left(
    llama, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MODEL", str(llama))
    prepare(None, tmp_path / "out", model=None, calibration="none")
    captured = capsys.readouterr()
    assert f"{llama} (from $MODEL)" in captured.err.splitlines()[0]
    assert re.search(r"Quantizing: 1/2 layers \(50%\), .* \d\d:\d\d elapsed, \d\d:\d\d left", captured.err)
    assert not captured.out


def test_short_data_is_filled_up_and_one_long_record_is_enough(llama, tmp_path, capsys):
    (data := tmp_path / "data.txt").write_text("A short line.\n")
    prepare(llama, tmp_path / "out", calibration=str(data))
    assert "synthetic ones fill it up" in capsys.readouterr().err
    data.write_text("A very long line. " * 500)
    prepare(llama, tmp_path / "out", calibration=str(data))
    assert "fill it up" not in capsys.readouterr().err


def test_a_model_with_no_tokenizer_is_calibrated_on_random_tokens_but_not_on_a_file(tmp_path, capsys):
    tiny_model().save_pretrained(source := tmp_path / "source")
    # Over the whole vocabulary. A sentence turns on a few tokens, which random ones say nothing about.
    ids = torch.randint(VOCAB_SIZE, (8, 128), generator=torch.Generator().manual_seed(1))
    plain = divergence(source, prepare(source, tmp_path / "plain", calibration="none"), ids)
    assert divergence(source, prepare(source, tmp_path / "out"), ids) < plain
    assert "has no tokenizer" in capsys.readouterr().err
    with pytest.raises(UserError, match="no tokenizer to read"):
        prepare(source, tmp_path / "out", calibration=write_text_data(tmp_path))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rank": 41}, r"rank of 41 is larger than .*k_proj, which is 40 × 80.*at most 40"),
        ({"target_modules": ("proj",)}, r"'proj' matches no matrix.*q_proj, k_proj"),
        ({"target_modules": ("q_proj,",)}, "'' matches no matrix"),
        ({"rules": (Rule("lm_head", bits=8),)}, "'lm_head' matches no matrix"),
        ({"calibration": "empty.jsonl"}, "empty.jsonl"),
        ({"calibration": "blank.jsonl"}, "blank.jsonl is empty"),
        ({"calibration": "absent.jsonl"}, "no such file"),
        ({"model": "./absent"}, "does not exist"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(llama, tmp_path, monkeypatch, values, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "blank.jsonl").write_text('{"text": " "}\n')
    with pytest.raises(UserError, match=message):
        prepare(llama, tmp_path / "new" / "out", **values)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "values", [{"bits": 1.5}, {"bits": 12}, {"alpha": 0}, {"alpha": 1e-40}, {"iters": 0}, {"calibration": ""}]
)
def test_impossible_settings_name_their_flag(values):
    with pytest.raises(UserError, match=f"--{next(iter(values))}"):
        LoftqSettings(**values)


def test_a_nan_in_the_last_layer_is_named_before_the_first_is_quantized(llama, tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    source = edited_copy(llama, tmp_path / "source", lambda tensors: tensors[name][3, 4].fill_(torch.nan))
    with pytest.raises(UserError, match=f"NaN or infinite weights in {name}"):
        prepare(source, tmp_path / "new" / "out")
    assert not (tmp_path / "new").exists()


def test_activations_that_overflow_are_named(llama, tmp_path):
    name = "model.layers.0.post_attention_layernorm.weight"
    source = edited_copy(llama, tmp_path / "source", lambda tensors: tensors[name].fill_(1e30))
    with pytest.raises(UserError, match=r"inputs of model.layers.0.mlp.gate_proj overflow"):
        prepare(source, tmp_path / "out")


def test_too_little_disk_space_is_refused_first(llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=50_000))
    with pytest.raises(UserError, match="disk space"):
        prepare(llama, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_finished_folder_is_kept_only_while_it_is_sound_and_the_weights_are_the_same(llama, tmp_path):
    source = edited_copy(llama, tmp_path / "source", lambda tensors: None)
    out = prepare(source, tmp_path / "out", calibration="none")
    layer, before = out / "layer-00001.safetensors", folder_bytes(out)
    written = layer.stat().st_mtime_ns
    assert (prepare(source, out, calibration="none") / layer.name).stat().st_mtime_ns == written

    layer.write_bytes(before[layer.name][:-1])
    assert folder_bytes(prepare(source, out, calibration="none")) == before

    shutil.rmtree(source)
    edited_copy(llama, source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][9, 9].fill_(1))
    assert folder_bytes(prepare(source, out, calibration="none"))[layer.name] != before[layer.name]
