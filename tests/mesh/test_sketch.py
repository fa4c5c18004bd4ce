"""A sketch shows one changed element, and lets rounding pass."""

import pytest
import torch

from meshfold.mesh.comm.agreement.sketch import sketch_of

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
SIZES = [1, 7, 4093, 5000, 300_000]


def differ(a, b):
    first, second = sketch_of(a), sketch_of(b)
    return bool(first.differs(first.values, second.values))


@pytest.fixture(params=["host", "accelerator"])
def path(request):
    if request.param == "accelerator":
        request.getfixturevalue("as_on_an_accelerator")
    return request.param


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("level", [0, 1])
def test_rounding_passes_and_other_draws_do_not(path, dtype, size, level):
    x = (torch.randn(size) + level).to(dtype)
    for toward in (torch.randn(size).to(dtype) * 1e3, x * 2):
        assert not differ(x, torch.nextafter(x, toward))
    assert differ(x, (torch.randn(size) + level + 2 * (size < 10)).to(dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.int64, torch.uint8])
@pytest.mark.parametrize("size", SIZES)
def test_one_element_shows(path, dtype, size):
    x = torch.randn(size).to(dtype) if dtype.is_floating_point or dtype.is_complex else torch.ones(size, dtype=dtype)
    is_coarse = path == "accelerator" or dtype.itemsize == 2
    for place in {0, size // 2, size - 1}:
        changed = x.clone()
        changed[place] += 8 if is_coarse or not dtype.is_floating_point else 0.01
        assert differ(x, changed)


@pytest.mark.parametrize("dtype", [torch.bool, *FLOATS])
@pytest.mark.parametrize("blocked", ["min", "inf"])
@pytest.mark.parametrize("length", [16, 600])
def test_masks_with_other_padding_differ(dtype, blocked, length):
    def mask(kept):
        seen = torch.ones(length, length, dtype=torch.bool).tril() & (torch.arange(length) < kept)
        if dtype == torch.bool:
            return seen
        value = torch.finfo(dtype).min if blocked == "min" else -torch.inf
        return torch.zeros(length, length, dtype=dtype).masked_fill(~seen, value)

    assert differ(mask(length), mask(length - 1))
    assert not differ(mask(length - 1), mask(length - 1))


@pytest.mark.parametrize("shape", [(4, 8), (4, 2048), (1024, 1024)])
def test_a_shuffled_batch_differs(shape):
    x = torch.randint(100, shape)
    assert differ(x, x.roll(1, 0))


def test_any_kind_of_tensor_has_a_sketch():
    x = torch.randn(6, 9)
    for make in (
        lambda x: x.T,
        lambda x: x[:, ::2],
        lambda x: x.expand(3, 6, 9),
        lambda x: x.to_sparse(),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.to(torch.float8_e4m3fn),
    ):
        assert differ(make(x), make(x + 1)) and not differ(make(x), make(x.clone()))


def test_a_large_tensor_is_read_once_for_each_version():
    x = torch.randn(300_000)
    first = sketch_of(x)
    assert sketch_of(x) is first and first.values.nbytes < x.nbytes / 60
    assert sketch_of(x.add_(1)) is not first
