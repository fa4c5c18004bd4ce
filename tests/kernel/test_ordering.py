"""Sorting rows by their keys, against PyTorch's stable sort."""

import pytest
import torch

from meshfold.kernel.ordering import sort_keys, sorted_rows


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", [(3, 7), (20_000, 1), (700, 31), (1, 20_001), (2, 33_000), (0, 33_000)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.bfloat16, torch.float32, torch.float64])
def test_rows_of_any_bits_sort_stably(shape, dtype):
    values = torch.randint(-128, 128, (999 * dtype.itemsize,), dtype=torch.int8).view(dtype)
    x = values[torch.randint(999, shape[::-1])].T
    for descending in (False, True):
        keys, expected = sort_keys(x, descending), x.argsort(dim=1, stable=True, descending=descending)
        torch.testing.assert_close(sorted_rows(keys), (keys.gather(1, expected), expected))
