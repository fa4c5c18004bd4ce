"""Sorting rows by their keys, against PyTorch's stable sort."""

import pytest
import torch

from meshfold.kernel.ordering import first_largest, sort_keys, sorted_rows


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", [(3, 7), (20_000, 1), (700, 31), (1, 20_001), (2, 33_000), (0, 33_000)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.bfloat16, torch.float32, torch.float64])
def test_rows_of_any_bits_sort_stably(shape, dtype):
    values = torch.randint(-128, 128, (999 * dtype.itemsize,), dtype=torch.int8).view(dtype)
    x = values[torch.randint(999, shape[::-1])].T
    for descending in (False, True):
        keys, expected = sort_keys(x, descending), x.argsort(dim=1, stable=True, descending=descending)
        torch.testing.assert_close(sorted_rows(keys), (keys.gather(1, expected), expected))


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("shape", "k"), [((3, 7), 7), ((700, 31), 4), ((20_001,), 50), ((5, 7, 600), 1), ((40, 600), 400)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_the_first_of_the_largest_keys(shape, k, dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, -1, 0, *range(90), limits.max], dtype=dtype)
    keys = values[torch.randint(len(values), shape[::-1])].permute(*reversed(range(len(shape))))
    before = keys.clone()
    assert torch.equal(first_largest(keys, k), keys.argsort(dim=-1, stable=True, descending=True)[..., :k])
    assert torch.equal(keys, before)
