import math
from contextlib import nullcontext
from functools import partial

import cuda_kernels
import pytest
import torch
import torch.nn.functional as F
from support import (
    INF,
    P,
    R,
    S,
    Strided,
    agree,
    as_if_large,
    collectives,
    exhaustive_except,
    fail_alike,
    leaf,
    may_gather,
    on,
    placements_of,
    sent,
    sweep,
)
from torch import nn
from torch.distributed.tensor import DTensor, distribute_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold._torch.attention import cuda as adapter
from meshfold.ops.sdpa import planning, tiles
from meshfold.tools.explain import explanation, steps
from meshfold.tools.meter import Listener
from meshfold.tools.shards import distribute

attend = F.scaled_dot_product_attention


@pytest.fixture
def small_tiles(monkeypatch):
    """So that short inputs are cut into many tiles, and idle ranks help."""
    monkeypatch.setattr(tiles, "_QUERIES", (2, 2))
    monkeypatch.setattr(tiles, "_ELEMENTS", (40, 40))
    monkeypatch.setattr(planning, "BYTES_A_FLOP_TO_HELP", 0)


def qkv(heads=2, shared=None, queries=7, keys=None, batch=(2,), values=4, dtype=torch.float64):
    shapes = (heads, queries, 4), (shared or heads, keys or queries, 4), (shared or heads, keys or queries, values)
    return [leaf(*batch, *shape, dtype=dtype) for shape in shapes]


def with_blind_rows(*shape):
    seen = torch.rand(shape) < 0.5
    seen[..., 0, :] = False
    return seen


CALLS = {
    "plain": lambda: (attend, *qkv()),
    "causal": lambda: (partial(attend, is_causal=True), *qkv(1, queries=13)),
    "causal, more keys": lambda: (partial(attend, is_causal=True), *qkv(queries=5, keys=9)),
    "causal, more queries": lambda: (partial(attend, is_causal=True, scale=2.0), *qkv(queries=9, keys=3)),
    "grouped": lambda: (partial(attend, enable_gqa=True, is_causal=True), *qkv(6, 2)),
    "grouped unlike": lambda: (partial(attend, enable_gqa=True), *qkv(6, 2)[:2], qkv(3)[2]),
    "one head of keys": lambda: (attend, *qkv(5, 1)),
    "boolean mask": lambda: (attend, *qkv(), with_blind_rows(2, 1, 7, 7)),
    "mask of rows": lambda: (attend, *qkv(), torch.rand(7, 1) < 0.5),
    "bias": lambda: (attend, *qkv(), leaf(2, 7, 7)),
    "bias of keys": lambda: (
        attend,
        *qkv(1),
        leaf(1, 7).detach().index_fill(1, torch.tensor(2), -INF).requires_grad_(),
    ),
    "wider values": lambda: (partial(attend, is_causal=True), *qkv(values=6)),
    "two dims": lambda: (attend, *(x[0].detach().requires_grad_() for x in qkv(batch=()))),
    "three dims": lambda: (partial(attend, is_causal=True), *qkv(3, batch=())),
    "five dims": lambda: (attend, *qkv(batch=(2, 3)), with_blind_rows(3, 1, 7, 7)),
    "broadcast batch": lambda: (attend, qkv(batch=(1,))[0], *qkv(batch=(3,))[1:]),
    "one query": lambda: (attend, *qkv(queries=1, keys=9)),
}


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(CALLS, "grouped", "boolean mask", "bias", "one query"))
def test_every_placement(ranks, small_tiles, name):
    sweep(ranks, *CALLS[name](), meshes=[(4,), (2, 2)], most=6)


@may_gather
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
def test_every_placement_on_every_mesh(ranks, small_tiles, name):
    sweep(ranks, *CALLS[name](), meshes=[(3,), (8,), (1, 2), (2, 3), (2, 2, 2)], most=40)


@may_gather
def test_only_some_groups_of_ranks_need_anothers_heads_of_keys(ranks):
    call, *tensors = CALLS["grouped"]()
    agree(ranks, call, *zip(tensors, [Strided(1, 2), P, Strided(2, 2)], strict=True), mesh=(2, 2, 2))


def by_position(tensors):
    """Masks stay whole."""
    return [(x, S(x.ndim - 2) if n < 3 else R) for n, x in enumerate(tensors)]


@pytest.mark.parametrize("mesh", exhaustive_except([(3,), (8,), (2, 3), (2, 2, 2)], (3,), (2, 3)), ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_sharded_by_position(ranks, small_tiles, name, mesh):
    call, *tensors = CALLS[name]()
    observed = agree(ranks, call, *by_position(tensors), mesh=mesh)
    assert placements_of(observed) == (S(max(x.ndim for x in tensors[:3]) - 2),) * len(mesh)


@pytest.mark.parametrize("name", ["causal", "grouped", "bias", "one query", "three dims"])
@pytest.mark.parametrize("dims", [(-2, -2), (None, -2), (-3, -3)], ids=str)
def test_second_gradient(ranks, small_tiles, name, dims):
    call, *tensors = CALLS[name]()

    placed = [R if dim is None else S(x.ndim + dim) for x, dim in zip(tensors, (*dims, dims[1], None), strict=False)]
    with sdpa_kernel(SDPBackend.MATH):  # as one process needs
        agree(ranks, lambda *args: call(*args).square(), *zip(tensors, placed, strict=True), order=2)


@may_gather
def test_padding_beside_is_causal(ranks, small_tiles):
    call, tensors = partial(attend, is_causal=True), [*qkv(), with_blind_rows(2, 7)[:, None, None]]
    try:
        call(*tensors)
    except RuntimeError:  # PyTorch 2.16 refuses the pair
        fail_alike(ranks, RuntimeError, call, *by_position(tensors))
    else:
        agree(ranks, call, *by_position(tensors), mesh=(2, 3))
        sweep(ranks, call, *tensors, meshes=[(4,), (2, 2)], most=6)


def against_the_plain_form(*args):
    """PyTorch's fused CPU kernel checks fewer shapes, and its gradient is off for a row that a huge number masks."""
    with nullcontext() if isinstance(args[0], DTensor) else sdpa_kernel(SDPBackend.MATH):
        return attend(*args)


def test_rows_that_a_huge_number_masks_average_all_values(ranks):
    mask = torch.zeros(9, 9, dtype=torch.float64).masked_fill(torch.ones(9, 9).triu(-1) > 0, torch.finfo().min)
    agree(ranks, against_the_plain_form, *by_position([*qkv(1, queries=9, batch=()), mask]))


@pytest.mark.parametrize(
    ("tensors", "placements", "way", "most"),  # bytes sent, over those of the queries
    [
        (partial(qkv, 5, queries=400), [S(1)] * 3, "local", 0),
        (partial(qkv, 4, queries=2000, batch=(1,)), [S(2)] * 3, "reshard", 6),
        (partial(qkv, 1, queries=400, batch=(1,)), [S(2)] * 3, "ring", 18),
        (partial(qkv, 8, 1, queries=400, batch=(1,)), [S(2)] * 3, "ring", 18 / 8),
        (partial(qkv, 4, queries=1, keys=4000), [R, S(2), S(2)], "fold (Attention)", 18),
        (partial(qkv, 4, queries=400, keys=5), [S(2), R, R], "local", 0),
    ],
)
@as_if_large
def test_the_planner_takes_the_cheapest_way(ranks, tensors, placements, way, most):
    tensors, call = tensors(), partial(attend, enable_gqa=True)
    assert sent(agree(ranks, call, *zip(tensors, placements, strict=True))) <= most * tensors[0].nbytes

    def job(mesh):
        placed = [distribute(x, mesh, [each]).requires_grad_() for x, each in zip(tensors, placements, strict=True)]
        return explanation(steps(call, placed))

    assert way in on(ranks, (4,), job)[0].splitlines()[1]


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.1}], ids=str)
def test_no_rank_holds_a_matrix_of_scores(ranks, monkeypatch, options):
    monkeypatch.setattr(tiles, "_ELEMENTS", (1 << 14,) * 2)
    tensors = qkv(1, queries=2000, batch=())

    def job(mesh):
        local = [distribute(x, mesh, [S(1)]).requires_grad_() for x in tensors]
        with meshfold.tools.meter.Meter() as meter:
            attend(*local, **options).sum().backward()
        return meter.peak_bytes

    assert max(on(ranks, (4,), job)) < 500 * 500 * 8


def test_keys_travel_while_the_block_before_is_computed(ranks):
    class Order(Listener):
        def run(self, func, args, kwargs):
            letters = {"all_to_all_single": "s", "wait_tensor": "w", "_scaled_dot_product_flash_attention_for_cpu": "c"}
            self.text = getattr(self, "text", "") + letters.get(func.__name__.partition(".")[0], "")
            return func(*args, **kwargs)

    def job(mesh):
        tensors = [distribute(x, mesh, [S(2)]) for x in qkv(1, queries=400, batch=(1,))]
        with Order() as order:
            attend(*tensors)
        return order.text

    assert on(ranks, (4,), job) == ["sc" + "wsc" * 2 + "wc"] * 4


def spelled_out(query, key, value, ids=None, *, causal=False, window=None):
    """`ops.attention` on the ranks, and a mask in one process."""
    if isinstance(query, DTensor):
        return meshfold.ops.attention(query, key, value, causal=causal, window=window, document_ids=ids)
    distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    mask = (distance.abs() < (window or INF)) & (distance >= (0 if causal else -INF))
    mask = mask if ids is None else mask & (ids[:, None, :, None] == ids[:, None, None, :])
    return attend(query, key, value, mask, enable_gqa=True)


PACKED = torch.tensor([[0] * 9 + [1, 2, 2] + [3] * 11, [5] * 3 + [4] * 17 + [5] * 3])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("window", "ids"), [(1, ()), (4, ()), (15, ()), (None, [PACKED]), (3, [PACKED])])
def test_windows_and_documents(ranks, small_tiles, causal, window, ids):
    call, tensors = partial(spelled_out, causal=causal, window=window), qkv(4, 2, queries=23)
    for placements in ([S(2), S(2)], [S(0), S(2)], [S(2), S(1)]):
        agree(ranks, call, *((x, placements) for x in tensors), *((x, [R, S(1)]) for x in ids), mesh=(2, 2))
    agree(ranks, call, *by_position([*tensors, *ids]), mesh=(8,))
    alone = meshfold.ops.attention(*tensors, causal=causal, window=window, document_ids=next(iter(ids), None))
    found = [(y, *torch.autograd.grad(y.square().sum(), tensors)) for y in (alone, call(*tensors, *ids))]
    torch.testing.assert_close(*found)


def test_keys_that_nobody_sees_stay_where_they_are(ranks):
    tensors = qkv(4, queries=4000, batch=(1,))
    row = tensors[1].nbytes // 4000
    windowed = agree(ranks, partial(spelled_out, causal=True, window=9), *by_position(tensors))
    assert sent(windowed) == 3 * 8 * 6 * row  # at 3 borders, 8 keys and values go twice, and their gradients once
    apart = agree(ranks, spelled_out, *by_position([*tensors, torch.arange(4000)[None] // 500]))
    assert collectives(apart) == collectives(apart, "backward") == 0


def test_queries_beyond_a_window_of_all_keys_give_zeros(ranks):
    agree(ranks, partial(spelled_out, window=2), *by_position(qkv(1, queries=9, keys=3, batch=(1,))))


@pytest.mark.parametrize("placement", [S(1), S(2)], ids=str)
def test_dropout_has_one_mask_forward_and_backward_also_when_recomputed(gloo, placement):
    query, key, _ = qkv(3, queries=40, batch=(1,))
    weights = (query @ key.mT / 2).softmax(-1)

    def job(mesh):
        torch.manual_seed(1)
        tensors = [
            distribute(x, mesh, [R, placement]) for x in (query, key, torch.eye(40).double().expand(1, 3, -1, -1))
        ]
        y = checkpoint(partial(attend, dropout_p=0.25), *(x.requires_grad_() for x in tensors), use_reentrant=False)
        found = y, *torch.autograd.grad(y.square().sum(), tensors[:2]), attend(*tensors, dropout_p=0.25)
        return [x.full_tensor().detach() for x in found], torch.rand(())

    (found, after), *others = on(gloo, (2, 2), job)
    assert all(all(map(torch.equal, found, each)) and after == next_number for each, next_number in others)
    kept = found[0] != 0
    dropped = weights * kept / 0.75
    torch.testing.assert_close(found[:3], [dropped, *torch.autograd.grad(dropped.square().sum(), (query, key))])
    pairs = [(kept[:, 0], kept[:, 2]), (kept[..., :20, :], kept[..., 20:, :]), (kept, found[3] != 0)]
    assert abs(kept.double().mean() - 0.75) < 0.03 and all((a == b).double().mean() < 0.7 for a, b in pairs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_narrow_floats_and_autocast(ranks, small_tiles, dtype):
    agree(ranks, partial(attend, is_causal=True), *by_position(qkv(1, queries=13, batch=(1,), dtype=dtype)))

    def cast(*tensors):
        with torch.autocast("cpu", torch.bfloat16):
            return attend(*tensors)

    agree(ranks, cast, *by_position([*qkv(1, batch=(1,), dtype=dtype), leaf(7, 7, dtype=torch.float32)]))


@pytest.mark.parametrize("name", ["causal", "causal, more keys", "grouped", "boolean mask", "bias"])
def test_the_conventions_of_the_cuda_kernels(as_on_an_accelerator, ranks, small_tiles, monkeypatch, name):
    def chosen(block, bias_dtype, is_regular):
        return adapter.CudaEfficient() if bias_dtype or name == "grouped" else adapter.CudaFlash()

    monkeypatch.setattr(tiles, "fused_kernel", chosen)
    cuda_kernels.calls.clear()
    call, *tensors = CALLS[name]()
    agree(ranks, call, *by_position(tensors))
    agree(ranks, call, (tensors[0], R), *by_position(tensors)[1:])
    assert ("flash" if name.startswith("causal") else "efficient") in cuda_kernels.calls


@pytest.mark.parametrize(
    "tensors",
    [
        lambda: [qkv()[0], *qkv(3)[1:]],
        lambda: [qkv()[0][..., :3], *qkv()[1:]],
        lambda: [*qkv(batch=())[:2], qkv(batch=(), queries=8)[2]],
        lambda: [*qkv(), leaf(7, 8)],
        lambda: [*qkv(), torch.ones(7, 7, dtype=torch.int64)],
        lambda: [qkv(dtype=torch.float32)[0], *qkv()[1:]],
    ],
)
def test_bad_calls_raise_on_every_rank(ranks, tensors):
    fail_alike(ranks, RuntimeError, against_the_plain_form, *by_position([x.detach() for x in tensors()]))


@pytest.mark.parametrize(
    ("options", "error"),
    [({"window": 0}, ValueError), ({"document_ids": PACKED}, ValueError), ({"document_ids": leaf(2, 7)}, TypeError)],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match="attention needs"):
        meshfold.ops.attention(*qkv(), **options)


@pytest.mark.parametrize("training", [True, False])
def test_a_transformer_encoder(gloo, training):
    layer = nn.TransformerEncoderLayer(12, 3, 16, dropout=0, batch_first=True, dtype=torch.float64)
    encoder, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).train(training), leaf(2, 401, 12)
    padding = torch.arange(401) >= torch.tensor([[401], [90]])

    def run(model, x, padding):
        y = model(x, src_key_padding_mask=padding)
        return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    def job(mesh):
        placed = distribute(x, mesh, [S(1)]).requires_grad_(), distribute(padding, mesh, [R])
        with meshfold.enabled(strict=True, gather_limit=x.nbytes // 2):
            found = run(distribute_module(encoder, mesh), *placed)
        return found[0].placements, [each.full_tensor().detach() for each in found]

    for placements, found in on(gloo, (3,), job):
        assert placements == (S(1),)
        torch.testing.assert_close(found, list(run(encoder, x, padding)))


def test_under_torch_compile(gloo):
    def causal(*tensors):
        call = partial(attend, is_causal=True)
        return (torch.compile(call, backend="aot_eager", fullgraph=True) if isinstance(tensors[0], DTensor) else call)(
            *tensors
        )

    for heads in (1, 4):
        agree(gloo, causal, *by_position(qkv(heads, queries=1201, batch=(1,))), mesh=(2,), metered=False)
    windowed, tensors = partial(meshfold.ops.attention, window=2), qkv()
    torch.testing.assert_close(torch.compile(windowed, backend="aot_eager")(*tensors), spelled_out(*tensors, window=2))


def test_the_result_lies_in_memory_like_the_queries(ranks):
    def heads_last(*tensors):
        return attend(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2).view(1, 7, math.prod(tensors[0].shape[2:]))

    agree(ranks, heads_last, *((leaf(1, 7, 2, 4), S(1)) for _ in "qkv"))


@pytest.mark.parametrize(("batch", "heads", "length"), [(1, 6, 9), (2, 6, 9), (2, 6, 10), (2, 4, 9)])
def test_positions_and_heads_change_places(ranks, batch, heads, length):
    """These two dims travel in the other order, which saves a model's tensors a copy."""
    x = torch.randn(batch, heads, length, 2)

    def job(mesh):
        for old, new in (S(2), S(1)), (S(1), S(2)):
            found = distribute(x, mesh, [old]).redistribute(mesh, [new])
            assert torch.equal(found.to_local(), distribute(x, mesh, [new]).to_local())

    on(ranks, (3,), job)
