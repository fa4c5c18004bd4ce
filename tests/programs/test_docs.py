"""The blocks of each page of the manual that are marked `python` make a program, which runs."""

import re
from pathlib import Path

import pytest
from processes import output_of

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (snippets := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"architecture.md"}))
def test_snippets_run(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(PAGES[page]))
    launcher = ["-m", "meshfold", "run"] if "init_process_group" in script.read_text() else []
    output_of(*launcher, script, cwd=tmp_path)


def test_the_reference_is_made_from_todays_docstrings():
    output_of(ROOT / "docs/update/reference.py", "--check")


def test_links_lead_to_pages():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            found = page.parent / target if target else page
            assert found.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", found.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_the_op_that_the_architecture_adds_is_a_fold():
    check = """
from torch.distributed.tensor import Shard
meshfold.explain(lambda x: x.count_nonzero(1), torch.empty(8, 4096, device="meta"), mesh=[4], placements=[[Shard(1)]])
"""
    code = "\n".join([*PAGES["architecture.md"], check])
    assert re.search(r"count_nonzero +fold \(Sum\) +216 bytes +1 all_gather", output_of("-c", code))
