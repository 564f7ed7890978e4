"""The documented notebook, in a real kernel."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from transformers import AutoModelForCausalLM

import loftshard
from loftshard.api.finetune import TrainedRun
from loftshard.run.logs import read_log
from tests.support.models import save_tiny_model


def test_it_trains_scores_answers_and_exports_with_progress_widgets(tmp_path, monkeypatch):
    # A folder of the example's name comes before the hub, so a tiny model stands in for the real one.
    save_tiny_model(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(Path(__file__).parents[3] / "docs" / "finetune.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    _, training, scoring, answering, _ = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")

    bars = [each.data["text/plain"] for each in training if "widget-view" in str(each.get("data", {}).keys())]
    assert {"Quantizing", "Training"} <= {bar.partition(":")[0] for bar in bars}
    assert "Held-out loss after 0 steps" in (said := "".join(each.get("text", "") for each in training))
    assert "\x1e" not in said
    losses = [row["loss"] for row in read_log(tmp_path / "runs/notebook/eval.jsonl").values()]
    printed = "".join(each.text for each in scoring if each.get("name") == "stdout")
    assert float(printed.split()[0]) == pytest.approx(min(losses[1:]), rel=1e-5) and losses[-1] < losses[0]

    # From another directory, which has no shards.
    run = loftshard.open_run(tmp_path / "runs/notebook")
    first, second = run.generate(["What follows 71?", "Other"], max_new_tokens=16)
    assert "".join(each.text for each in answering if each.get("name") == "stdout") == f"{first}\n"
    assert run.generate("Other", max_new_tokens=16) == second
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "my-model").config.model_type == "llama"
    assert json.loads((tmp_path / "out/manifest.json").read_text())["settings"]["rank"] == 8


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: loftshard.finetune("m", "a.jsonl", learning_rate=1), "unknown key `learning_rate`"),
        (lambda: loftshard.finetune("m", "a.jsonl", bits=11), "--bits must be"),
        (
            lambda: loftshard.finetune("m", [{"text": "a"}], init_from=TrainedRun(Path("gone"))),
            "gone does not",
        ),
        (lambda: loftshard.open_run("nowhere"), "does not exist"),
    ],
)
def test_a_mistake_is_a_user_error(call, words):
    with pytest.raises(loftshard.UserError, match=words):
        call()
