"""Convolution, pooling, upsampling and grid sampling."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    NAN,
    P,
    R,
    S,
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

import meshfold
from meshfold.ops.window import edges
from meshfold.tools.shards import distribute
from meshfold.tools.trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def convolution(chance):
    groups, transposed = chance.choice([1, 1, 2, 4]), chance.random() < 0.4
    kernel, stride, dilation = ([chance.randint(1, most) for _ in "hw"] for most in (4, 3, 2))
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": [chance.randint(0, 4) for _ in "hw"],
        "groups": groups,
    }
    if transposed:
        options["output_padding"] = [chance.randrange(each) for each in stride]
    elif chance.random() < 0.2:
        options |= {"stride": 1, "padding": "same"}
    weight = leaf(4, 3, *kernel) if transposed else leaf(3 * groups, 4 // groups, *kernel)
    return lambda *xs: (F.conv_transpose2d if transposed else F.conv2d)(*xs, **options), [weight, leaf(3 * groups)]


def window(chance):
    kernel, stride = ([chance.randint(1, most) for _ in "hw"] for most in (5, 4))
    return kernel, stride, [chance.randint(0, each // 2) for each in kernel]


def max_pool(chance):
    options = *window(chance), chance.randint(1, 2), chance.random() < 0.5
    return lambda x: F.max_pool2d(x, *options, return_indices=True), []


def avg_pool(chance):
    options = *window(chance), chance.random() < 0.5, chance.random() < 0.5, chance.choice([None, 3])
    return lambda x: F.avg_pool2d(x, *options), []


def adaptive_pool(chance):
    size, largest = [chance.choice([1, 2, 3, 7, 16, None]) for _ in "hw"], chance.random() < 0.5
    return lambda x: F.adaptive_max_pool2d(x.round(), size, True) if largest else F.adaptive_avg_pool2d(x, size), []


def interpolation(chance):
    options = {"mode": chance.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])}
    if options["mode"].startswith("bi"):
        options["align_corners"] = chance.random() < 0.5
    if chance.random() < 0.5:
        options["size"] = [chance.randint(1, 25) for _ in "hw"]
    else:
        options["scale_factor"] = [chance.choice([0.4, 1, 1.7, 2, 3]) for _ in "hw"]
    return lambda x: F.interpolate(x, **options), []


LAYOUTS = [((4,), [S(2)]), ((8,), [S(3)]), ((2, 3), [S(2), S(3)]), ((2, 2), [S(2), S(2)]), ((2, 3), [S(3), S(1)])]


def random_windows(ranks, draw, seeds):
    checked = 0
    for seed in seeds:
        chance = random.Random(seed)
        call, others = draw(chance)
        trial = Trial(call, [leaf(2, 4, chance.randint(1, 14), chance.randint(3, 9)), *others], order=1 + seed % 2)
        if not isinstance(trial.expected, Exception):
            if trial.expected.values["result 0"].isinf().any():
                continue  # a dilated window that lies wholly in the padding; PyTorch's index is then out of bounds
            checked += 1
        for mesh, placements in chance.sample(LAYOUTS, 2):
            trial.check(ranks, mesh, [placements, *[[R] * len(mesh)] * len(others)])
    assert checked > len(seeds) / 2


DRAWS = [convolution, max_pool, avg_pool, adaptive_pool, interpolation]


@pytest.mark.parametrize("draw", DRAWS)
def test_random_windows(ranks, draw):
    random_windows(ranks, draw, range(12))


@pytest.mark.exhaustive
@pytest.mark.parametrize("draw", DRAWS)
def test_many_random_windows(ranks, draw):
    random_windows(ranks, draw, range(12, 300))


SEAM_LAYOUTS = [((2,), [S(2)]), ((4,), [S(2)]), ((2, 2), [S(2), S(2)]), ((2, 3), [S(2), S(0)]), ((2, 2), [S(1), S(2)])]


@pytest.mark.parametrize("seeds", [range(24), pytest.param(range(24, 400), marks=pytest.mark.exhaustive)], ids=len)
def test_random_convolutions_without_a_frame(ranks, monkeypatch, seeds):
    patched, patch = set(), edges.Seams.__call__
    monkeypatch.setattr(edges, "SHARD_TO_FRAMES", 0)
    monkeypatch.setattr(edges.Seams, "__call__", lambda *args: patched.add(seed) or patch(*args))
    for seed in seeds:
        chance = random.Random(seed)
        kernel, stride, dilation, groups = (chance.randint(1, most) for most in (5, 3, 2, 2))
        padding = "same" if stride == 1 else (dilation * (kernel - 1) + chance.randint(0, 1)) // 2
        call = partial(F.conv2d, stride=stride, padding=padding, dilation=dilation, groups=groups)
        x = leaf(2, 4, 48 * stride - chance.randint(0, 3), 5)
        trial = Trial(call, [x, leaf(6, 4 // groups, kernel, kernel), leaf(6)], order=1 + seed % 2)
        mesh, placements = chance.choice(SEAM_LAYOUTS)
        trial.check(ranks, mesh, [placements, *[[R] * len(mesh)] * 2])
    assert len(patched) > len(seeds) / 3


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_does_not_copy_a_long_shard(ranks, memory_format):
    x, weight = torch.randn(2, 3, 602, 8).contiguous(memory_format=memory_format), torch.randn(3, 3, 3, 3)
    observed = agree(ranks, partial(F.conv2d, padding=1), (x, S(2)), (weight, R), mesh=(3,))
    assert (sent(observed), collectives(observed)) == (4 * x[:, :, 0].nbytes, 1)
    assert max(each.peak_bytes for each in observed) < 1.2 * x.nbytes / 3


@may_gather
@pytest.mark.parametrize("groups", exhaustive_except([1, 2, 6], 2))
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_on_every_placement(ranks, groups, transposed):
    function = F.conv_transpose1d if transposed else F.conv1d
    weight = leaf(6, 6 // groups, 2)
    sweep(ranks, lambda *xs: function(*xs, groups=groups), leaf(3, 6, 5), weight, leaf(6), most=8)


HALOS = {
    "conv": lambda x: F.conv2d(x, torch.ones(2, 2, 3, 3, dtype=x.dtype), padding=1),
    "transposed": lambda x: F.conv_transpose2d(x, torch.ones(2, 2, 4, 4, dtype=x.dtype), stride=2, padding=1),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (x.shape[2] * 3 // 2, 2)),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "global_max": lambda x: F.adaptive_max_pool2d(x, 1),
    "global_avg": lambda x: F.adaptive_avg_pool2d(x, (2, 1)),
}


@pytest.mark.parametrize("name", HALOS)
def test_traffic_does_not_grow_with_the_height(ranks, name):
    short, long = (agree(ranks, HALOS[name], (leaf(1, 2, height, 4), S(2))) for height in (32, 320))
    assert sent(short) == sent(long) < 2000
    assert collectives(long) <= 1 >= collectives(long, "backward")
    assert placements_of(long, "gradient 0") == (S(2),)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", HALOS)
def test_narrower_floats_on_real_ranks(gloo, name, dtype):
    agree(gloo, HALOS[name], (leaf(1, 2, 2051, 5, dtype=dtype), S(2)), mesh=(2, 2))


@pytest.mark.parametrize("name", list(HALOS)[2:])
@pytest.mark.parametrize(("shape", "dim"), [((3, 3, 6, 4), 0), ((2, 3, 6, 4), 1)])
def test_batch_and_channels_cost_nothing(ranks, name, shape, dim):
    observed = agree(ranks, HALOS[name], (leaf(*shape), S(dim)))
    assert (sent(observed), placements_of(observed)) == (0, (S(dim),))


def test_unbatched_input(ranks):
    sweep(ranks, lambda x: (F.max_pool2d(x, 2, 1), F.adaptive_avg_pool2d(x, 2)), leaf(3, 5, 4), meshes=[(4,)])
    agree(ranks, F.conv2d, (leaf(3, 5, 4), S(1)), (leaf(2, 3, 2, 2), R))


@as_if_large
def test_channel_shardings_of_a_convolution_send_nothing(ranks):
    def check(x, weight, expected, groups=1):
        observed = agree(ranks, lambda *xs: F.conv2d(*xs, groups=groups), x, weight, mesh=(2,))
        assert (sent(observed), placements_of(observed)) == (0, (expected,))

    check((leaf(2, 4, 3, 3), R), (leaf(6, 4, 2, 2), S(0)), S(1))
    check((leaf(2, 4, 3, 3), S(1)), (leaf(6, 4, 2, 2), S(1)), P)
    check((leaf(2, 4, 3, 3), S(1)), (leaf(8, 1, 2, 2), S(0)), S(1), groups=4)


def test_split_input_channels_add_up_in_float32(ranks):
    x = torch.tensor([6e4, 6e4, -6e4, -6e4]).half().view(1, 4, 1)
    agree(ranks, F.conv1d, (x, S(1)), (torch.ones(1, 4, 1).half(), S(1)), (torch.ones(1).half(), R), mesh=(2,))


def test_convolution_under_autocast_keeps_channels_last(ranks):
    def call(x, weight):
        with torch.autocast("cpu"):
            y = F.conv2d(x, weight, padding=1)
        return y, y.is_contiguous(memory_format=torch.channels_last)

    x = torch.randn(2, 3, 9, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    for dim in (1, 2):
        agree(ranks, call, (x, S(dim)), (leaf(5, 3, 3, 3, dtype=torch.float32), R))


def test_nan_and_ties_in_max_pooling(ranks):
    x = torch.zeros(1, 2, 9, 4)
    x[0, 0, 1, 1] = x[0, 0, 7, 0] = NAN
    for pool in (lambda x: F.adaptive_max_pool2d(x, (2, 1), True), lambda x: F.max_pool2d(x, 4, return_indices=True)):
        agree(ranks, pool, (x.requires_grad_(), [S(2), S(3)]), mesh=(2, 2))


@as_if_large
def test_grid_sampling_by_a_sharded_grid_sends_nothing(ranks):
    observed = agree(
        ranks, lambda *xs: F.grid_sample(*xs, align_corners=True), (leaf(2, 3, 4, 4), R), (leaf(2, 5, 3, 2), S(1))
    )
    assert (sent(observed), placements_of(observed)) == (0, (S(2),))


def test_replicas_draw_the_same_fractional_windows(gloo):
    def job(mesh):
        torch.manual_seed(mesh.get_rank())
        x = distribute(torch.arange(800.0).view(4, 2, 10, 10), mesh, [R])
        return F.fractional_max_pool2d(x, 2, 6).to_local()

    first, *others = on(gloo, (3,), job)
    assert all(torch.equal(first, each) for each in others)


def test_a_window_over_a_whole_large_dim_is_reported(ranks):
    def job(mesh):
        with pytest.raises(meshfold.GatherError, match="dim 2 whole for one window"):
            F.avg_pool1d(distribute(torch.ones(1, 512, 512), mesh, [S(2)]), 512)
        return True

    with meshfold.enabled(strict=True):
        assert all(on(ranks, (2,), job))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda x: F.conv2d(x, torch.ones(1, 3, 2, 2))),
        (RuntimeError, lambda x: F.conv2d(x, torch.ones(1, 2, 6, 2))),
        (RuntimeError, lambda x: F.conv2d(x, torch.ones(1, 2, 2, 2).double())),
        (RuntimeError, lambda x: F.max_pool2d(x, 2, padding=2)),
        (RuntimeError, lambda x: F.avg_pool2d(x, 6)),
        (RuntimeError, lambda x: F.interpolate(x, size=0)),
        (NotImplementedError, lambda x: F.avg_pool2d(x > 0, 2)),
    ],
)
def test_bad_input_raises_on_every_rank(ranks, error, call):
    fail_alike(ranks, error, call, (torch.ones(1, 2, 5, 3), S(2)))


@may_gather
def test_unpooling_by_indices_that_arrive_from_another_dim(ranks):
    x, indices = F.max_pool2d(torch.randn(2, 2, 6, 12, dtype=torch.float64), 2, return_indices=True)
    agree(ranks, lambda *xs: F.max_unpool2d(*xs, 2), (x.requires_grad_(), S(0)), (indices, S(2)), mesh=(3,))
    x, indices = x.detach()[..., :2].clone(), indices[..., :2].clone()  # Most ranks have no column.
    placed = (x.requires_grad_(), [R, R]), (indices, [S(3), S(3)])
    agree(ranks, lambda *xs: torch.ops.aten.max_unpool2d(*xs, [6, 12]), *placed, mesh=(2, 3))


def test_an_unpooling_index_that_is_bad_on_one_rank(ranks):
    indices = torch.zeros(4, 1, 1, 1, dtype=torch.int64)
    indices[2] = 9
    fail_alike(ranks, RuntimeError, lambda *xs: F.max_unpool2d(*xs, 2), (torch.ones(4, 1, 1, 1), S(0)), (indices, S(0)))
