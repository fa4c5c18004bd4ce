"""Fourier transforms."""

from functools import partial

import pytest
import torch
from support import (
    R,
    S,
    Strided,
    agree,
    collectives,
    exhaustive_except,
    fail_alike,
    leaf,
    may_gather,
    placements_of,
    sent,
    sweep,
)
from torch import fft

import meshfold

aten = torch.ops.aten
complex_leaf = partial(leaf, dtype=torch.complex128)

CASES = {
    "fft": (partial(fft.fft, n=6, dim=0, norm="ortho"), lambda: leaf(5, 3)),
    "rfft2": (fft.rfft2, lambda: leaf(2, 5, 4)),
    "irfft2": (partial(fft.irfft2, s=(4, 7)), lambda: complex_leaf(5, 3)),
    "hfftn": (partial(fft.hfftn, dim=(1, 0), norm="forward"), lambda: complex_leaf(4, 5)),
    "ihfftn": (partial(fft.ihfftn, s=(-1, 3)), lambda: leaf(5, 4)),
    "fftshift": (fft.fftshift, lambda: leaf(3, 5)),
    "ifftshift": (partial(fft.ifftshift, dim=1), lambda: leaf(3, 5)),
    "c2c": (lambda x: aten._fft_c2c(x, [0, 1], 2, False), lambda: complex_leaf(4, 5)),
    "r2c": (lambda x: aten._fft_r2c(x, [0], 1, False), lambda: leaf(5, 4)),
    "c2r": (lambda x: aten._fft_c2r(x, [0, 1], 0, 7), lambda: complex_leaf(5, 4)),
}


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(CASES, "fft", "rfft2", "hfftn", "fftshift", "c2r"))
def test_every_placement(ranks, name):
    function, build = CASES[name]
    sweep(ranks, function, build(), meshes=((4,), (2, 2)), most=4)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "ihfft", "irfft", "hfft"])
def test_a_lone_vector_stays_sharded(ranks, name):
    x = (leaf if name in ("rfft", "ihfft") else complex_leaf)(1, 23)
    for mesh, length in ((4,), 35), ((2, 2), 18):
        observed = agree(ranks, partial(getattr(fft, name), n=length), (x, S(1)), mesh=mesh)
        assert R not in placements_of(observed)


def test_second_derivatives_with_empty_shards(ranks):
    agree(ranks, lambda x: fft.irfft2(fft.rfft2(x)).square(), (leaf(3, 4), S(0)), order=2)


def test_traffic(ranks):
    x = complex_leaf(16, 16)
    assert sent(agree(ranks, fft.fft, (x, S(0)))) == sent(agree(ranks, fft.fft2, (x, R))) == 0
    observed = agree(ranks, fft.fft2, (x, S(0)))
    assert (collectives(observed), sent(observed), placements_of(observed)) == (1, 2 * x.nbytes * 3 // 4, (S(1),))
    assert sent(agree(ranks, fft.fft, (complex_leaf(256), S(0)))) == 3 * sent(observed)
    assert sent(agree(ranks, fft.fft2, (x, S(0)), mesh=(2, 2))) == 2 * x.nbytes


def test_uneven_and_strided_nested_shards_are_traded(ranks):
    agree(ranks, fft.rfft2, (leaf(7, 13), [Strided(0, 2), S(0)]), mesh=(2, 3))


def test_a_prime_length_is_a_reported_gather(ranks):
    with pytest.warns(meshfold.GatherWarning, match="no two factors"):
        agree(ranks, fft.fft, (leaf(13), S(0)))


def test_errors_reach_every_rank(ranks):
    fail_alike(ranks, RuntimeError, partial(fft.fft, n=0), (leaf(2, 3), S(0)))
    fail_alike(ranks, RuntimeError, partial(fft.fft2, dim=(0, 0)), (leaf(2, 3), S(0)))
