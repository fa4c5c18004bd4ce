"""The laws that let a fold be cut anywhere."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import INF, NAN

from meshfold.folds import Best, Extreme, LogSumExp, Product, Sum, Surprise, TopK, Welford, merge_stacked
from meshfold.kernel.frontend.folding import fold_state

F64 = torch.float64
FINITE = st.integers(-12, 12).map(lambda n: n / 4)
ANY = FINITE | st.sampled_from([INF, -INF, NAN])


def positions(x):
    return torch.arange(len(x))


# fold, its second input, the values that it is defined on, and what PyTorch gives
FOLDS = {
    "sum": (Sum(F64), None, ANY, torch.sum),
    "product": (Product(F64), None, ANY, torch.prod),
    "max": (Extreme(F64, True), None, ANY, torch.amax),
    "min": (Extreme(F64, False), None, ANY, torch.amin),
    "welford": (Welford(F64), None, FINITE, lambda x: x.var(correction=0)),
    "logsumexp": (LogSumExp(F64), None, ANY, lambda x: x.logsumexp(0)),
    "surprise": (Surprise(F64), positions, ANY, lambda x: -(positions(x) * x.log_softmax(0)).sum()),
    "argmax": (Best(F64, True), positions, ANY, torch.argmax),
    "argmin": (Best(F64, False), positions, ANY, torch.argmin),
    "top": (TopK(F64, True, 2), positions, ANY, lambda x: x.sort(descending=True).values[:2]),
    "bottom": (TopK(F64, False, 2), positions, ANY, lambda x: x.sort().values[:2]),
}


def pieces(data, name):
    """A whole, and the states of three pieces of it, any of which may be empty."""
    fold, second, values, _ = FOLDS[name]
    x = torch.tensor(data.draw(st.lists(values, min_size=2, max_size=9)), dtype=F64)
    cuts = sorted(data.draw(st.tuples(*[st.integers(0, len(x))] * 2)))
    inputs = [x, second(x)] if second else [x]
    return x, [
        fold_state(fold, (0,), *piece) for piece in zip(*(each.tensor_split(cuts) for each in inputs), strict=True)
    ]


def assert_same(fold, left, right):
    torch.testing.assert_close(fold.finish(left), fold.finish(right), equal_nan=True)


@pytest.mark.parametrize("name", FOLDS)
@given(data=st.data())
def test_laws(name, data):
    fold, _, _, reference = FOLDS[name]
    x, (a, b, c) = pieces(data, name)
    whole, nothing = fold.merge(fold.merge(a, b), c), fold.empty((1,), x.device)
    assert_same(fold, whole, fold.merge(a, fold.merge(b, c)))
    assert_same(fold, whole, fold.merge(c, fold.merge(b, a)))
    assert_same(fold, whole, fold.merge(nothing, fold.merge(whole, nothing)))
    assert_same(fold, whole, merge_stacked(fold, tuple(map(torch.stack, zip(a, b, c, strict=True)))))
    torch.testing.assert_close(fold.finish(whole), reference(x).view(-1), equal_nan=True)
