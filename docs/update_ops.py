"""Rewrite the table in ops.md from the registry. With --check, only say whether it is current."""

import re
import sys
from pathlib import Path

import meshfold  # noqa: F401 (it declares the ops)
from meshfold.engine.registry import documented

rows = {}
for each in documented():
    rows.setdefault((each.family, each.sends), []).append(each.public_name)
lines = ["| ops | what is sent along a sharded dim |", "| --- | --- |"]
lines += [f"| {', '.join(f'`{name}`' for name in names)} | {sends} |" for (_, sends), names in rows.items()]

page = Path(__file__).with_name("ops.md")
updated = re.sub(r"^\| ops \|.*?\n\n", "\n".join(lines) + "\n\n", page.read_text(), count=1, flags=re.M | re.S)
if "--check" not in sys.argv:
    page.write_text(updated)
elif updated != page.read_text():
    sys.exit("docs/ops.md is out of date: run `python docs/update_ops.py`")
