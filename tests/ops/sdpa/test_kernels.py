"""What must not depend on the kernel, the plan or grad mode: extreme numbers, and dropout's mask."""

from contextlib import nullcontext
from functools import partial

import cuda_kernels
import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, R, S, on
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.ops.sdpa import planning, tiles
from meshfold.tools.shards import distribute

attend = F.scaled_dot_product_attention
BACKENDS = {
    "cpu": [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH],
    "plain ops": [SDPBackend.MATH],
    "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    "hopper": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
}
RING, FOLD = (S(2), S(2), S(2), R), (R, S(2), S(2), R)


@pytest.fixture
def backends(request, monkeypatch):
    """The kernels of that name, with stand-ins for CUDA's. Gives the argument of `sdpa_kernel`."""
    if request.param not in ("cpu", "plain ops"):
        request.getfixturevalue("as_on_an_accelerator")
        cuda_kernels.install(monkeypatch)
    return BACKENDS[request.param]


def with_kernels(*names):
    return pytest.mark.parametrize("backends", names, indirect=True)


def qkv(length=12, heads=1):
    return [torch.rand(1, 2 * heads, length, 8) + 0.1, *torch.randn(2, 1, heads, length, 8)]


def with_gradients(call, tensors):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    y = call(*leaves)
    return [y.detach(), *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], torch.ones_like(y))]


def compare(ranks, backends, tensors, placements, **options):
    """With PyTorch's plain form in one process. NaN and infinities must be in the same places."""
    call = partial(attend, enable_gqa=True, **options)
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(call, tensors)

    def job(mesh):
        placed = [distribute(x, mesh, [each]) for x, each in zip(tensors, placements, strict=False)]
        return [x.full_tensor() for x in with_gradients(call, placed)]

    with sdpa_kernel(backends):
        found = on(ranks, (4,), job)[0]
    return found, expected


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


@with_kernels("cpu", "plain ops", "efficient")
@pytest.mark.parametrize("low", [torch.finfo().min, -3e30, -1e9])
def test_a_bias_of_a_huge_number(ranks, backends, low):
    bias = torch.randn(1, 1, 12, 12)
    bias[..., 8:] = low  # padding, which takes a whole shard
    bias[:, :, 1] = low  # this query averages all values
    bias[:, :, 2] = torch.tensor([low, low / 2, -INF] * 3 + [low] * 3)  # and this one three of them
    for placements in (RING, FOLD):
        assert_alike(*compare(ranks, backends, [*qkv(), bias], placements))


def infinite_shard(query, key, value):
    key[:, :, 3:6] = -INF


def infinite_keys(query, key, value):
    key[:] = -INF


def overflowing_scores(query, key, value):
    query *= 1e20
    key *= 1e-20
    key[:, :, 3:6] = -1e20


def zeros_beside_infinite_keys(query, key, value):
    """A kernel gives these shards the same output and log-sum-exp, and yet the first has weight."""
    key[:, :, :6] = -INF
    key[:, :, 0] = value[:, :, 0] = 0


def infinite_value(query, key, value):
    value[:, :, 4, 0], value[:, :, 10, 1] = INF, -INF


def infinite_score(query, key, value):
    key[:, :, 4, 0] = INF


def not_a_number(query, key, value):
    query[:, 0, 7, 0] = NAN


@with_kernels("cpu", "plain ops", "flash", "efficient")
@pytest.mark.parametrize(
    "spoil",
    [infinite_shard, infinite_keys, overflowing_scores, zeros_beside_infinite_keys, infinite_value, infinite_score],
)
def test_infinities(ranks, backends, spoil):
    spoil(*(tensors := qkv()))
    for placements, masks in ((RING, []), (FOLD, []), (RING, [torch.arange(12)[None] != 3])):
        found, expected = compare(ranks, backends, tensors + masks, placements)
        if spoil is overflowing_scores:
            found[2], expected[2], found[1], expected[1] = found[2] / 1e20, expected[2] / 1e20, 0, 0
        # PyTorch's own kernels differ in which gradients are NaN where the output is not finite.
        count = None if expected[0].isfinite().all() else 1
        assert_alike(found[:count], expected[:count])


@with_kernels("cpu", "plain ops", "flash", "efficient")
def test_a_causal_call_with_an_infinite_shard(ranks, backends):
    infinite_shard(*(tensors := qkv()))
    found, expected = compare(ranks, backends, tensors, RING, is_causal=True)
    assert_alike([found[0], *found[2:]], [expected[0], *expected[2:]])  # a query's gradient is 0 times inf


@with_kernels("plain ops", "flash", "efficient")
def test_nan_spoils_its_own_row_alone(ranks, backends):
    not_a_number(*(tensors := qkv()))
    for placements in (RING, FOLD):
        assert_alike(*compare(ranks, backends, tensors, placements))


def test_a_finite_key_of_zeros_between_infinite_ones(ranks):
    query, key, value = qkv()
    key[:, :, :3] = -INF
    key[:, :, 1] = value[:, :, 1] = 0
    assert_alike(*compare(ranks, BACKENDS["cpu"], [query, key, value], RING))


def test_autocast_narrows_the_mask_too(ranks):
    mask = torch.zeros(12, 12).index_fill(0, torch.tensor(1), torch.finfo().min)  # which is -inf in bfloat16
    call, tensors = torch.autocast("cpu", torch.bfloat16)(attend), [*(x[:, :1] for x in qkv()), mask]

    def job(mesh):
        with torch.autocast("cpu", torch.bfloat16):
            return attend(*(distribute(x, mesh, [each]) for x, each in zip(tensors, RING, strict=True))).full_tensor()

    torch.testing.assert_close(on(ranks, (4,), job)[0], call(*tensors), atol=0.02, rtol=0.02)


@with_kernels("cudnn", "efficient")
def test_a_single_fused_backend_may_be_asked_for(ranks, backends):
    assert_alike(*compare(ranks, backends, qkv(), RING, is_causal=True))
    kernel = "cudnn" if backends == BACKENDS["cudnn"] else "efficient"
    assert set(cuda_kernels.calls) == {kernel, f"{kernel} backward"}


@with_kernels("cudnn")
def test_tiles_that_cudnn_refuses_take_another_kernel(ranks, backends):
    query, key, value = qkv(7)  # The last shard has one key, and one head leaves no way but the ring.
    assert_alike(*compare(ranks, backends, [query[:, :1], key, value], RING))
    assert {"cudnn backward", "flash backward"} <= set(cuda_kernels.calls)
    infinite_shard(*(tensors := qkv()))
    assert_alike(*compare(ranks, backends, tensors, RING))


@with_kernels("hopper")
@pytest.mark.parametrize(
    ("causal", "window", "size"), [(True, 5, None), (False, 3, None), (True, None, 4), (False, 2, 5)]
)
def test_windows_and_documents_need_no_mask_on_flash(ranks, backends, causal, window, size):
    tensors, places = qkv(40), torch.arange(40)
    distance, ids = places[:, None] - places, places // (size or 40)
    mask = (distance.abs() < (window or 40)) & ((distance >= 0) | (not causal)) & (ids[:, None] == ids)
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(partial(attend, attn_mask=mask, enable_gqa=True), tensors)

    def job(mesh):
        call = partial(meshfold.ops.attention, causal=causal, window=window, document_ids=size and ids[None])
        return [x.full_tensor() for x in with_gradients(call, [distribute(x, mesh, [S(2)]) for x in tensors])]

    with sdpa_kernel(backends):
        assert_alike(on(ranks, (2,), job)[0], expected)
    assert ("flash with documents" if size else "flash with a window") in cuda_kernels.calls
    assert "cudnn" not in cuda_kernels.calls
    assert "efficient" not in cuda_kernels.calls or not causal


def is_linear_in_values(y, value):
    """It holds only if the backward drops the weights that the forward did."""
    return torch.isclose((value.full_tensor() * value.grad.full_tensor()).sum(), y.full_tensor().sum(), rtol=1e-4)


@with_kernels("flash")
@pytest.mark.parametrize("forward", ["plain ops", "efficient", "flash"])
def test_the_backward_takes_the_kernel_of_the_forward(ranks, backends, forward):
    tensors, made = qkv(), {}

    def first(mesh):
        placed = [distribute(x, mesh, [S(2)]).requires_grad_() for x in tensors]
        made[mesh.get_rank()] = attend(*placed, dropout_p=0.3, enable_gqa=True), placed[2]

    def second(mesh):
        made[mesh.get_rank()][0].sum().backward()
        return is_linear_in_values(*made[mesh.get_rank()])

    with sdpa_kernel(BACKENDS[forward]):
        on(ranks, (4,), first)
    with sdpa_kernel(SDPBackend.MATH) if forward == "flash" else nullcontext():
        assert all(on(ranks, (4,), second))
    assert set(cuda_kernels.calls) == (set() if forward == "plain ops" else {forward, f"{forward} backward"})


@pytest.fixture
def one_seed(monkeypatch):
    """Threaded ranks share a generator."""
    monkeypatch.setattr("meshfold.ops.sdpa.dropout.noise.shared_seed", lambda generator, group: 7)


def test_the_mask_of_dropout_is_the_same_for_every_plan(ranks, one_seed, monkeypatch):
    query, key = torch.zeros(2, 2, 4, 48, 8)
    tensors = query, key, torch.eye(48).expand(2, 4, -1, -1)

    def kept(mesh_shape, *placements):
        def job(mesh):
            placed = (distribute(x, mesh, placements[min(n, 1)]) for n, x in enumerate(tensors))
            return attend(*placed, dropout_p=0.25).full_tensor() != 0

        return on(ranks, mesh_shape, job)[0]

    first = kept((3,), [S(1)], [S(1)])
    monkeypatch.setattr(tiles, "_ELEMENTS", (1000, 1000))
    assert torch.equal(first, kept((4,), [S(2)], [S(2)])) and torch.equal(first, kept((2,), [R], [S(2)]))
    assert torch.equal(first, kept((2, 3), [S(0), S(2)], [S(0), R]))
    centered = first.double() - 0.75
    assert centered.mean().abs() < 0.01
    for dim in range(4):
        assert (centered * centered.roll(1, dim)).mean().abs() < 0.01
    assert (centered * centered.mT).mean().abs() < 0.01


@with_kernels("cpu", "flash")
@pytest.mark.parametrize("has_bias", [False, True])
def test_dropout_under_a_reentrant_checkpoint(ranks, backends, one_seed, monkeypatch, has_bias):
    """The first pass has no gradients, and in it the bias needs none."""
    monkeypatch.setattr(tiles, "_ELEMENTS", (1 << 12, 1 << 12))
    monkeypatch.setattr(planning, "BYTES_A_FLOP_TO_HELP", 0)
    plans, cheapest = set(), planning.Planner.cheapest
    monkeypatch.setattr(planning.Planner, "cheapest", lambda self: plans.add((way := cheapest(self)).plan.roles) or way)
    tensors = [*torch.randn(3, 1, 4, 256, 16), torch.randn(1, 256)]

    def block(query, key, value, bias):
        return attend(query, key, value, bias * 2 if has_bias else None, dropout_p=0.2, is_causal=not has_bias)

    def job(mesh):
        placed = [distribute(x, mesh, [each]).requires_grad_() for x, each in zip(tensors, RING, strict=True)]
        y = checkpoint(block, *placed, use_reentrant=True, preserve_rng_state=False)
        y.sum().backward()
        return is_linear_in_values(y, placed[2])

    with sdpa_kernel(backends):
        assert all(on(ranks, (4,), job)) and len(plans) == 1


@with_kernels("flash")
def test_all_ranks_refuse_to_differentiate_a_fused_dropout_twice(ranks, backends):
    tensors = qkv(3)  # the last rank has no tiles

    def job(mesh):
        placed = [distribute(x, mesh, [S(2)]).requires_grad_() for x in tensors]
        with pytest.raises(RuntimeError, match="cannot be differentiated again"):
            torch.autograd.grad(attend(*placed, dropout_p=0.5).sum(), placed, create_graph=True)

    on(ranks, (4,), job)
