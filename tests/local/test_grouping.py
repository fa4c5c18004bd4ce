"""Grouping a list by label, against a stable sort."""

import pytest
import torch

from meshfold.local.grouping import Grouping


@pytest.mark.parametrize("run", [0, 1, 7, 5000])
@pytest.mark.parametrize("trailing", [(), (2,)])
def test_grouping_is_a_stable_sort_that_can_be_undone(run, trailing):
    labels = torch.tensor([3, 0, 3, 1, 0, 3], dtype=torch.uint8).repeat_interleave(run)
    x, grouping = torch.randn(len(labels), *trailing), Grouping(labels, 5)
    expected = x[labels.argsort(stable=True)]
    assert grouping.sizes.tolist() == [2 * run, run, 0, 3 * run, 0]
    assert torch.equal(grouping.apply(x), expected)
    assert torch.equal(grouping.undo(expected), x)
    for label, pieces in enumerate(grouping.groups(x, grouping.sizes.tolist())):
        assert torch.equal(torch.cat(pieces), x[labels == label])
