from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import ONE_OF_EACH_MECHANISM, exhaustive_except, leaf, may_gather, on
from torch.distributed.tensor import DTensor

import meshfold
from meshfold import across, ops
from meshfold.tools import samples
from meshfold.tools.bench.race import tensors_of
from meshfold.tools.meter import Meter

LENGTHS = {"equal": None, "unequal": [2, 9, 1], "zero": [0, 5, 7], "all on one": [0, 12, 0]}


@pytest.fixture
def ranks(_threads):
    """With meshfold off."""
    return _threads


def piece(x, dim, rank, lengths):
    if dim is None:
        return x
    return x.split(lengths, dim)[rank] if lengths else x.chunk(3, dim)[rank]


def with_gradients(results, leaves, weights):
    total = sum((x * w).sum().real for x, w in zip(results, weights, strict=True) if x.requires_grad)
    is_recorded = isinstance(total, torch.Tensor)
    return [*results, *(torch.autograd.grad(total, leaves, materialize_grads=True) if is_recorded else ())]


def check(ranks, function, args, dims, lengths, result_dims=None, mesh=(3,)):
    """Compare with one process, and give the bytes that a rank sent. Without `result_dims`, the shapes tell them."""
    expected = tensors_of(function(*(wholes := [x.detach().clone().requires_grad_(x.requires_grad) for x in args])))
    weights = [torch.randn(x.shape, dtype=torch.float64) for x in expected]
    gradient_dims = [dim for x, dim in zip(args, dims, strict=True) if x.requires_grad]
    expected = with_gradients(expected, [x for x in wholes if x.requires_grad], weights)

    def job(mesh):
        group = mesh.get_group(mesh.ndim - 1)
        own = partial(piece, rank=group.rank(), lengths=lengths)
        pieces = [own(x.detach(), d).clone().requires_grad_(x.requires_grad) for x, d in zip(args, dims, strict=True)]
        with Meter() as meter:
            results = tensors_of(across(group, function, dims, lengths=lengths)(*pieces))
            split = result_dims or [
                next((d for d in range(x.ndim) if x.shape[d] != whole.shape[d]), None)
                for x, whole in zip(results, expected, strict=False)
            ]
            found = with_gradients(results, [x for x in pieces if x.requires_grad], map(own, weights, split))
        assert all(type(x) is torch.Tensor for x in found)
        wanted = [*map(own, expected, [*split, *gradient_dims])]
        torch.testing.assert_close(found, wanted, equal_nan=True)
        return meter.sent

    return max(on(ranks, mesh, job))


@meshfold.fuse
def entropy(x, w):
    return -((log_p := (x @ w.T).log_softmax(-1)).exp() * log_p).sum(-1)


def labels():
    return torch.tensor([11, 0, -100, 4, 5])


CASES = {
    "loss": lambda: (F.cross_entropy, [leaf(5, 12), labels()], (-1, None), [None]),
    "smoothed loss": lambda: (
        partial(F.cross_entropy, label_smoothing=0.1, reduction="none"),
        [leaf(5, 12), labels(), torch.rand(12).double()],
        (1, None, 0),
        [None],
    ),
    "loss of split tokens": lambda: (F.cross_entropy, [leaf(12, 5), torch.arange(12) % 5], (0, 0), [None]),
    "divergence": lambda: (
        lambda a, b: F.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean"),
        [leaf(5, 12), leaf(5, 12)],
        (1, 1),
        [None],
    ),
    "softmax": lambda: (partial(torch.softmax, dim=1), [leaf(5, 12)], (1,), [1]),
    "argmax": lambda: (partial(torch.argmax, dim=1), [leaf(5, 12).sign()], (1,), [None]),
    "several results": lambda: (
        lambda x: {"top": x.topk(3), "sums": x.cumsum(1).T},
        [leaf(5, 12)],
        (1,),
        [None, None, 0],
    ),
    "a whole operand": lambda: (lambda x, w: F.layer_norm(x, [12], w), [leaf(5, 12), leaf(12)], (1, None), [1]),
    "a gather": lambda: (lambda x: torch.as_strided_scatter(x, x[0, :2] * 2, [2], [3]), [leaf(5, 12)], (1,), [1]),
    "plain tensors in a derivative": lambda: (torch.linalg.vander, [leaf(2, 12) / 2], (1,), [1]),
    "a shorter dim": lambda: (lambda x: x[:, 1:], [leaf(5, 12)], (1,), [None]),
    "attention": lambda: (
        partial(F.scaled_dot_product_attention, is_causal=True),
        [leaf(2, 3, 12, 4) for _ in range(3)],
        (2, 2, 2),
        [2],
    ),
    "decoding": lambda: (
        F.scaled_dot_product_attention,
        [leaf(2, 3, 1, 4), leaf(2, 3, 12, 4), leaf(2, 3, 12, 4)],
        (None, 2, 2),
        [None],
    ),
    "fused matmul": lambda: (entropy, [leaf(5, 4), leaf(12, 4)], (None, 0), [None]),
    "linear loss": lambda: (ops.linear_cross_entropy, [leaf(5, 4), leaf(12, 4), labels()], (None, 0, None), [None]),
    "row-parallel": lambda: (lambda x, w: F.gelu(F.linear(x, w)), [leaf(5, 12), leaf(4, 12)], (1, 1), [None]),
    "embedding": lambda: (F.embedding, [labels().clamp(min=0), leaf(12, 4)], (None, 0), [None]),
}


@may_gather
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_one_process(ranks, case, lengths):
    function, args, dims, result_dims = CASES[case]()
    check(ranks, function, args, dims, LENGTHS[lengths], result_dims)


@pytest.mark.parametrize("case", ["loss", "softmax", "argmax", "attention", "fused matmul"])
def test_on_subgroups_with_meshfold_on(ranks, case):
    function, args, dims, result_dims = CASES[case]()
    with meshfold.enabled():
        check(ranks, function, args, dims, LENGTHS["zero"], result_dims, mesh=(2, 3))


def test_on_real_processes_with_a_gradient_that_comes_after_disable(gloo):
    x, y = leaf(5, 12), labels()

    def job(mesh):
        own = piece(x.detach(), 1, mesh.get_local_rank(), [0, 5, 7]).clone().requires_grad_()
        loss = across(mesh.get_group(), lambda x: F.cross_entropy(x.cumsum(1) * 2, y), [1], lengths=[0, 5, 7])(own)
        meshfold.disable()
        return torch.autograd.grad(loss, own)[0]

    (wanted,) = torch.autograd.grad(F.cross_entropy(x.cumsum(1) * 2, y), x)
    torch.testing.assert_close(torch.cat(on(gloo, (3,), job), 1), wanted)


@pytest.mark.parametrize("lengths", [None, [3000, 0, 6000]])
def test_only_numbers_for_each_row_are_sent(ranks, lengths):
    assert check(ranks, F.cross_entropy, [leaf(5, 9000), labels()], (1, None), lengths) < 500


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(samples.CALLS, *ONE_OF_EACH_MECHANISM))
def test_every_op_on_lengths_that_dtensor_cannot_state(ranks, name):
    trial = samples.sample(name)[0]
    args = trial.with_gradients().tensors
    for dim, length in enumerate(args[0].shape):
        if length > 1:
            check(ranks, trial.function, args, [dim] + [None] * (len(args) - 1), [0, 1, length - 1])


def test_second_derivatives(ranks):
    def twice(function, x):
        (first,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(first.sin().sum(), x)[0]

    x, function = leaf(5, 12), partial(F.cross_entropy, target=labels())

    def job(mesh):
        own = piece(x.detach(), 1, mesh.get_local_rank(), [2, 9, 1]).clone().requires_grad_()
        return twice(across(mesh.get_group(), function, [1], lengths=[2, 9, 1]), own)

    torch.testing.assert_close(torch.cat(on(ranks, (3,), job), 1), twice(function, x))


def test_a_write_lands_in_the_callers_piece(ranks):
    x = torch.randn(2, 12)

    def job(mesh):
        own = piece(x, 1, mesh.get_local_rank(), [2, 9, 1]).T.contiguous().T
        across(mesh.get_group(), lambda x: x.cumsum_(1), [1], lengths=[2, 9, 1])(own)
        return own

    torch.testing.assert_close(torch.cat(on(ranks, (3,), job), 1), x.cumsum(1))


@pytest.mark.parametrize(
    ("error", "match", "shapes", "dim", "lengths"),
    [
        (ValueError, r"needs lengths=\[4, 4, 3\]", [(2, 4), (2, 4), (2, 3)], 1, [None] * 3),
        (ValueError, r"have the lengths \[4, 4, 3\]", [(2, 4), (2, 4), (2, 3)], 1, [[4, 4, 4]] * 3),
        (ValueError, "other sizes", [(2, 4), (3, 4), (2, 4)], 1, [None] * 3),
        (ValueError, "lengths", [(2, 4)] * 3, 1, [[4, 4, 4], [4, 4, 4], [5, 3, 4]]),
        (ValueError, "each of 3 ranks", [(2, 4)] * 3, 1, [[4, 4]] * 3),
        (ValueError, "at least 0", [(2, 4)] * 3, 1, [[4, 4, -1]] * 3),
        (IndexError, "some rank lacks", [(2, 4), (2, 4), (8,)], 1, [None] * 3),
    ],
)
def test_what_contradicts_the_tensors_fails_on_every_rank(ranks, error, match, shapes, dim, lengths):
    def job(mesh):
        group, rank = mesh.get_group(), mesh.get_local_rank()
        across(group, torch.sum, [1])(torch.ones(2, 4))  # so that some ranks have seen their call before
        with pytest.raises(error, match=match):
            across(group, torch.sum, [dim], lengths=lengths[rank])(torch.ones(shapes[rank]))
        return across(group, torch.sum, [1])(torch.ones(2, 4)).item()

    assert on(ranks, (3,), job) == [24] * 3


def test_bad_calls(ranks):
    def job(mesh):
        group, x = mesh.get_group(), torch.ones(5, 4)
        with pytest.raises(TypeError, match="2 dims"):
            across(group, F.cross_entropy, [1, None])(x)
        with pytest.raises(TypeError, match="plain tensors"):
            across(group, torch.sum, [1])(DTensor.from_local(x, mesh))
        with pytest.raises(ValueError, match="this rank is in"):
            across(dist.GroupMember.NON_GROUP_MEMBER, torch.sum, [1])
        with pytest.raises(IndexError, match="Target 12"):
            across(group, F.cross_entropy, [1, None])(x, labels().clamp(min=0) + 1)

    on(ranks, (3,), job)


def test_it_leaves_meshfold_off(ranks):
    check(ranks, torch.sum, [leaf(12)], [0], None)

    def job(mesh):
        with pytest.raises(RuntimeError, match="mixed"):
            DTensor.from_local(torch.ones(2), mesh) + torch.ones(2)

    on(ranks, (3,), job)
    assert "__torch_function__" not in vars(DTensor) or "meshfold" not in DTensor.__torch_function__.__module__
