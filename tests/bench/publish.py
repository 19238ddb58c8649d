"""Writes the tables of docs/results.json into the docs, between their markers.

python -m tests.bench.publish
"""

import json
import re

from tests.e2e.serving import ROOT

TABLES = json.loads((ROOT / "docs/results.json").read_text())["tables"]
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]
MARKED = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.S)


def filled(page):
    def fill(marked):
        table = TABLES[marked[2]]
        header, *rows = table["rows"]
        lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
        body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        source = f"Measured with {table['measured_on']}, on {table['machine']}."
        return f"{marked[1]}{body}\n{source}\n{marked[3]}"

    return MARKED.sub(fill, page.read_text())


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(filled(each))
