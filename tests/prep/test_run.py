"""`prep run` and its recipes."""

import pytest

from loftshard.base.errors import UserError
from loftshard.format.manifest import read_manifest
from loftshard.quantize.settings import LoftqSettings
from prep.commands.run import run_pipeline
from prep.recipe import load_recipe, loftq_values, packaged_recipes
from tests.support.models import save_tiny_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("llama")))


def written(folder, text):
    (folder / "recipe.toml").write_text(text)
    return str(folder / "recipe.toml")


def test_the_default_recipe_is_the_commands_defaults():
    assert LoftqSettings(**loftq_values(load_recipe("default"))) == LoftqSettings()


@pytest.mark.parametrize(
    "name", [name for name in packaged_recipes() if "train" not in load_recipe(name).tables]
)
def test_every_packaged_recipe_gives_shards(llama, tmp_path, name):
    recipe = load_recipe(name)
    own = LoftqSettings(**loftq_values(recipe))
    overrides = {"model": llama, "rank": min(own.rank, 4), "calibration_tokens": 64}
    manifest = read_manifest(run_pipeline(name, overrides, 2, tmp_path / "out"))
    assert (manifest.world_size, manifest.settings["bits"]) == (2, own.bits)
    assert recipe.description


def test_typed_values_override_a_recipe_and_another_world_size_reuses_stage_one(llama, tmp_path):
    text = '[loftq]\nbits = 2\nrank = 2\ncalibration = "none"\n[pack]\nworld-size = 3\n'
    recipe = written(tmp_path, text + '[[rule]]\nmatch = "down_proj"\nbits = 16\nrank = 6\n')
    out = run_pipeline(recipe, {"model": llama, "bits": 3}, None, tmp_path / "out")
    first, layer = read_manifest(out), out / "loftq" / "layer-00000.safetensors"
    assert first.world_size == 3
    assert [(spec.bits, spec.lora_rank) for spec in first.layers[0].matrices] == [(3, 2)] * 6 + [(16, 6)]
    made = layer.stat().st_mtime_ns
    assert read_manifest(run_pipeline(recipe, {"model": llama, "bits": 3}, 2, out)).world_size == 2
    assert layer.stat().st_mtime_ns == made


def test_a_folder_that_is_not_ours_is_refused_before_stage_one(llama, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(UserError, match=r"thesis\.txt, so it is left as it is"):
        run_pipeline("default", {"model": llama, "rank": 4}, 1, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[loftq]\nbitz = 4", "unknown key `bitz`. Did you mean `bits`"),
        ("[loft]\nbits = 4", "unknown key `loft`"),
        ("bits = 4", r"`bits` belongs under \[loftq\]"),
        ("[pack]\nshards = 2", "unknown key `shards`"),
        ("[pack]\nworld_size = 0", "--world-size must be at least 1"),
        ('[loftq]\nrank = "high"', "recipe.toml.*must be a whole number"),
        ("[loftq]\noverwrite = true", "cannot set `overwrite`"),
        ("seed = 1\n[loftq]", "`seed` must be a table, or be in one"),
        ('[pack]\nout = "a"\n[train]\nshards = "b"', "name the same thing, and differ"),
        ("loftq = 4", "must be a table"),
        ('[rule]\nmatch = "mlp"', r"\[\[rule\]\]"),
        ("[[rule]]\nbits = 4", "rule 1: say which matrices"),
        ('[[rule]]\nmatch = "mlp"', "changes nothing"),
        ('[[rule]]\nmatch = "mlp"\nbits = 5', "one of 2, 3, 4, 8, 16"),
        ('[[rule]]\nmatch = "mlp"\nalpha = 5', "unknown key `alpha`"),
        ("[loftq", "not valid"),
    ],
)
def test_a_faulty_recipe_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        run_pipeline(written(tmp_path, text), {}, None, tmp_path / "out")


def test_an_unknown_recipe_lists_the_packaged_ones():
    with pytest.raises(UserError, match=r"no recipe 'defualt'.*default"):
        load_recipe("defualt")
