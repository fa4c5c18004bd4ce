"""Rewrite the table in ops.md from the registry. With --check, only say whether it is current."""

import re
import sys
from pathlib import Path

from meshfold.dtensor.table import documented

rows = []
for name, along in documented().items():
    if rows and rows[-1][1] == along:
        rows[-1][0].append(name)
    else:
        rows.append(([name], along))
lines = ["| ops | what is sent along a sharded dim |", "| --- | --- |"]
lines += [f"| {', '.join(f'`{name}`' for name in names)} | {along} |" for names, along in rows]

page = Path(__file__).with_name("ops.md")
updated = re.sub(r"^\| ops \|.*?\n\n", "\n".join(lines) + "\n\n", page.read_text(), count=1, flags=re.M | re.S)
if "--check" not in sys.argv:
    page.write_text(updated)
elif updated != page.read_text():
    sys.exit("docs/ops.md is out of date: run `python docs/update_ops.py`")
