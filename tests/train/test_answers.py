"""Files of prompts, conversations, and `train eval --generate`."""

import io
import json
import resource
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from loftshard.base.errors import UserError
from loftshard.base.options import from_values
from loftshard.data.answers import AnswerReader
from loftshard.run.logs import Evaluation
from loftshard.run.record import RunInputs
from tests.support.shards import make_shards
from tests.train.test_generate import TEMPLATE, generate, stock_answer
from train.cli import main
from train.generate.command import generate as generate_with
from train.generate.output import check_output, writing_rows
from train.settings import GenerateSettings

PROMPTS = ["Why?", "What is the capital of France?", "How?", "é", "Add 12 and 30."]
SOLVED = "She sells 9 eggs, for 9 * 2 = $<<9*2=18>>18.\n#### 18"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(
        tmp_path_factory.mktemp("answers"), "qwen2", model_details={"max_position_embeddings": 160}
    )


@pytest.fixture
def chat(shards, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    return "--shards", shards, "--chat-template", tmp_path / "chat.jinja", "--max-new-tokens", 6


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_of(text):
    return [json.loads(line) for line in text.split("\n") if line]


def answer_to(shards, *turns, count=6):
    text = "".join(f"<s>{role}:{content}</s>" for role, content in turns)
    return stock_answer(shards, f"{text}<s>assistant:", count)[:-1]


def test_a_batch_gets_the_answers_that_its_prompts_get_alone(shards, tmp_path):
    flags = ("--shards", shards, "--max-new-tokens", 8)
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    # Sampled, because a tiny model's greedy answer hardly depends on its prompt.
    flags += ("--temperature", 0.7, "--top-p", 0.9)
    rows = rows_of(generate(*flags, "--input", tmp_path / "prompts.txt", "--seed", 5))
    alone = [generate(*flags, "--prompt", prompt, "--seed", 5 + n)[:-1] for n, prompt in enumerate(PROMPTS)]
    assert [(row["prompt"], row["answer"]) for row in rows] == list(zip(PROMPTS, alone, strict=True))


def test_prompts_come_in_any_layout_and_take_a_system_prompt(shards, chat, tmp_path):
    said = [
        {"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "abcd", strict=True)
    ]
    records = [{"question": "Why?"}, {"instruction": "Add", "input": "1 2", "output": "3", "system": "Own"}]
    records += [{"prompt": " "}, {"messages": said[:3]}, {"messages": said}]
    given, output = write_rows(tmp_path / "in.jsonl", records), tmp_path / "new" / "out.jsonl"
    assert generate(*chat, "--system", "Be brief", "--input", given, "--output", output) == ""
    system, turns = ("system", "Be brief"), [("user", "a"), ("assistant", "b"), ("user", "c")]
    expected = [
        [system, ("user", "Why?")],
        [("system", "Own"), ("user", "Add\n\n1 2")],
        *[[system, *turns]] * 2,
    ]
    answers = [row["answer"] for row in rows_of(output.read_text(encoding="utf-8"))]
    assert answers == [answer_to(shards, *each) for each in expected] and len(set(answers)) == 3
    assert generate(*chat, "--system", "Be brief", "--prompt", "Why?") == answers[0] + "\n"

    before = output.read_bytes()
    long = write_rows(tmp_path / "long.jsonl", [{"prompt": "a"}, {"prompt": "a" * 200}])
    assert "long.jsonl, line 2" in generate(*chat, "--input", long)
    assert "overwrite" in generate(*chat, "--input", output, "--output", output)
    assert "--prompt-column" in generate(*chat, "--input", write_rows(tmp_path / "odd.jsonl", [{"q": "a"}]))
    assert "one of them" in generate(*chat, "--input", given, "--prompt", "Why?")
    assert output.read_bytes() == before


def test_a_conversation_remembers_until_it_is_cleared_or_too_long(shards, chat, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Why?\n\nHow?\n{'x' * 200}\n{'y' * 110}\n/clear\nHow?\n"))
    generate_with(
        from_values(
            GenerateSettings,
            {"shards": shards, "chat_template": chat[3], "max_new_tokens": 6, "system": "Hi"},
        )
    )
    system, first = ("system", "Hi"), answer_to(shards, ("system", "Hi"), ("user", "Why?"))
    second = answer_to(shards, system, ("user", "Why?"), ("assistant", first), ("user", "How?"))
    afresh = [answer_to(shards, system, ("user", text)) for text in ("y" * 110, "How?")]
    said = capsys.readouterr()
    assert said.out == "".join(f"{answer}\n" for answer in (first, second, *afresh)) and second != afresh[1]
    assert "Shorten it" in said.err and "oldest exchange" in said.err


def test_eval_answers_each_prompt_and_counts_the_matches(shards, chat, tmp_path, monkeypatch):
    # A random model never stops. This one does after each answer's third token.
    answers = [answer_to(shards, ("user", prompt), count=3) for prompt in PROMPTS[:3]]
    monkeypatch.setattr(AnswerReader, "read", lambda self, _, ids: self.parted(self.spell(ids[:3]), True))
    monkeypatch.chdir(tmp_path)
    # The ranks' part is tested in tests/distributed.
    monkeypatch.setattr("train.launcher.spawn.run_job", lambda _: Evaluation(1.0, 2.7, 9, 0.5).row())
    turns = [{"role": "user", "content": PROMPTS[1]}, {"role": "assistant", "content": answers[1]}]
    records = [
        {"prompt": PROMPTS[0], "completion": f" {answers[0]}</s>"},
        {"messages": turns},
        {"text": "No prompt"},
    ]
    data = write_rows(
        tmp_path / "test.jsonl",
        [*records, {"question": PROMPTS[2], "answer": SOLVED}, {"prompt": "a" * 200, "completion": "b"}],
    )

    def evaluate(data):
        return CliRunner().invoke(
            main, ["eval", *map(str, chat), "--data", str(data), "--generate", "--json"]
        )

    result = evaluate(data)
    report = json.loads(result.stdout)
    assert (report["loss"], report["exact_match"], report["prompts"]) == (1.0, 2 / 3, 3)
    assert "test.jsonl, line 3" in result.stderr and "test.jsonl, line 5" in result.stderr
    rows = rows_of((tmp_path / report["answers"]).read_text(encoding="utf-8"))
    assert [(row["answer"], row["match"]) for row in rows] == list(
        zip(answers, (True, True, False), strict=True)
    )
    assert "no record with a prompt" in evaluate(write_rows(data, records[2:])).stderr


def test_by_default_an_answer_goes_on_until_it_only_repeats_itself(tmp_path):
    shards = make_shards(tmp_path, model_details={"max_position_embeddings": 4096, "num_hidden_layers": 1})
    result = CliRunner().invoke(main, ["generate", "--shards", str(shards), "--prompt", "Why?"])
    assert 256 < len(result.stdout) < 2100
    assert "untrained model" in result.stderr and "does not stop" in result.stderr


def test_answers_replace_only_answers(shards, chat, tmp_path):
    run, data = tmp_path / "run", tmp_path / "set"
    run.mkdir(), data.mkdir()
    kept = [write_rows(path, [{"prompt": "a"}]) for path in (data / "test.jsonl", tmp_path / "notes.txt")]
    (run / "linked.jsonl").symlink_to(tmp_path / "absent")
    (run / "folder").symlink_to(tmp_path)
    refused = [
        *kept,
        shards / "manifest.json",
        data / "new.jsonl",
        run / "eval.jsonl",
        run / "completions.jsonl",
        run / "adapter.safetensors",
    ]
    for path in (*refused, run / "linked.jsonl", run / "folder" / "absent"):
        before = path.exists() and path.read_bytes()
        said = generate(*chat, "--run", run, "--input", f"{data}:test", "--output", path)
        assert ("Choose another --output" if path in refused else "symbolic link") in said, path
        assert (path.exists() and path.read_bytes()) == before
    for prompt, refusal in (("a", ""), ("a", ""), ("b", "left as it is")):
        said = generate(*chat, "--prompt", prompt, "--output", tmp_path / "answers.jsonl")
        assert refusal in said if refusal else not said
        assert [row["prompt"] for row in rows_of((tmp_path / "answers.jsonl").read_text())] == ["a"]


def test_answers_stay_out_of_a_folder_that_was_trained_on_with_a_weight(tmp_path):
    run = SimpleNamespace(
        path=tmp_path / "run", record=SimpleNamespace(inputs=RunInputs(data=(f"{tmp_path}@2",)))
    )
    with pytest.raises(UserError, match="a part of"):
        check_output(tmp_path / "new.jsonl", [], [], run, tmp_path / "shards")


def test_other_answers_to_the_same_prompts_are_kept(tmp_path):
    for answer in ("first", "first", "second", "third"):
        with writing_rows(tmp_path / "a.jsonl") as write:
            write({"answer": answer})
    held = {path.name: json.loads(path.read_text())["answer"] for path in tmp_path.iterdir()}
    assert held == {"a.jsonl.~1~": "first", "a.jsonl.~2~": "second", "a.jsonl": "third"}


def test_a_full_disk_leaves_whole_lines(tmp_path):
    path, limits = tmp_path / "answers.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match=r"answers\.jsonl"), writing_rows(path) as write:
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
        try:
            for number in range(3):
                write({"answer": number})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == '{"answer": 0}\n{"answer": 1}\n'
