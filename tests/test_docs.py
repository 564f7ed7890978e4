"""The README and docs/: generated tables are current, and links lead somewhere."""

import re

import pytest

from docs.tables import PAGES, figures, with_current_tables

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
