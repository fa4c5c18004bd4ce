"""Each Python snippet of the manual that starts with an import is a program, and runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (snippets := re.findall(r"^```python\n(import .*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"architecture.md"}))
def test_snippets_run(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(PAGES[page]))
    launcher = ["-m", "meshfold", "run"] if "init_process_group" in script.read_text() else []
    done = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


def test_links_lead_to_pages():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_op_that_the_architecture_adds_is_a_fold():
    check = """
from torch.distributed.tensor import Shard
meshfold.explain(lambda x: x.count_nonzero(1), torch.empty(8, 4096, device="meta"), mesh=[4], placements=[[Shard(1)]])
"""
    code = "\n".join([*PAGES["architecture.md"], check])
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=240)
    assert re.search(r"count_nonzero +fold \(Sum\) +96 bytes +1 all_reduce", done.stdout), done.stdout + done.stderr
