"""Inputs that stock DTensor gets wrong, or on which it hangs or raises."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, P, R, S, agree, collectives, leaf, placements_of, sent
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

import meshfold

TIE = torch.tensor([[0.0, 0, 0, 1], [1, 0, 0, 0]])
LOGITS = torch.linspace(-3, 3, 8 * 7).view(8, 7).sin().requires_grad_()
LABELS = torch.tensor([-100, -100, -100, 1, 6, 0, 3, 3])
WEIGHTS = torch.arange(1.0, 8)
IMAGES = torch.linspace(-3, 3, 4 * 3 * 4 * 4).view(4, 3, 4, 4).sin().requires_grad_()

FAULTS = {
    "empty_shard_argmax": (lambda x: x.argmax(0), [(torch.arange(5.0), S(0))]),
    "empty_shard_max": (torch.max, [(-torch.arange(1.0, 6), S(0))]),
    "empty_shard_inf_norm": (lambda x: torch.linalg.vector_norm(x, INF), [(torch.arange(5.0), S(0))]),
    "pending_norm_read": (lambda x: torch.linalg.vector_norm(x).item(), [(torch.arange(8.0), S(0))]),
    "partial_through_nansum": (torch.nansum, [(torch.tensor([1, NAN, 3]), P)]),
    "partial_through_powsum": (lambda x: torch.linalg._powsum(x, 2), [(torch.arange(8.0), P)]),
    "histc_with_other_bins": (lambda x: (torch.histc(x, 3), torch.histc(x, 5)), [(torch.arange(8.0), S(0))]),
    "backward_of_prod": (lambda x: x.prod(1), [(LOGITS, S(1))]),
    "running_statistics": (
        lambda x, mean, var: F.batch_norm(x, mean, var, training=True),
        [(LOGITS, S(1)), (torch.zeros(7), R), (torch.ones(7), R)],
    ),
    "empty_shard_pooling": (lambda x: F.max_pool2d(x, 2), [(IMAGES, S(1))]),
    "partial_through_integer_pooling": (lambda x: F.avg_pool2d(x, 2), [((IMAGES[0] * 9).long(), P)]),
    "positional_chunk": (lambda x: torch.chunk(x, 2, 0), [(LOGITS, S(1))]),
    "write_to_a_chunk": (lambda x: x.chunk(2)[0].zero_(), [(LOGITS.detach(), S(0))]),
    "cos_and_sin_of_lower_rank": (meshfold.ops.rotary_mul, [(IMAGES, S(2)), (IMAGES[0, 0], S(0)), (IMAGES[1, 1], R)]),
    "spatial_conv": (
        lambda x, w: F.conv2d(x, w, padding=1),
        [(torch.arange(32.0).view(1, 1, 8, 4), S(2)), (torch.ones(1, 1, 3, 3), R)],
    ),
    "both_conv_operands_sharded": (F.conv2d, [(IMAGES, S(0)), (IMAGES[:, :, :2, :2], S(0))]),
    "depthwise_conv": (lambda x, w: F.conv2d(x, w, groups=3), [(IMAGES, S(1)), (IMAGES[:3, :1, :2, :2], S(0))]),
    "uneven_repeat": (lambda x: x.repeat_interleave(2, 0), [(torch.arange(6.0), S(0))]),
    "unused_chunk": (lambda x: (x.chunk(2, 0)[0], x.chunk(2, 1)[1]), [(LOGITS, S(1))]),
    "kl_div_of_unequal_parts": (lambda x, y: F.kl_div(x, y, reduction="batchmean"), [(LOGITS, S(1)), (WEIGHTS, R)]),
    "write_to_a_slice": (lambda x: x[:, 10:].fill_(7), [(torch.zeros(2, 16), S(1))]),
    "mse_of_unequal_parts": (F.mse_loss, [(LOGITS, S(1)), (LOGITS.detach().cos(), S(1))]),
    "tie_order": (torch.argmax, [(TIE, S(1))]),
    "strided_layout": (lambda x: x.flatten().argmax(0), [(TIE, S(1))]),
    "nan_on_one_rank": (torch.amax, [(torch.tensor([1, 2, 3, 4, 5, NAN, 7, 8]), S(0))]),
    "low_precision_sum": (torch.sum, [(torch.tensor([6e4, 6e4, -6e4, -6e4] * 2).half(), S(0))]),
    "pending_sum_clamped": (lambda x: x.sum().clamp_(max=2), [(torch.arange(8.0), S(0))]),
    "pending_sum_read": (lambda x: x.sum().item(), [(torch.arange(8.0), S(0))]),
    "partial_through_a_cast": (lambda x: x.sum(dtype=torch.int64), [(torch.arange(8.0) + 0.75, P)]),
    "topk_with_another_k": (lambda x: (x.topk(1), x.topk(3)), [(LOGITS, S(1))]),
    "keyword_keepdim": (lambda x: (x.logsumexp(0), x.logsumexp(0, keepdim=True)), [(LOGITS, S(1))]),
    "ignored_labels": (F.cross_entropy, [(LOGITS, S(0)), (LABELS, S(0))]),
    "class_weights": (F.cross_entropy, [(LOGITS, S(0)), (LABELS, S(0)), (WEIGHTS, R)]),
    "unused_output": (lambda x: torch.std_mean(x, 1)[0], [(LOGITS, S(1))]),
    "plain_labels_and_weights": (F.cross_entropy, [(LOGITS, S(1)), (LABELS, None), (WEIGHTS, None)]),
    "plain_labels_sharded_batch": (F.nll_loss, [(LOGITS, S(0)), (LABELS, None), (WEIGHTS, None)]),
    "plain_soft_targets": (F.cross_entropy, [(LOGITS, S(1)), (LOGITS.detach().softmax(1).requires_grad_(), None)]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault(gloo, name):
    call, placed = FAULTS[name]
    assert sent(agree(gloo, call, *placed, slack=0.1)) < 5000


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
def test_solve_with_batch_dims_that_only_look_aligned(ranks):
    agree(ranks, torch.linalg.solve, (leaf(4, 4, 4), S(0)), (leaf(4, 4, 4, 2), S(0)))


def test_tie_order_on_nested_shards(gloo):
    assert collectives(agree(gloo, torch.argmax, (TIE, S(0)), mesh=(2, 2))) == 2


def test_nan_in_a_pending_maximum(gloo):
    def job(mesh):
        local = torch.tensor([NAN if mesh.get_rank() == 2 else 1.0, mesh.get_rank()])
        return (
            DTensor.from_local(local, mesh, [torch.distributed.tensor.Partial("max")]).unsqueeze(0).amax(0).to_local()
        )

    for result in gloo.run((4,), job):
        torch.testing.assert_close(result, torch.tensor([NAN, 3.0]), equal_nan=True)


UNDER_LOSS_PARALLEL = {
    "entropy": lambda x, y: -(x.softmax(1) * x.log_softmax(1)).sum(1).mean(),
    "kl": lambda x, y: ((x.detach() * 2).softmax(1) * -x.log_softmax(1)).mean(),
    "smoothing": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
}


@pytest.mark.parametrize("name", UNDER_LOSS_PARALLEL)
@pytest.mark.parametrize(("mesh", "placements"), [((4,), [S(1)]), ((2, 2), [S(0), S(1)])])
def test_inside_and_after_loss_parallel(gloo, name, mesh, placements):
    def step(x, labels):
        x = x.requires_grad_()
        with loss_parallel():
            inside = UNDER_LOSS_PARALLEL[name](x, labels)
            (gradient,) = torch.autograd.grad(inside, x)
        return gradient, inside.detach(), UNDER_LOSS_PARALLEL[name](x, labels).detach()

    observed = agree(gloo, step, (leaf(8, 4001).detach(), placements), (LABELS, R), mesh=mesh)
    assert sent(observed) < 20_000
    assert placements_of(observed) == tuple(placements)


def test_a_recorded_write_by_a_mask_without_dims(ranks):
    def write(x):
        total = x.sum() * 1
        total[total > -100] = -1.0
        return total

    agree(ranks, write, (leaf(5), R))


def test_a_view_of_a_sum_whose_permuted_operand_was_moved(ranks):
    """The moved shard is row-major, and the result must still have the order that its global strides say."""

    def function(x, y):
        return (x.mT + y.mT).mT.view(4, 48)

    for placements in (S(0), S(1)), (S(1), S(0)):
        agree(ranks, function, *zip((leaf(4, 6, 8), leaf(4, 6, 8)), placements, strict=True), mesh=(2,), metered=False)
