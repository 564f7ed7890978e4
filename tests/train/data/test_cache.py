"""Everything is counted, and the cache is reused exactly when it is right."""

import dataclasses
import errno
import json
import os
import resource
import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loftshard.base.errors import UserError
from loftshard.data.record import Tokens
from loftshard.data.settings import SAMPLE_PATH, DataSettings
from loftshard.data.sources import Sources
from loftshard.data.tokenize import cache as module
from loftshard.data.tokenize.cache import tokenize
from loftshard.data.tokenize.encode import Encoded
from loftshard.data.tokenize.truncate import truncated
from tests.support.models import tiny_tokenizer
from train.data.show import show_data

EOS = 2
PAIRS = [{"prompt": "abc", "completion": "de"}, {"prompt": "f", "completion": "gh"}]
MIXED = [
    {"prompt": "abc", "completion": "de"},  # 6 tokens, 3 labels
    {"prompt": "abcde", "completion": "fghijk"},  # 12 tokens, cut to 8 with 3 labels
    {"prompt": "abcdefgh", "completion": "i"},  # the prompt fills the window
    {"prompt": "abc", "completion": None},
    {"text": "abcdefghij"},  # 11 tokens and 10 labels, in windows of 8 and 4
]


@pytest.fixture
def builds(monkeypatch):
    """One entry for each time that a file is tokenized."""
    calls, load = [], module.load_tokenizer
    monkeypatch.setattr(module, "load_tokenizer", lambda folder, _: calls.append(folder) or load(folder))
    return calls


def test_nothing_is_cut_or_dropped_without_a_count(tokenized):
    data = tokenized(MIXED, seq_len=8)
    assert data.lengths.tolist() == [6, 8, 8, 4]
    assert data.counts.summary() == (
        "4 examples, 26 tokens, 16 supervised; 1 truncated at --seq-len 8 (4 tokens lost); "
        "2 dropped (1 with an empty text, prompt or answer, 1 whose prompt fills all 8 tokens of --seq-len); "
        "1 long text split over several examples"
    )
    assert EOS not in data.sequences(1)[0][0], "an answer that was cut has not ended"


@pytest.mark.parametrize("opening", [[], [1]])
def test_each_token_of_a_long_text_is_a_label_exactly_once(opening):
    for seq_len in (2, 3, 8):
        for length in range(2, 30):
            ids = opening + list(range(10, 10 + length))
            text = Encoded([Tokens(np.array(ids), np.arange(len(ids)) > 0)], is_text=True)
            windows = [each.sequences[0] for each in truncated(text, seq_len, opening, Counter())]
            assert [token for each in windows for token in each.ids[each.supervised]] == ids[1:]
            assert all(len(each.ids) <= seq_len and not each.supervised[0] for each in windows)
            assert all(each.ids[: len(opening)].tolist() == opening for each in windows)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "holds no records"),
        (MIXED[2:3], "no usable example.*Raise --seq-len"),
        (MIXED[3:4], "empty text"),
    ],
)
def test_a_file_with_nothing_to_learn_is_refused(tokenized, records, message):
    with pytest.raises(UserError, match=message):
        tokenized(records, seq_len=8)


def test_the_ids_in_use_are_reported(tokenized):
    data, tokenizer = tokenized([{"prompt": "z", "completion": "aba"}]), tiny_tokenizer()
    assert data.supervised_token_ids() == [EOS, *tokenizer("ab")["input_ids"]]
    assert data.max_token_id == tokenizer("z")["input_ids"][0]


def test_the_fingerprint_follows_tokens_and_labels_and_not_the_files_bytes(
    tokenized, byte_tokenizer, tmp_path
):
    (tmp_path / "a.csv").write_bytes("Title\r\nPrompt;Completion\r\nabc;de\r\n\r\nf;gh\r\n".encode("utf-16"))
    fingerprint = tokenized(PAIRS).fingerprint
    assert tokenize(str(tmp_path / "a.csv"), byte_tokenizer, DataSettings()).fingerprint == fingerprint
    assert tokenized(PAIRS[::-1]).fingerprint != fingerprint
    assert tokenized([{"prompt": "ab", "completion": "cde"}, PAIRS[1]]).fingerprint != fingerprint


def test_a_file_is_tokenized_again_only_when_the_tokens_could_differ(jsonl, byte_tokenizer, tmp_path, builds):
    @dataclasses.dataclass(frozen=True)
    class RunSettings(DataSettings):
        seed: int = 1

    folder = shutil.copytree(byte_tokenizer, tmp_path / "shards")
    template = tmp_path / "chat.jinja"

    def builds_after(path, settings):
        tokenize(path, folder, settings)
        return len(builds)

    path = jsonl(PAIRS)
    assert builds_after(path, DataSettings()) == 1
    (folder / "manifest.json").write_text("{}")
    assert builds_after(jsonl(PAIRS, "copy.jsonl"), RunSettings(packing=False)) == 1
    assert builds_after(path, DataSettings(seq_len=5)) == 1
    assert builds_after(path, DataSettings(text_column="prompt")) == 2
    for count, start in ((3, "A"), (4, "B")):
        template.write_text(start + "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
        assert builds_after(path, DataSettings(chat_template=template)) == count
    (folder / "chat_template.jinja").write_text(template.read_text())
    assert builds_after(path, DataSettings()) == 5
    assert builds_after(jsonl(PAIRS[::-1]), DataSettings()) == 6


@pytest.mark.parametrize("name", ["tokens.bin", "index.bin", "layout.bin", "counts.json"])
def test_a_damaged_cache_is_rebuilt(tokenized, cache, builds, name):
    good = tokenized(PAIRS)
    (path,) = cache.rglob(name)
    whole = path.read_bytes()
    changed = whole.replace(b'"tokens": 10', b'"tokens": 11') if name == "counts.json" else b"\1" + whole[1:]
    for damage in (lambda: path.write_bytes(changed), lambda: path.write_bytes(whole[:-4]), path.unlink):
        damage()
        again = tokenized(PAIRS)
        assert (again.fingerprint, again.counts) == (good.fingerprint, good.counts)
    assert len(builds) == 4


def test_a_run_outlives_its_cache(tokenized, cache):
    data = tokenized(PAIRS)
    shutil.rmtree(cache)
    assert data.sequences(1)[0][1].tolist() == [False, True, True, True]


def test_only_entries_unused_for_a_month_are_removed(tokenized, cache, builds):
    def age(days):
        for entry in (cache / "tokens").iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - days * 24 * 3600))

    used, unused = PAIRS, PAIRS[:1]
    tokenized(used)
    still_open = tokenized(unused)
    (cache / "tokens" / "mine").mkdir()
    age(20)
    tokenized(used)
    age(20)
    tokenized(PAIRS[1:])
    assert len(list(cache.rglob("tokens.bin"))) == 2 and (cache / "tokens" / "mine").exists()
    assert still_open.sequences(0)[0][1].sum() == 3
    tokenized(used)
    assert len(builds) == 3


def test_of_many_callers_at_once_one_tokenizes(jsonl, byte_tokenizer, builds):
    path = jsonl(PAIRS * 200)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: tokenize(path, byte_tokenizer, DataSettings()), range(4)))
    assert len(builds) == 1
    assert [len(data) for data in results] == [400] * 4


def test_a_fault_in_the_last_line_is_found_before_any_tokenizing(tokenized, builds):
    with pytest.raises(UserError, match="line 2001"):
        tokenized([*PAIRS * 1000, {"prompt": "a"}])
    assert builds == []


def test_a_full_disk_is_explained_and_leaves_nothing_behind(tokenized, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(module, "write_counts", full)
    with pytest.raises(UserError, match=r"No space left.*LOFTSHARD_CACHE"):
        tokenized(PAIRS)
    assert not list(cache.rglob("*.bin"))


def test_a_file_that_changes_while_it_is_read_is_not_cached(tokenized, jsonl, monkeypatch):
    load = module.load_tokenizer
    monkeypatch.setattr(module, "load_tokenizer", lambda folder, _: jsonl(PAIRS[:1]) and load(folder))
    with pytest.raises(UserError, match="changed while it was read"):
        tokenized(PAIRS)


def test_settings_and_a_cache_hit_import_nothing_heavy(jsonl, byte_tokenizer):
    path = jsonl(PAIRS)
    tokenize(path, byte_tokenizer, DataSettings())
    script = """
import pathlib, sys
from loftshard.data.settings import DataSettings
assert "numpy" not in sys.modules
from train.data.show import show_data
show_data(sys.argv[1], pathlib.Path(sys.argv[2]), DataSettings(), True)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script, path, byte_tokenizer])
    assert json.loads(output)["examples"] == 2


def test_memory_is_flat_at_ten_times_the_data(jsonl, byte_tokenizer, monkeypatch):
    monkeypatch.setattr(module, "_BATCH_RECORDS", 8)
    peaks = []
    for count in (1, 120, 1200):  # The first run pays for the imports; the second fills the read buffer.
        path = jsonl([{"text": "x" * 500, "notes": "y" * 10_000}] * count)
        if count > 1:
            tracemalloc.start()
        try:
            tokenize(path, byte_tokenizer, DataSettings())
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_the_packaged_sample_is_whole(byte_tokenizer):
    counts = tokenize(str(SAMPLE_PATH), byte_tokenizer, DataSettings(seq_len=256)).counts
    assert (counts.examples, counts.truncated, counts.dropped) == (100, 0, 0)


def test_the_report_as_json_is_one_object(jsonl, byte_tokenizer, capsys):
    show_data(jsonl(MIXED), byte_tokenizer, DataSettings(seq_len=8), as_json=True)
    report = json.loads(capsys.readouterr().out)
    expected = {"examples": 4, "tokens": 26, "supervised_tokens": 16, "truncated": 1, "dropped": 2}
    assert expected.items() <= report.items()
    assert (report["lengths"]["min"], report["lengths"]["max"], report["sequences"]) == (4, 8, 4)


def test_the_report_marks_the_supervised_tokens(jsonl, byte_tokenizer, capsys):
    show_data(
        jsonl([{"prompt": "Café\x1b?", "completion": "Sí"}]), byte_tokenizer, DataSettings(), as_json=False
    )
    output = capsys.readouterr().out
    assert "1 example, 11 tokens, 4 supervised; 0 truncated; 0 dropped" in output
    assert "Café\\x1b?[[Sí</s>]]" in output


def test_the_notes_outlast_the_build_and_name_the_file_that_was_asked_for(
    jsonl, byte_tokenizer, tmp_path, builds, capsys
):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.content }}{{ ': ' if m.role == 'user' else '<end>' }}{% endfor %}"
    )
    settings = DataSettings(chat_template=template)
    for name in ("first.jsonl", "copy.jsonl"):
        path = jsonl([{**PAIRS[0], "id": 1}], name)
        summary, *notes = tokenize(path, byte_tokenizer, settings).description("Data").splitlines()
        assert summary.startswith("Data: 1 example") and len(notes) == 2
        assert notes[0] == f"{path}, line 1: using `prompt`, `completion`, and not `id`."
        assert notes[1].startswith("The chat template ends a turn with '<end>'")
        show_data(path, byte_tokenizer, settings, as_json=True)
        assert capsys.readouterr().err.splitlines() == notes
    assert len(builds) == 1


def test_the_notes_come_with_a_refusal_that_they_may_explain(tokenized):
    with pytest.raises(UserError, match=r"(?s)all were dropped.*and not `reply`"):
        tokenized([{"prompt": "a", "completion": "", "reply": "b"}])


def test_a_config_alone_is_no_tokenizer(jsonl, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(UserError, match="holds no tokenizer"):
        tokenize(jsonl(PAIRS), tmp_path, DataSettings())


def test_the_lengths_are_known_before_a_length_is_chosen(jsonl, byte_tokenizer, builds):
    sources = Sources([jsonl(MIXED)])
    whole = sources.whole(byte_tokenizer, DataSettings(seq_len=2))
    assert (whole.needed_lengths.tolist(), whole.is_text.tolist()) == (
        [6, 12, 10, 11],
        [False, False, False, True],
    )
    assert sources.tokenize(byte_tokenizer, DataSettings(seq_len=12)).fingerprint == whole.fingerprint
    assert sources.tokenize(byte_tokenizer, DataSettings(seq_len=11)).counts.truncated == 1
    assert len(builds) == 1


def test_only_the_user_can_read_the_cache(tokenized, cache):
    (cache / "tokens").mkdir(0o755, parents=True)
    tokenized(MIXED, seq_len=8)
    paths = [cache / "tokens", *(path for path in (cache / "tokens").rglob("*") if path.suffix != ".lock")]
    assert len(paths) == 11 and not any(path.stat().st_mode & 0o077 for path in paths)


def test_many_files_share_one_tokenizer_and_need_few_descriptors(jsonl, byte_tokenizer, builds):
    names = [jsonl([{"text": "x" * length}], f"{length}.jsonl") for length in range(1, 61)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 40, limits[1]))
    try:
        data = Sources(names).tokenize(byte_tokenizer, DataSettings())
        assert [len(data.sequences(index)[0].ids) for index in range(60)] == list(range(2, 62))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(builds) == 1
