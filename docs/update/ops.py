"""Rewrite the tables in ops.md from the registry. With --check, only say whether they are current."""

import re
import sys
from pathlib import Path

import meshfold  # noqa: F401 (it declares the ops)
from meshfold.engine.registry import documented

left = documented()


def table(marker):
    """The marker names folders or files of `meshfold.ops`, or `torch` for a recipe that is PyTorch's own function."""
    rows = {}
    for each in [x for x in left if x.family.removeprefix("meshfold.ops.").split(".")[0] in marker[1].split()]:
        rows.setdefault((each.family, each.sends), []).append(f"`{each.public_name}`")
        left.remove(each)
    lines = [f"<!-- {marker[1]} -->", "| ops | what is sent along a sharded dim |", "| --- | --- |"]
    return "\n".join([*lines, *(f"| {', '.join(names)} | {sends} |" for (_, sends), names in rows.items()), ""])


page = Path(__file__).parents[1] / "ops.md"
updated = re.sub(r"<!-- (.*) -->\n(\|.*\n)*", table, page.read_text())
if left:
    sys.exit(f"docs/ops.md has no table for {left[0].family}")
if "--check" not in sys.argv:
    page.write_text(updated)
elif updated != page.read_text():
    sys.exit("docs/ops.md is out of date: run `python docs/update/ops.py`")
