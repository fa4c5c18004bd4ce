"""Rewrite the tables of performance.md and jobs/memory.md, and the chart, from `meshfold bench --json`."""

import json
import math
import re
import sys
from pathlib import Path

from meshfold.cli.bench import cells

suites = json.loads(Path(sys.argv[1]).read_text())["suites"]
page = Path(__file__).parents[1] / "performance.md"
for each in (page, page.parent / "jobs" / "memory.md"):
    text = each.read_text()
    for name, rows in suites.items():
        head, *body = cells(rows)
        table = "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *body])
        text = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", lambda found, table=table: found[1] + table, text)
    each.write_text(text)


if "mesh" not in suites:
    sys.exit()


def x_of(ratio):
    return round(260 + 190 * math.log10(ratio))


rows = sorted(suites["mesh"], key=lambda row: -row["ratio"])
bottom = 36 + 24 * len(rows)
parts = [
    f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 28}" style="font: 13px sans-serif">',
    '<rect width="100%" height="100%" fill="white"/>',
    '<text x="260" y="20" font-weight="bold">Times as fast as stock DTensor, on 2 CPU ranks (log scale)</text>',
]
for ratio in (1, 3, 10, 30, 100):
    parts.append(f'<path d="M{x_of(ratio)} 32V{bottom}" stroke="#ddd"/>')
    parts.append(f'<text x="{x_of(ratio)}" y="{bottom + 18}" text-anchor="middle" fill="#555">{ratio}x</text>')
for n, row in enumerate(rows):
    y, end = 48 + 24 * n, x_of(row["ratio"])
    label = row["work"] if row["against"] == "stock" else f"{row['work']} ({row['against']})"
    parts.append(f'<text x="252" y="{y + 4}" text-anchor="end">{label}</text>')
    parts.append(f'<path d="M260 {y}H{end}" stroke="#2b6cb0" stroke-width="16"/>')
    parts.append(f'<text x="{max(end, 260) + 6}" y="{y + 4}">{row["ratio"]:.2g}x</text>')
page.with_suffix(".svg").write_text("\n".join([*parts, "</svg>\n"]))
