"""--report-to, with each real client: offline, on a local store, and with its telemetry off."""

import json
import os
import threading
from contextlib import ExitStack, contextmanager

import pytest

from loftshard.base.options import from_values
from loftshard.run.logs import Evaluation, StepMetrics
from train.run import trackers
from train.run.folder import RunFolder
from train.run.metrics import RunLogger
from train.settings import TrainSettings

# The first attempt is killed after step 3, and the second goes on from the checkpoint of step 2.
ATTEMPTS = {0: {1: 3.0, 2: 2.5, 3: 2.25}, 2: {3: 2.0, 4: 1.5}}
LOSSES = [*ATTEMPTS[0].items(), *ATTEMPTS[2].items()]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def log_run(run, attempts=ATTEMPTS, **settings):
    run.mkdir(exist_ok=True)
    for start, losses in attempts.items():
        with ExitStack() as stack:
            logger = RunLogger(
                RunFolder(run), start, 4, from_values(TrainSettings, {"lr": 0.5, **settings}), stack
            )
            for step, loss in losses.items():
                logger.step(StepMetrics(step, loss, 0.5, 1.0, 100.0, 0, 0, details={"margin": -loss}))
            logger.evaluation(step, Evaluation(loss + 1, 9.0, 10, token_accuracy=0.25))
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"] == step


def wandb_records(path):
    """The file is a LevelDB log: after its header, each record has a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = path.read_bytes(), 7
    while at < len(content):
        assert content[at + 6] == 1, "a record that fits one block"
        end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
        yield Record.FromString(content[at + 7 : end])
        at = end


def test_tensorboard_forgets_the_steps_that_a_resume_repeats(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_run(tmp_path / "run", report_to=["tensorboard", "tensorboard"])
    assert len(list((tmp_path / "run" / "tensorboard").iterdir())) == len(ATTEMPTS)
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [(each.step, -each.value) for each in events.Scalars("train/margin")] == [*dict(LOSSES).items()]
    assert events.Scalars("eval/token_accuracy")[-1].value == 0.25


def test_wandb_has_every_step_under_one_id(tmp_path):
    log_run(tmp_path / "run", report_to="wandb")
    files = sorted(
        (tmp_path / "run").glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns
    )
    records = [record for path in files for record in wandb_records(path)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    assert [(row["step"], row["train/loss"]) for row in rows if "train/margin" in row] == LOSSES
    assert [(row["step"], row["eval/loss"]) for row in rows if "eval/loss" in row] == [(3, 3.25), (4, 2.5)]
    started = [record.run for record in records if record.HasField("run")]
    assert len(files) == 2 and len({run.run_id for run in started}) == 1
    assert {item.key: item.value_json for item in started[0].config.update}["lr"] == "0.5"


def test_mlflow_has_every_step_in_one_run(tmp_path):
    import mlflow

    log_run(tmp_path / "first", report_to="mlflow")
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("loftshard").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["lr"]) == ("first", "FINISHED", "0.5")
    assert [
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss")
    ] == LOSSES
    assert (run.data.metrics["train/margin"], run.data.metrics["eval/loss"]) == (-1.5, 2.5)

    (tmp_path / "first" / "mlflow.id").write_text("0" * 32)  # as if it had started on another store
    log_run(tmp_path / "first", {4: {5: 1.0}}, report_to="mlflow")
    assert client.get_run((tmp_path / "first" / "mlflow.id").read_text()).data.metrics["train/loss"] == 1.0


def test_real_clients_that_cannot_start_are_warnings(tmp_path, monkeypatch, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "tensorboard").touch()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme:store")
    monkeypatch.setenv("WANDB_PROJECT", "not/a/name")
    log_run(tmp_path / "run", {0: ATTEMPTS[0]}, report_to=list(trackers.CLIENTS))
    errors = capsys.readouterr().err
    assert all(errors.count(f"--report-to {name} has failed") == 1 for name in trackers.CLIENTS)


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize("when", ["start", "step", "close"])
def test_a_client_that_fails_or_hangs_leaves_the_run_going(tmp_path, monkeypatch, capsys, when, hangs):
    released = threading.Event()

    def reach(point):
        if point == when:
            released.wait() if hangs else 1 / 0

    @contextmanager
    def client(*_):
        reach("start")
        yield lambda _: reach("step")
        reach("close")

    monkeypatch.setitem(trackers.CLIENTS, "mlflow", client)
    log_run(tmp_path / "run", {0: ATTEMPTS[0]}, report_to="mlflow", timeout=1 if hangs else 1800)
    released.set()
    assert capsys.readouterr().err.count("has not finished" if hangs else "division by zero") == 1
