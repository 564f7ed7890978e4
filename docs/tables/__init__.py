"""Write the generated tables of README.md and docs/: `make docs`.

A page asks for a table with a comment on a line of its own, and the table follows that line:

    <!-- options: train eval -->        a command's options
    <!-- figures: finetune -->          what figures.finetune() returns
    <!-- figures: stage-one.json -->    the `columns` and `rows` of that file in benchmarks/results/
"""

import re
from pathlib import Path

from docs.tables.figures import figure_table
from docs.tables.options import option_table

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
_TABLE = re.compile(r"^(<!-- (options|figures): (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def with_current_tables(text: str) -> str:
    def current(match: re.Match[str]) -> str:
        header, *rows = {"options": option_table, "figures": figure_table}[match[2]](match[3])
        lines = [
            "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)
        ]
        lines.insert(1, "|---" * len(header) + "|")
        return match[1] + "\n".join(lines) + "\n"

    return _TABLE.sub(current, text)
