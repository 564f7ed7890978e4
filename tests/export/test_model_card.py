"""Whatever a name or a path holds, a Markdown parser reads it from the model card as text."""

import json
import random
import shutil
from pathlib import Path

import yaml
from markdown_it import MarkdownIt

from loftshard.export import markdown
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings

PARSER = MarkdownIt().enable(["table", "strikethrough"])
SHARDS = Path(__file__).parents[1] / "golden" / "v1" / "shards"
NAME = "a`b``c <img src=x> **d** [e](f) _g_ | h: &amp; #\n---\n# i"


def inline_tokens(source):
    return [child for token in PARSER.parse(source) for child in token.children or ()]


def test_any_string_reads_back_as_itself():
    draw = random.Random(0)
    for _ in range(2000):
        value = " ".join("".join(draw.choices("`*_[]()<>!&#|~\\-+=.:; \na1", k=draw.randint(1, 9))).split())
        for write, kind in ((markdown.text, "text"), (markdown.code, "code_inline")) if value else ():
            assert [(t.type, t.content) for t in inline_tokens(write(value))] == [(kind, value)]


def test_a_card_shows_the_sources_name_and_the_settings_as_text(tmp_path):
    shards = shutil.copytree(SHARDS, tmp_path / "shards")
    manifest = json.loads((shards / "manifest.json").read_text())
    manifest["source"] |= {"name": NAME, "revision": "abc"}
    manifest["settings"] |= {"calibration": NAME, NAME: 1}
    (shards / "manifest.json").write_text(json.dumps(manifest))
    out = export(ExportSettings(shards=shards, base="quantized", out=tmp_path / "out"))
    _, front_matter, body = (out / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front_matter)["base_model"] == NAME
    tokens, shown = inline_tokens(body), " ".join(NAME.split())
    assert not {token.type for token in tokens} & {"html_inline", "link_open", "em_open"}
    assert sum(shown in token.content for token in tokens) == 3  # the title, a value and a key
