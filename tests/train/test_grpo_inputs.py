"""GRPO's prompts, reward functions and options, before any rank starts."""

import json
import subprocess
import sys
import threading
from functools import partial
from itertools import chain

import numpy as np
import pytest
from click.testing import CliRunner

from loftshard.base.errors import UserError
from loftshard.data.read import read_records
from loftshard.data.settings import DataSettings
from loftshard.data.sources import training_sources
from loftshard.data.split import count_copies
from loftshard.objectives.grpo import GRPO
from loftshard.objectives.reward_code import sending
from loftshard.objectives.rewards import Reward, RewardError, RewardLog, TrainerState
from tests.support.random_shards import SHAPES, write_random_shards
from train.cli import main
from train.resolve import resolve_evaluation, resolve_training
from train.rollouts.groups import GroupSampler, Rollout

ASKED = {"role": "user", "content": "2+2?"}
SAID = {"role": "assistant", "content": "4"}


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    """Loading a reward adds to the path."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_random_shards(tmp_path_factory.mktemp("grpo") / "shards", SHAPES["tiny"], lora_rank=4)


def written(tmp_path, *rows):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def job_of(shards, data, **values):
    job = resolve_training({"shards": shards, "data": data, "objective": "grpo", "reward": "exact"} | values)
    job.check()
    return job


@pytest.mark.parametrize(
    ("row", "options", "reference"),
    [
        ({"prompt": "2+2?", "label": False, "weight": 0, "tests": [{"in": 1}]}, {}, None),
        ({"question": "2+2?", "solution": "It is 4", "Answer": 4}, {}, "4"),
        ({"prompt": [ASKED], "solution": "4"}, {}, "4"),
        ({"messages": [ASKED, SAID]}, {}, "4"),
        ({"messages": [ASKED, SAID], "weight": 0}, {}, None),
        ({"prompt": "2+2?", "completion": "5", "label": False}, {}, None),
        ({"prompt": "2+2?", "response": "5", "label": False, "answer": "4"}, {}, "4"),
        (
            {"problem": "2+2?", "gold": 4, "answer": 5},
            {"prompt_column": "problem", "completion_column": "gold"},
            "4",
        ),
    ],
)
def test_a_row_is_a_prompt_with_its_answer_and_every_other_column(tmp_path, row, options, reference):
    (task,) = read_records(written(tmp_path, row), GRPO().reading(DataSettings(**options)))
    assert getattr(task.prompt, "prompt", None) == "2+2?" or list(task.prompt.messages) == [ASKED]
    assert task.reference == reference and task.columns == {k: v for k, v in row.items() if k != "prompt"}


def test_exact_rewards_no_answer_that_may_be_marked_as_bad(tmp_path):
    def references(*rows, reward="exact"):
        tasks = read_records(written(tmp_path, *rows), GRPO((reward,)).reading(DataSettings()))
        return [task.reference for task in tasks]

    chats = ({"messages": [ASKED, SAID, ASKED, SAID | {"weight": each}]} for each in (0, 1))
    assert references(*chats) == [None, "4"]
    assert references(*({"prompt": "2+2?", "answer": "4", "correct": n} for n in (0, 1))) == ["4", "4"]
    judged = [{"prompt": "2+2?", "response": "4", "correct": n} for n in (0, 1)]
    assert references(*judged, reward="own.py:f") == ["4", "4"]
    with pytest.raises(UserError, match="line 1: `correct` is 0, which may mark a bad answer"):
        references(*judged)


def test_parquet_keeps_every_column(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "tests": [[1, 2]]}), tmp_path / "a.parquet")
    (task,) = read_records(tmp_path / "a.parquet", GRPO().reading(DataSettings()))
    assert task.columns == {"tests": [1, 2]}


def test_a_split_parts_the_prompts_and_the_fingerprint_covers_the_columns(shards, tmp_path):
    def sides(scale):
        source = written(tmp_path, *({"prompt": f"prompt {n % 20}", "n": scale * n} for n in range(40)))
        settings = GRPO().reading(DataSettings())
        return [each.tokenize(shards, settings) for each in training_sources([source], (), 0.25, 0, settings)]

    trained, held_out = sides(1)
    assert (len(trained), len(held_out)) == (30, 10)
    assert not {task.prompt.prompt for task in trained.tasks} & {
        task.prompt.prompt for task in held_out.tasks
    }
    assert sides(1)[0].fingerprint == trained.fingerprint != sides(2)[0].fingerprint


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_second_stage_holds_out_what_sft_did_and_weighs_its_sources(shards, tmp_path, as_chat):
    chats = [{"messages": [{**ASKED, "content": f"{n}?"}, SAID]} for n in range(20)]
    source = written(
        tmp_path, *(chats if as_chat else ({"question": f"{n}?", "answer": n} for n in range(20)))
    )
    sides = [
        chain(*training_sources([source], (), 0.25, 0, settings)[1].records(settings))
        for settings in (DataSettings(), GRPO().reading(DataSettings()))
    ]
    assert count_copies(*sides) == (5, 5)
    assert as_chat or job_of(shards, [f"{source}@2", f"{source}@0.5"]).tokenize()[0].counts.prompts == 50


def test_seq_len_limits_a_prompt_with_its_completion(shards, tmp_path):
    source = written(tmp_path, *({"prompt": "a" * length} for length in (2, 8, 10, 0)))
    (data,) = job_of(shards, source, seq_len=10, max_new_tokens=5).tokenize()
    assert data.rooms.tolist() == [5, 2] and data.counts.dropped == 2
    shown = CliRunner().invoke(main, ["data", source, "--shards", str(shards), "--objective", "grpo"])
    assert "3 prompt(s) of up to 10 tokens" in shown.output and "\naa\n" in shown.output


def test_exact_matches_as_eval_does_and_never_a_completion_that_was_cut_short(shards, tmp_path):
    job = job_of(shards, written(tmp_path, {"prompt": "a", "answer": "42"}, {"prompt": "b"}))
    (data,) = job.tokenize()
    groups = GroupSampler(job, job.settings.objective, [data])
    right, wrong = (groups.reader._tokenizer(text)["input_ids"] for text in (" 42", "41"))
    cases = [(0, [*right, 2]), (0, right), (0, [*wrong, 2]), (1, [*right, 2])]
    rollouts = [Rollout(example, ids, [], ids[-1] != 2) for example, ids in cases]
    assert groups._scores(data, rollouts, 1, {}) == [(1.0,), (0.0,), (0.0,), (None,)]


@pytest.mark.parametrize(
    ("row", "values", "code", "cause"),
    [
        ({"prompt": "a"}, {"reward": ()}, "", "needs a reward"),
        ({"prompt": "a"}, {"reward": "accuracy"}, "", "`exact` or FILE.py:FUNCTION"),
        ({"prompt": "a"}, {"reward": "absent.py:f"}, "", "does not exist"),
        ({"prompt": "a"}, {"reward": ["a.py:f", "b.py:f"]}, "", "Two rewards are called `f`"),
        ({"prompt": "a"}, {"temperature": 0}, "", "completions that differ"),
        ({"prompt": "a"}, {"objective": "sft"}, "", "--reward belongs to --objective grpo"),
        ({"prompt": "a"}, {"objective": None, "resume": True, "out": "absent"}, "", "holds no run to resume"),
        ({"prompt": "a"}, {}, "", "needs answers to match"),
        ({"prompt": "a"}, {"completion_column": "gold"}, "", "gold"),
        ({"prompt": "a" * 9000}, {}, "", "line 1: the prompt has 9,000 tokens"),
        ({"prompt": [ASKED, SAID]}, {}, "", "ends in a message of the assistant's"),
        ({"prompt": "a", "image": "a.png"}, {}, "", "image"),
        ({"prompt": "a"}, {}, "\nfrom absent import f", r"does not load: ModuleNotFoundError.*line 2"),
        ({"prompt": "a"}, {}, "f = 1", "has no function `f`"),
        ({"prompt": "a"}, {"reward": "python:f"}, "", "function of a Python program.*FILE.py:f"),
        ({"prompt": "a"}, {}, "def f(completions, gold): ...", "takes `gold`, and there is no such column"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(shards, tmp_path, row, values, code, cause):
    (tmp_path / "own.py").write_text(code)
    values = {"reward": f"{tmp_path}/own.py:f"} if code else values
    with pytest.raises(UserError, match=cause):
        job = job_of(shards, written(tmp_path, row), **values)
        GroupSampler(job, job.settings.objective, job.tokenize())


def test_a_function_may_give_an_array_and_anything_but_numbers_is_refused(tmp_path):
    (tmp_path / "own.py").write_text("def f(given):\n    return given")
    function = Reward.parse(f"{tmp_path}/own.py:f").load(["given"])

    def score(given):
        return function.score(lambda _: {"given": given, "other": 0}, ["line 1", "line 2"], 1)

    assert score(np.array([True, False])) == [1, 0] and score([np.float32(2), None]) == [2, None]
    assert score(np.array([[3], [4]])) == score(len(each) for each in ("abc", "abcd")) == [3, 4]
    for given, cause in ((1.0, "gave 1.0 for 2"), ([1], "gave 1 values"), ([1, "1"], "gave '1' for line 2")):
        with pytest.raises(RewardError, match=cause):
            score(given)


@pytest.mark.parametrize(
    ("code", "cause"), [("def f(:", "SyntaxError.*line 1"), ("ff = 1", "no function `f`")]
)
def test_a_typo_shows_before_a_model_is_prepared_and_without_running_the_file(tmp_path, code, cause):
    (tmp_path / "own.py").write_text(f"{code}; 1 / 0")
    with pytest.raises(UserError, match=cause):
        GRPO(f"{tmp_path}/own.py:f").check()


def test_a_file_imports_as_it_would_in_its_project(tmp_path):
    files = {
        "pack/__init__.py": "",
        "pack/near.py": "ONE = 1",
        "pack/own.py": "from .near import ONE\nfrom pack import near\nf = lambda: ONE + near.ONE",
        "src/near.py": "ONE = 1",
        "src/json.py": "import near, src.near, json\nf = lambda: near.ONE + src.near.ONE + json.loads('1')",
        "pooled.py": "import multiprocessing\ndef twice(n): return 2 * n\ndef f():\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool: return pool.apply_async(twice, [2]).get(30)",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    code = f"import sys; sys.path[:] = {sys.path!r}; from loftshard.objectives.rewards import Reward\n"
    code += "print([Reward.parse(f'{each}.py:f').load([]).function() for each in sys.argv[1:]])"
    command = [sys.executable, "-c", code, "pack/own", "src/json", "pooled"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[2, 3, 4]\n"


def test_a_programs_functions_travel_with_what_they_use_and_leave_nothing_behind():
    factor, lock = 3, threading.Lock()

    def scaled(completions, offset=0):
        return [factor * int(each) + offset for each in completions]

    def score(reward, text):
        return reward.load([]).score(lambda _: {"completions": [text]}, ["line 1"], 1)

    with sending([scaled, "exact", partial(scaled, offset=1), lambda completions: [0]]) as values:
        (objective := GRPO(values)).check()
        first, _, second, third = objective.rewards
        assert [score(each, "2") for each in (first, second, third)] == [[6], [7], [0]]
        with pytest.raises(RewardError, match=r"`scaled` failed on line 1: ValueError.* line \d+\)"):
            score(first, "a")
    assert values == ["python:scaled", "exact", "python:scaled_3", "python:lambda"]
    assert objective.flags_to_repeat.startswith(" --reward FILE.py:scaled --reward exact")
    with pytest.raises(UserError, match="function of a Python program"):
        objective.check()
    with pytest.raises(UserError, match=r"cannot be sent.*lock"), sending(lambda: lock):
        pass


def test_trls_own_rewards_work_on_chats(shards, tmp_path):
    (path := tmp_path / "theirs.py").write_text(
        "from trl.rewards import get_soft_overlong_punishment, think_format_reward\n"
        "overlong = get_soft_overlong_punishment(20, 10)"
    )
    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    named = [f"{path}:{name}" for name in ("think_format_reward", "overlong")]
    job = job_of(shards, written(tmp_path, {"prompt": [ASKED]}), reward=named, chat_template=str(template))
    (data,) = job.tokenize()
    groups = GroupSampler(job, job.settings.objective, [data])
    texts = groups.reader._tokenizer(["<think></think>", "4"])["input_ids"]
    rollouts, shared = (
        [Rollout(0, ids, [], True) for ids in texts],
        RewardLog(2).arguments(TrainerState(0, 1)),
    )
    assert groups._scores(data, rollouts, 2, shared) == [(1, -0.5), (0, 0)]


def test_eval_still_takes_max_new_tokens_for_its_answers(shards, tmp_path):
    values = {
        "shards": shards,
        "data": written(tmp_path, {"prompt": "a", "completion": "b"}),
        "generate": True,
    }
    settings = resolve_evaluation(values | {"max_new_tokens": 7}).settings
    assert (settings.objective.name, settings.answers.max_new_tokens) == ("sft", 7)
    assert resolve_evaluation(values).settings.answers.max_new_tokens is None
