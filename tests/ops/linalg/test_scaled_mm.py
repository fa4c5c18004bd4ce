"""Products of 8-bit floats."""

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, collectives, placements_of


def product(a, b, scale_a, scale_b, bias):
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.float32)


needs_row_scales = pytest.mark.skipif(torch.__version__ < (2, 13), reason="the CPU has no such kernel")


@pytest.mark.parametrize("by_row", [False, pytest.param(True, marks=needs_row_scales)])
@pytest.mark.parametrize(
    ("of_a", "of_b", "result", "count"), [(S(0), R, S(0), 0), (R, S(0), S(1), 0), (S(1), S(1), R, 1)]
)
def test_rows_and_columns_are_free_and_the_inner_dim_is_summed(ranks, by_row, of_a, of_b, result, count):
    scales = [torch.rand(shape) for shape in ([(5, 1), (1, 9)] if by_row else [(), ()])]
    placed = (torch.randn(5, 6), of_a), (torch.randn(9, 6), of_b), *((x, R) for x in (*scales, torch.randn(9)))
    seen = agree(ranks, product, *placed)
    assert (placements_of(seen), collectives(seen)) == ((result,), count)


@needs_row_scales
def test_the_public_spelling(ranks):
    def call(a, b, scale_a, scale_b):
        a, b, kind = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T, F.ScalingType.RowWise
        return F.scaled_mm(a, b, scale_a, kind, scale_b, kind)

    others = ((x, R) for x in (torch.randn(16, 16), torch.rand(9, 1), torch.rand(1, 16)))
    assert placements_of(agree(ranks, call, (torch.randn(9, 16), S(0)), *others)) == (S(0),)
