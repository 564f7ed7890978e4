"""The README and docs/: generated tables are current, and links lead somewhere."""

import re

import pytest

from docs.tables import PAGES, ROOT, figures, with_current_tables

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_the_generated_tables_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert text == with_current_tables(text), "run `make docs`"


def test_a_new_results_file_replaces_a_stale_table_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "RESULTS", tmp_path)
    (tmp_path / "new.json").write_text('{"columns": ["Case", "Seconds"], "rows": [["a|b", 1.5]]}')
    before, after = "Text\n\n<!-- figures: new.json -->\n", "\n| typed | by hand |\n"
    table = "| Case | Seconds |\n|---|---|\n| a\\|b | 1.5 |\n"
    assert with_current_tables(f"{before}| stale |\n{after}") == before + table + after


@each_page
def test_every_link_reaches_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], path


@each_page
def test_the_source_paths_that_a_page_names_exist(page):
    text = page.read_text(encoding="utf-8")
    paths = re.findall(r"`((?:loftshard|prep|train|tests|benchmarks|docs)/[\w/.-]*)`", text)
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_annotated_tree_is_the_real_one():
    tree = (
        (ROOT / "docs" / "architecture.md")
        .read_text(encoding="utf-8")
        .split("## The tree")[1]
        .split("```")[1]
    )
    parts, drawn = [], set()
    for indent, name in re.findall(r"^( *)(\S+)", tree, re.MULTILINE):
        parts[len(indent) // 2 :] = [name]
        drawn.add(ROOT.joinpath(*parts))
    assert not [path for path in drawn if not path.exists()]
    assert {
        path.parent for top in ("loftshard", "prep", "train") for path in (ROOT / top).rglob("__init__.py")
    } <= drawn
