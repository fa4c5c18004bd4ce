"""A write between a forward and its backward raises where it does in one process, and otherwise changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, fail_alike, leaf, may_gather, on

from meshfold import ops
from meshfold._torch.saved import saving
from meshfold.tools import samples
from meshfold.tools.shards import distribute


def then_writing(function, place):
    """To the argument at `place`, or if that is negative, to a result."""

    def call(*tensors):
        tensors = [x.clone() for x in tensors]
        results = function(*tensors)
        written = tensors[place] if place >= 0 else results[place] if isinstance(results, tuple) else results
        written.mul_(2) if written.is_floating_point() else written.zero_()
        return results

    return call


def placed_sample(name, dim):
    trial = samples.sample(name)[0].with_gradients()
    return trial.function, [(x, R if n else S(dim)) for n, x in enumerate(trial.tensors)]


@may_gather
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("name", "place"),
    [
        *[(name, 0) for name in ("cross_entropy", "ops.cross_entropy", "l1_loss", "scatter", "linalg.inv")],
        *[("quantile", 0)] * (torch.__version__ < (2, 14)),  # PyTorch 2.16 saves its input.
        *[("scatter_add", 2), ("var_mean", -1), ("linalg.matrix_exp", -1)],
    ],
)
def test_what_pytorch_does_not_save_may_be_written_to(ranks, name, place, dim):
    function, placed = placed_sample(name, dim)
    agree(ranks, then_writing(function, place), *placed, mesh=(2,), order=2)


@pytest.mark.parametrize(
    ("name", "place"), [("cross_entropy", 1), ("scatter_reduce", -1), ("gather", 0), ("var", 0), ("masked_select", 0)]
)
def test_what_pytorch_saves_may_not(ranks, name, place):
    function, placed = placed_sample(name, 1)
    fail_alike(ranks, RuntimeError, then_writing(function, place), *placed, mesh=(2,))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("view", [lambda x: x.transpose(0, 1), lambda x: x[:, :2]], ids=["transposed", "sliced"])
def test_a_factor_that_pytorch_copies_because_of_its_strides(ranks, view, dim):
    placed = (leaf(3, 3, 4), S(dim)), (leaf(4), R)
    agree(ranks, then_writing(lambda x, row: view(x) @ row, 0), *placed)
    fail_alike(ranks, RuntimeError, then_writing(torch.matmul, 0), *placed)


def test_the_input_of_a_frozen_layer(ranks):
    agree(
        ranks,
        then_writing(lambda x, w: torch.einsum("ij,jk->ik", x, w), 0),
        (leaf(3, 8), S(1)),
        (leaf(8, 2).detach(), S(0)),
    )


@pytest.mark.parametrize(
    "function", [F.scaled_dot_product_attention, lambda x, w, _: F.conv2d(x, w[:, :, :3], padding=1)]
)
def test_what_autocast_has_copied(ranks, function):
    def cast(*tensors):
        with torch.autocast("cpu", torch.bfloat16):
            return function(*tensors)

    tensors = [leaf(1, 1, 8, 4, dtype=torch.float32) for _ in range(3)]
    agree(ranks, then_writing(cast, 0), (tensors[0], S(2)), *((x, R) for x in tensors[1:]))


def test_attentions_boolean_mask_but_not_its_output(ranks):
    placed = *((leaf(1, 1, 8, 4), S(2)) for _ in "qkv"), (torch.rand(8, 8) < 0.7, R)
    agree(ranks, then_writing(F.scaled_dot_product_attention, 3), *placed)
    fail_alike(ranks, RuntimeError, then_writing(F.scaled_dot_product_attention, -1), *placed)


@pytest.mark.parametrize("loss", [F.cross_entropy, ops.cross_entropy])
def test_logits_that_nobody_writes_to_are_not_copied(ranks, loss):
    logits, labels = torch.randn(8, 8192), torch.arange(8)

    def job(mesh):
        x = distribute(logits, mesh, [S(1)]).requires_grad_()
        before = x.to_local().data_ptr()
        result = loss(x, distribute(labels, mesh, [R]))
        result.backward(retain_graph=True)
        after = saving.address(x.to_local())
        with torch.no_grad():
            x.zero_()
        return before == after != saving.address(x.to_local())  # it was shared until the write

    assert all(on(ranks, (2,), job))


def test_memory_that_numpy_holds_does_not_move():
    x = torch.ones(4)
    array, kept = x.numpy(), saving.snapshot(x)
    x.zero_()
    assert not array.any() and kept.all()


def test_a_weight_that_was_kept_can_be_freed_and_gathered_again():
    weight = torch.ones(64)
    kept = saving.snapshot(weight, may_be_a_weight=True)
    for size in 0, kept.nbytes:  # as FSDP does
        weight.untyped_storage().resize_(size)
    assert weight.fill_(2).sum() == 2 * kept.sum() == 128
