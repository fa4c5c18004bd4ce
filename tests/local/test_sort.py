"""Sorting rows by their keys, against PyTorch's stable sort."""

import pytest
import torch

from meshfold.kernel.targets.cpu import processor
from meshfold.local.sort import first_largest, sort_keys, sorted_rows


@pytest.fixture(params=[False, True], ids=["quick", "slow"])
def either_processor(request, monkeypatch):
    monkeypatch.setattr(processor, "partitions_slowly", lambda: request.param)


@pytest.mark.usefixtures("threads", "either_processor")
@pytest.mark.parametrize("shape", [(3, 7), (20_000, 1), (700, 31), (1, 20_001), (2, 33_000), (0, 33_000)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.bfloat16, torch.float32, torch.float64])
def test_rows_of_any_bits_sort_stably(shape, dtype):
    values = torch.randint(-128, 128, (999 * dtype.itemsize,), dtype=torch.int8).view(dtype)
    x = values[torch.randint(999, shape[::-1])].T
    for descending in (False, True):
        keys, expected = sort_keys(x, descending), x.argsort(dim=1, stable=True, descending=descending)
        torch.testing.assert_close(sorted_rows(keys), (keys.gather(1, expected), expected))


@pytest.mark.usefixtures("threads", "either_processor")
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


@pytest.mark.usefixtures("threads", "either_processor")
@pytest.mark.parametrize("shape", [(40, 600), (3, 36_000)], ids=str)
@pytest.mark.parametrize(("runs", "hint"), [(2, 2), (3, 3), (12, 12), (300, 2)])
def test_sorted_pieces_merge_stably_whatever_the_hint(shape, runs, hint):
    keys = torch.randint(-99, 99, shape, dtype=torch.int32).view(shape[0], runs, -1).sort().values.view(shape)
    torch.testing.assert_close(sorted_rows(keys, hint), tuple(keys.sort(stable=True)))


@pytest.mark.parametrize(
    ("identity", "expected"),
    [
        ("cpu family\t: 25\nflags\t\t: avx2 avx512f\nvendor_id\t: AuthenticAMD", True),
        ("cpu family\t: 25\nflags\t\t: avx2\nvendor_id\t: AuthenticAMD", False),
        ("cpu family\t: 26\nflags\t\t: avx2 avx512f\nvendor_id\t: AuthenticAMD", False),
        ("cpu family\t: 6\nflags\t\t: avx2 avx512f\nvendor_id\t: GenuineIntel", False),
        ("arm", False),
    ],
)
def test_only_zen_4_partitions_slowly(identity, expected, monkeypatch):
    monkeypatch.setattr(processor, "identity", lambda: identity)
    assert processor.partitions_slowly.__wrapped__() is expected
