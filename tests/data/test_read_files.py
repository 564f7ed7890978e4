"""Files as people save them give the same records as clean ones; broken ones name the line and the cause."""

import csv
import gzip
import io
import json
import os
import random
import textwrap
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loftshard.base.errors import UserError
from loftshard.data.read import read_records
from loftshard.data.readers import json as json_reader
from loftshard.data.readers import text as text_reader
from loftshard.data.record import Pair, Text
from loftshard.data.rows import MAX_CHARACTERS, MAX_NESTING
from loftshard.data.settings import RecordSettings

CELLS = [
    ("What is 2+2, please?", "Four; of course"),
    ('Café "au lait"?', "None"),
    ("Two\nlines", "NA"),
    ("Agent number", "007"),
    ("A tab\there, a\u2028separator", "1.50"),
]
OBJECTS = [{"question": question, "answer": answer} for question, answer in CELLS]
EXPECTED = [Pair(question, answer, "\n") for question, answer in CELLS]
JSONL = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in OBJECTS)


def table(rows=CELLS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def run(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_records(str(path), RecordSettings(**options)))

    return run


FORMS = {
    "lines.jsonl": JSONL,
    "blank-rows.jsonl": "\n" + JSONL.replace("}\n", "}\n \n\n"),
    "no-last-newline.jsonl": JSONL.rstrip(),
    "joined-with-cat.jsonl": JSONL.replace("}\n{", "}\n\ufeff{"),
    "array.jsonl": json.dumps(OBJECTS),
    "lines.json": JSONL,
    "pretty.json": json.dumps(OBJECTS, indent=2),
    "pretty-objects.jsonl": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "upper.JSONL": JSONL.replace("question", "Question").replace("answer", "ANSWER "),
    "misnamed.txt": JSONL,
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "excel-unicode.txt": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Our questions, May\n\n" + table(delimiter=";"),
    "title-like-a-column.csv": "Conversations,\n,\n" + table(),
    "title-as-wide-as-the-header.csv": "Exported,May\n" + table(),
    "blank-rows.csv": table([(), ("", ""), *CELLS, (" ", "")]),
    "other-case.csv": table(header=(" Question", "ANSWER ")),
    "pandas-index.csv": table([(n, *row) for n, row in enumerate(CELLS)], ("", "question", "answer")),
    "empty-last-column.csv": table([(*row, "") for row in CELLS], ("question", "answer", "")),
    "short-rows.csv": table(header=("question", "answer", "notes")),
    "joined-with-cat.csv": table(CELLS[:2]) + "\ufeff" + table(CELLS[2:]),
    "fenced.csv": f"```csv\n{table()}```\n",
}
SAVINGS = {
    "utf-8": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be with no mark": lambda text: text.encode("utf-16-be"),
    "utf-16-le with no mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_gives_the_same_records(read, name):
    for saving, save in SAVINGS.items():
        assert read(name + (".gz" if saving == "gzip" else ""), save(FORMS[name])) == EXPECTED, saving


def test_json_numbers_keep_their_spelling(read):
    spellings = ["42", "1.50", "1e3", "true", "12345678901234567890123"]
    lines = "".join(f'{{"question": "q", "answer": {each}}}\n' for each in [*spellings, "null", "NaN"])
    assert [pair.completion for pair in read("a.jsonl", lines)] == [*spellings, "", ""]


def test_a_single_column_keeps_its_commas(read):
    records = read("a.csv", 'text\nOne, two; three\n"Quoted, too"\n"Hi," she said\ntext, as we know\n')
    assert [each.text for each in records] == [
        "One, two; three",
        "Quoted, too",
        '"Hi," she said',
        "text, as we know",
    ]


def test_tsv_with_no_quoting_keeps_its_quotes(read):
    records = read("a.tsv", 'prompt\tcompletion\n"Hi," she said\tA 5" nail\nNext\trow\n')
    assert records == [Pair('"Hi," she said', 'A 5" nail'), Pair("Next", "row")]


def test_a_space_after_every_comma_is_no_part_of_the_cell(read):
    assert read("a.csv", 'prompt, completion\nHi, "Yes, you"\n') == [Pair("Hi", "Yes, you")]
    assert read("a.csv", "prompt,completion\nHi, you\n") == [Pair("Hi", " you")]


def test_a_cell_may_be_larger_than_the_csv_modules_default_limit(read):
    assert read("a.csv", "id,text\n1," + "x" * 200_000) == [Text("x" * 200_000)]


def test_what_is_skipped_is_reported(read, capsys):
    read("a.csv", "Title\nid,question,answer\n1,a,b\nid,question,answer\n")
    notes = capsys.readouterr().err
    assert "lines skipped above it: 1" in notes
    assert "and not `id`" in notes
    assert "repeat the header: 1" in notes


def test_another_encoding_is_asked_for_and_never_guessed(read):
    content = "text\nPlain\nCafé\n".encode("cp1252")
    with pytest.raises(UserError, match=r"a\.csv is not valid utf-8: .*Caf.*--encoding"):
        read("a.csv", content)
    unmarked = "Привет, мир\n".encode("utf-16-le")
    with pytest.raises(UserError, match="--encoding"):
        read("a.txt", unmarked)
    assert read("a.txt", unmarked, encoding="utf-16-le") == [Text("Привет, мир")]
    assert read("a.csv", content, encoding="cp1252") == [Text("Plain"), Text("Café")]
    assert read("a.csv", "text\nCafé\n".encode("utf-8-sig"), encoding="cp1252") == [Text("Café")]


@pytest.mark.parametrize(
    ("unit", "texts"),
    [
        ("line", ["One,", "  two.", "Three."]),
        ("paragraph", ["One,\n  two.", "Three."]),
        ("file", ["One,\n  two.\n \n\nThree."]),
    ],
)
def test_plain_text_is_read_by_the_chosen_unit(read, unit, texts):
    for save in SAVINGS.values():
        assert read("a.txt", save("\nOne,\n  two.\n \n\nThree.\n"), text_unit=unit) == list(map(Text, texts))


def test_running_text_comes_in_pieces_with_nothing_lost(read, monkeypatch):
    monkeypatch.setattr(text_reader, "PIECE_CHARACTERS", 50)
    text = "\n".join(f"Line {number}" for number in range(100))
    pieces = [each.text for each in read("a.txt", text, text_unit="file")]
    assert len(pieces) > 10
    assert "\n".join(pieces) == text


PROSE = "The ferry leaves when the tide allows it, and not before the mail is aboard. " * 4
WRAPPED = textwrap.fill(PROSE, 60)


@pytest.mark.parametrize(
    ("text", "examples"),
    [
        (f"Chapter 1\n\n{WRAPPED}\n\n{WRAPPED}", ["Chapter 1", WRAPPED, WRAPPED]),
        (WRAPPED, [WRAPPED]),
        (
            japanese := textwrap.fill("渡し船は潮が満ちてから、郵便を積み終えたのちに港を出る。" * 5, 25),
            [japanese],
        ),
        (code := "def tide(port):\n    check(port)\n\n    return LOW", [code]),
        ("the tide is low at oban today.\n" * 3, ["the tide is low at oban today."] * 3),
        ("Notes on the tide at Oban\n" * 3, ["Notes on the tide at Oban"] * 3),
        ("\n".join(queries := [f"how to read a tide table{' well' * n}" for n in range(12)]), queries),
        (f"{PROSE.lower()}and\n" * 3, [f"{PROSE.lower()}and"] * 3),
    ],
    ids=["book", "one paragraph", "no capitals", "code", "sentences", "titles", "queries", "long lines"],
)
def test_no_example_ends_where_a_line_is_only_wrapped(tmp_path, text, examples):
    (tmp_path / "a.txt").write_text(text)
    assert list(read_records(tmp_path / "a.txt", RecordSettings())) == list(map(Text, examples))


def test_prose_that_starts_like_a_header_or_an_array_stays_text(read):
    assert read("a.txt", "Text, as we know, is data.\n") == [Text("Text, as we know, is data.")]
    assert read("a.txt", "[1] A footnote.\n") == [Text("[1] A footnote.")]


GOOD = '{"text": "fine"}\n'
BROKEN = [
    ("a.jsonl", GOOD + '{"text": "cut\n' + GOOD, "line 2: not valid JSON: the line ends inside a string"),
    ("a.jsonl", GOOD + '{"text": "a"\n' + GOOD, "line 2: not valid JSON: expecting ',' delimiter on line 3"),
    ("a.jsonl", GOOD + "\n{'text': 'a'}\n", "line 3: not valid JSON: expecting property name"),
    ("a.jsonl", GOOD + '{"text": "cut', "line 2: not valid JSON: unterminated string"),
    ("a.jsonl", GOOD + '"a string"\n', "line 2: expected a JSON object"),
    ("a.jsonl", GOOD + '{"body": "a"}\n', "line 2: the columns are `body`, .*--text-column"),
    ("a.jsonl", GOOD + '{"text": ["a"]}\n', "line 2: `text` holds a list"),
    ("a.jsonl", GOOD + '{"text": "a", "text": "b"}\n', "line 2: the key `text` has two values"),
    ("a.jsonl", GOOD + '{"text": "a", "Text": "b"}\n', "line 2: .* have the same name"),
    ("a.jsonl", GOOD + '{"text": "a\\ud83d"}\n', "line 2: .ud83d is half of a character"),
    ("a.jsonl", GOOD + '{"text": ' + "9" * 5000 + "}", "line 2: .*digits"),
    ("a.jsonl", GOOD + "\0" * 3, "line 2: there is a zero byte"),
    ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 1: the array is never closed"),
    ("a.json", '[{"text": "a"}, {"text": "b"}, {"x": 1}]', "line 1, record 3: the columns are `x`"),
    ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "`train` and `test` both hold"),
    ("a.json", '{"turns": [{"from": "human", "text": "a"}]}', "the columns are `turns`"),
    ("a.csv", 'question,answer\n"a\nb",c\nd,e,f\n', "line 4: the header names 2 columns, but this row has 3"),
    ("a.csv", "question,answer\na,b\nc\n", "line 3: the header names 2 columns, but this row has 1"),
    ("a.csv", "text,id\na,1\nTotal: 1 row\n", "line 3: the header names 2 columns, but this row has 1"),
    ("a.csv", 'question,answer\na,b\n"c,d\ne,f\n', "line 3: a quote is not properly closed"),
    ("a.csv", 'question,answer\n"a"b,c\n', "line 2: text follows a closing quote"),
    ("a.csv", "question,answer,answer\na,b,c\n", "line 1: .* have the same name"),
    ("a.csv", "text,prompt,completion\na,b,c\n", "line 1: it is ambiguous"),
    ("a.csv", "Title\nfrage;antwort\na;b\nc;d\n", "line 2: the columns are `frage`, `antwort`"),
    ("a.csv", "kind,body\nimage,a\ntext,b\ntext,c\n", "line 1: the columns are `kind`, `body`"),
    ("a.csv", b"PK\x03\x04rest", "Excel workbook"),
    ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode() * 99)[:-12], "cut or damaged gzip"),
    ("a.jsonl", (GOOD * 2).encode("utf-16")[:-1], "not valid utf-16: truncated data"),
    ("a.parquet", "not parquet", "not Parquet"),
    ("a.yaml", "text: a\n", "unknown format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_refused_with_its_line_and_the_cause(read, name, content, message):
    with pytest.raises(UserError, match=message) as refusal:
        read(name, content)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [("a.jsonl", GOOD + '{"text": "', "x"), ("a.txt", "Fine\n", "x"), ("a.csv", 'text\n"', "x" * 999 + "\n")],
    ids=["json", "text", "table"],
)
def test_a_record_over_the_size_limit_is_refused(read, name, start, unit):
    with pytest.raises(UserError, match="line 2: the record is over the limit of 16,000,000"):
        read(name, start + unit * (MAX_CHARACTERS // len(unit) + 10))


def test_nesting_is_allowed_up_to_the_limit(read):
    def nested(depth):
        return '{"text": "a", "notes": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read("a.jsonl", nested(MAX_NESTING)) == [Text("a")]
    for content in (nested(MAX_NESTING + 1), nested(100_000), "[" * 100_000):
        with pytest.raises(UserError, match="line 1: the record is nested over the limit of 64"):
            read("a.jsonl", content)


def test_json_is_the_same_wherever_a_read_ends(read, monkeypatch):
    generator = random.Random(0)
    objects = [
        {"text": "".join(generator.choices('ab"\\\n{}[],é😀', k=30)), "x": [-1.5e10, None, float("-inf")]}
        for _ in range(20)
    ]
    for size in range(1, 40):
        monkeypatch.setattr(json_reader, "_CHUNK_CHARACTERS", size)
        records = read("a.json", json.dumps(objects, indent=1))
        assert records == [Text(each["text"]) for each in objects]
        assert records[-1].where.endswith(f"line {2 + 19 * 8}")


def test_a_large_array_is_streamed(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"text": "x" * 10_000}] * 1000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_records(path, RecordSettings())) == 1000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_damage_at_random_gives_records_or_a_message_and_never_a_crash(read):
    generator = random.Random(0)
    chat = json.dumps({"messages": [{"role": "user", "content": "a"}, {"role": "gpt", "content": "b"}]})
    samples = [
        *FORMS.items(),
        ("chat.jsonl", chat),
        ("chat.csv", table([(1, chat[13:-1])], ("id", "messages"))),
    ]
    refused = 0
    for _ in range(600):
        name, text = generator.choice(samples)
        content = bytearray(text.encode())
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(content))
            content[at : at + generator.randint(0, 6)] = generator.choices(b'",;\n\r\t{}[]:\\\0\xff1', k=2)
        try:
            read(name, bytes(content))
        except UserError as error:
            assert name in str(error)
            refused += 1
    assert 100 < refused < 600


def test_parquet_gives_the_same_records(tmp_path):
    rows = [{**each, "digest": b"\xff"} for each in OBJECTS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
    assert list(read_records(tmp_path / "a.parquet", RecordSettings())) == EXPECTED


def test_a_missing_file_or_a_pipe_is_refused_at_once(tmp_path):
    (tmp_path / "train.jsonl").write_text(GOOD)
    with pytest.raises(UserError, match=r"no such file.*Did you mean .*train\.jsonl"):
        read_records(str(tmp_path / "trian.jsonl"), RecordSettings())
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="is a pipe"):
        read_records(str(tmp_path / "pipe"), RecordSettings())


def test_calls_in_parquet_gain_no_arguments_from_other_rows(read, tmp_path):
    def row(**arguments):
        call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
        turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": turns, "tools": [{"name": "find", "takes": dict.fromkeys(arguments, "text")}]}

    rows = [row(city="Oslo"), row(river="Aare")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "calls.parquet")
    assert list(read_records(tmp_path / "calls.parquet", RecordSettings())) == read(
        "calls.json", json.dumps(rows)
    )


def test_tsv_lines_that_a_stray_quote_would_join_are_refused_and_indented_code_is_not(read):
    with pytest.raises(UserError, match=r"line 2: a quote opens here .* ambiguous"):
        read("a.tsv", 'question\tanswer\nQuote it\t"To be\nHow tall?\t6 ft 2"\n')
    code = "all:\n\tmake"
    assert read("b.tsv", table([("Build it", code)], delimiter="\t")) == [Pair("Build it", code, "\n")]


@pytest.mark.parametrize(
    "content",
    [
        "| question | answer |\n|:---|---:|\n| Why      | 007    |\n",
        "question | answer\n--- | ---\nWhy | 007\n",
        "question,answer\nWhy,007\nQuestion, ANSWER\n",
    ],
)
def test_a_markdown_rule_and_a_header_in_another_case_are_not_data(read, content):
    assert read("a.csv", content) == [Pair("Why", "007", "\n")]


@pytest.mark.parametrize("in_one_row", [False, True])
def test_parquet_that_repeats_a_long_text_is_refused_before_it_is_unpacked(tmp_path, in_one_row):
    text = "a" * (1_000_000 if in_one_row else MAX_CHARACTERS + 1)
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 100, pa.int32()), [text])
    table = pa.table({"text": pa.ListArray.from_arrays([0, 100], column) if in_one_row else column})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False, dictionary_pagesize_limit=2**27)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="row 1: the record is over the limit"):
            list(read_records(tmp_path / "a.parquet", RecordSettings()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(text)
