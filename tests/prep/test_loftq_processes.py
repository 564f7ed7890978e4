"""`prep loftq` killed and resumed, and shared among processes."""

import multiprocessing
import signal
import socket

import pytest

from tests.support import ranks  # noqa: F401  It sets the fork server's imports.
from tests.support.models import save_tiny_model
from tests.support.stage_one import folder_bytes, prepare_in_child, write_text_data

CASES = {
    "plain": ("llama", {"calibration": "none"}),
    "synthetic": ("llama", {}),
    "error propagation, MoE": ("qwen3_moe", {"calibration": "data", "alpha": 7}),
    "mixed": ("llama", {"bits": 3.25, "iters": 1}),
}


def run(source, out, values, world_size=1, kill_at=None):
    """The exit codes, and the names of the layer files that each process wrote."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    context, children = multiprocessing.get_context("forkserver"), []
    logs = [out.with_name(f"written-{process_rank}") for process_rank in range(world_size)]
    for process_rank, log in enumerate(logs):
        log.write_text("")
        place = {
            "RANK": str(process_rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
        }
        arguments = (source, out, values, {**meeting, **place}, log, kill_at)
        children.append(context.Process(target=prepare_in_child, args=arguments, daemon=True))
        children[-1].start()
    for child in children:
        child.join(300)
    return [child.exitcode for child in children], [log.read_text().split() for log in logs]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """A source, its settings, and the bytes of one process that is left alone."""
    folder, (family, values) = tmp_path_factory.mktemp("case"), CASES[request.param]
    source = save_tiny_model(folder / "source", family, num_hidden_layers=3)
    values = {**values, "calibration_tokens": 256}
    if values.get("calibration") == "data":
        values["calibration"] = write_text_data(folder)
    assert run(source, folder / "out", values)[0] == [0]
    return source, values, folder_bytes(folder / "out")


def test_a_killed_run_resumes_at_the_next_layer_with_the_same_bytes(case, tmp_path):
    source, values, expected = case
    out = tmp_path / "out"
    if "bits" in values:
        assert run(source, out, values, kill_at="trial/layer-00001")[0] == [-signal.SIGKILL]
    assert run(source, out, values, kill_at=".out.partial/layer-00002")[0] == [-signal.SIGKILL]
    assert not out.exists()
    assert run(source, out, values) == ([0], [[".out.partial/layer-00002"]])
    assert folder_bytes(out) == expected
    assert not (tmp_path / ".out.partial").exists()


def test_two_processes_share_the_work_and_give_the_same_bytes(case, tmp_path):
    source, values, expected = case
    codes, written = run(source, tmp_path / "out", values, world_size=2)
    assert codes == [0, 0]
    assert folder_bytes(tmp_path / "out") == expected
    if values.get("calibration", "none") == "none" and "bits" not in values:
        assert [[name[-1] for name in names] for names in written] == [["0", "2"], ["1"]]


def test_work_left_by_other_settings_or_damaged_is_done_again(tmp_path):
    source, out = save_tiny_model(tmp_path / "source", num_hidden_layers=3), tmp_path / "out"
    values, last = {"calibration": "none"}, ".out.partial/layer-00002"
    run(source, out, {**values, "bits": 3}, kill_at=last)
    assert len(run(source, out, values, kill_at=last)[1][0]) == 3
    (tmp_path / ".out.partial" / "layer-00000.safetensors").write_bytes(b"cut")
    assert run(source, out, values) == ([0], [[".out.partial/layer-00000", last]])


def test_a_refusal_on_one_process_leaves_none_waiting(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "thesis.txt").write_text("mine")
    assert run(save_tiny_model(tmp_path / "source"), tmp_path / "out", {}, world_size=2)[0] == [2, 2]
