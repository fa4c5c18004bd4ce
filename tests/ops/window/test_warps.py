"""`grid_sample` of a sharded space, and `F.fold`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, R, S, agree, exhaustive_except, leaf, may_gather, placements_of, sent, sweep

import meshfold


def identity(*sizes, align_corners=True, dtype=torch.float64):
    theta = torch.eye(len(sizes), len(sizes) + 1, dtype=dtype)[None]
    return F.affine_grid(theta, (1, 1, *sizes), align_corners=align_corners)


OPTIONS = [
    f"{mode} {padding}" for mode in ("bilinear", "nearest", "bicubic") for padding in ("zeros", "border", "reflection")
]


@pytest.mark.parametrize("options", exhaustive_except(OPTIONS, "bicubic reflection"))
@pytest.mark.parametrize("align_corners", [False, True])
def test_warps_near_and_far(ranks, options, align_corners):
    mode, padding = options.split()
    warp = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align_corners)
    for spread, shift in (0.1, 0), (0.1, 1.3), (2, 0):
        grid = (identity(29, 6) + spread * torch.randn(1, 29, 6, 2) + shift).requires_grad_()
        agree(ranks, warp, (leaf(1, 2, 29, 6), S(2)), (grid, S(1)))
    agree(ranks, warp, (leaf(1, 2, 19, 17), [S(2), S(3)]), (identity(19, 17) * 0.9, R), mesh=(2, 2))


@may_gather
@pytest.mark.parametrize("is_cast", [False, True])
def test_narrow_floats_pick_the_pixels_of_one_process(ranks, is_cast):
    def warp(*tensors):
        with torch.autocast("cpu", enabled=is_cast):
            return F.grid_sample(*tensors, mode="nearest", align_corners=False)

    image, grid = torch.randn(1, 2, 300, 6).bfloat16(), (identity(300, 6) + torch.randn(1, 300, 6, 2) / 99).bfloat16()
    agree(ranks, warp, (image, S(2)), (grid, S(1)))


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_points_on_pixels_keep_their_one_sided_gradients(ranks, padding):
    warp = partial(F.grid_sample, padding_mode=padding, align_corners=True)
    for dtype in torch.float64, torch.float32:
        grid = identity(61, 5, dtype=dtype).requires_grad_()
        agree(ranks, warp, (leaf(1, 2, 61, 5, dtype=dtype), S(2)), (grid, S(1)), slack=4)


def test_volumes_lists_of_points_and_empty_shards(ranks):
    warp = partial(F.grid_sample, align_corners=False)
    agree(ranks, warp, (leaf(1, 2, 3, 13, 4), S(3)), ((identity(3, 13, 4) * 1.1).requires_grad_(), R))
    agree(ranks, warp, (leaf(2, 2, 40, 3), S(2)), (leaf(2, 1, 5, 2), R))
    grid = identity(5, 3).clone()
    grid[0, 1, 1], grid[0, 3, 0] = INF, -9
    agree(ranks, warp, (leaf(1, 2, 5, 3), S(2)), (grid, S(1)))
    grid[0, 2, 2] = NAN
    agree(ranks, partial(warp, mode="nearest"), (leaf(1, 2, 5, 3), S(2)), (grid, S(1)))


def test_a_small_flow_sends_a_halo_and_a_turn_is_reported(ranks):
    image, warp = leaf(1, 8, 256, 64), partial(F.grid_sample, align_corners=True)
    observed = agree(ranks, warp, (image, S(2)), (identity(256, 64) + 0.01, S(1)))
    assert sent(observed) < 0.15 * image.nbytes and placements_of(observed) == (S(2),)
    with pytest.warns(meshfold.GatherWarning, match="its grid reaches all"):
        agree(ranks, warp, (image, S(2)), (identity(256, 64).flip(-1), S(1)))


@may_gather
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "window",
    [{"kernel_size": 3, "padding": 1}, {"kernel_size": (2, 3), "dilation": 2, "stride": (3, 2), "padding": (0, 2)}],
)
def test_fold(ranks, window):
    fold = partial(F.fold, output_size=(10, 5), **window)
    patches = F.unfold(leaf(2, 2, 10, 5), **window).detach().requires_grad_()
    sweep(ranks, fold, patches, meshes=((4,),))
    agree(ranks, fold, (patches[0].detach().requires_grad_(), S(1)), mesh=(2, 2), order=2)


def test_fold_sends_a_halo(ranks):
    image = leaf(1, 2, 128, 8)
    observed = agree(ranks, lambda x: F.fold(F.unfold(x, 3, padding=1), (128, 8), 3, padding=1), (image, S(2)))
    assert sent(observed) < 0.5 * image.nbytes and placements_of(observed) == (S(2),)
