"""One hand-scheduled kernel for each form that the CUDA lowering knows. No size divides another."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from meshfold.kernel import welford


class Form(NamedTuple):
    function: Callable
    schedule: Callable | None
    expected: str  # words that the kernel's body has, or with a "-" has not
    build: Callable = lambda: [torch.randn(7, 331)]


def sums(x):
    return x.sum(1), x.argmax(1)


def moments(x):
    return torch.var_mean(x, 1)


def two_welfords(x):
    return *moments(x), *moments(x.exp())


def normalized(x):
    variance, mean = torch.var_mean(x, 1, keepdim=True)
    return ((x - mean) / variance).softmax(1), mean


def rows(threads=0, blocks=0, kept="block.x", thread="thread.x", inner=None, broadcast=False):
    """The reduced axis over so many threads and blocks. Rows go to `kept`, in pairs if `inner` says how."""

    def schedule(s):
        row, rest = s.axes
        row, *pair = s.split(row, 2) if inner else [row]
        rest, *lanes = s.split(rest, threads) if threads else [rest]
        *chunks, rest = s.split(rest, 1, blocks) if blocks else [rest]
        s.reorder(row, *chunks, *pair, rest, *lanes)
        for dims, to in (([row], kept), (pair, inner), (lanes, thread), (chunks, "block.y")):
            if dims and to != "serial":
                s.bind(dims[0], to)
        s.rfactor(rest)
        if broadcast:
            s.broadcast()

    return schedule


def all_six(s):
    (a, b), (c, d) = s.split(s.axes[0], 2), s.split(s.axes[1], 15)
    dims = a, b, *s.split(c, 4), *s.split(d, 5)
    for dim, to in zip(dims, ("block.z", "thread.y", "block.x", "block.y", "thread.z", "thread.x"), strict=True):
        s.bind(dim, to)


def whole_axes(s):
    s.bind(s.axes[0], "block.x")
    s.bind(s.axes[1], "thread.x")


def vector_of_columns(s):
    steps, vector = s.split(s.axes[1], 4)
    blocks, threads = s.split(steps, 8)
    chunks, rest = s.split(s.axes[0], 3)
    s.reorder(blocks, threads, chunks, rest, vector)
    for dim, to in (
        (blocks, "block.x"),
        (threads, "thread.x"),
        (chunks, "block.y"),
        (rest, "thread.y"),
        (vector, "vector"),
    ):
        s.bind(dim, to)


def kept_in(memory):
    def schedule(s):
        steps, threads = s.split(s.axes[1], 1, 11) if memory == "local" else s.split(s.axes[1], 32)
        if memory == "local":
            s.reorder(threads, steps)
            steps, threads = threads, steps
        s.bind(threads if memory == "shared" else steps, "thread.x")
        s.compute_at("in0", s.axes[0], memory)

    return schedule


def transposing(value):
    def schedule(s):
        (a, b), (c, d) = s.split(s.axes[0], 4), s.split(s.axes[1], 8)
        s.reorder(a, c, b, d)
        for dim, to in ((a, "block.x"), (b, "thread.y"), (d, "thread.x")):
            s.bind(dim, to)
        s.compute_at(value, c, "shared")

    return schedule


def split_depth(s):
    m, n, k = s.mma(s.axes[0], s.axes[2], s.axes[1])
    chunks, warps = s.split(k, 2)
    s.reorder(m, n, chunks, warps)
    for dim, to in ((m, "block.x"), (chunks, "block.y"), (warps, "thread.y")):
        s.bind(dim, to)


def matrices(dtype, *batch):
    return lambda: [torch.randint(-3, 4, (*batch, *shape)).to(dtype) for shape in ((19, 37), (37, 11))]


def partial_moments():
    return [torch.randn(7, 331), torch.rand(7, 331), torch.randint(0, 4, (7, 331))]


def pointwise(x, n):
    ternary = torch.where(x > 0, x.exp(), x.clamp(-1, 0).erf()) + torch.arange(x.shape[1], device=x.device)
    return ternary, (x * n).half(), (n * 30).to(torch.int8), x.bfloat16().double().tanh(), x.isnan() | (n > 2)


def two_tensors():
    return [torch.randn(7, 331), torch.randn(331, 7).T]


FORMS = {
    "pointwise": Form(pointwise, None, "-__syncthreads", lambda: [torch.randn(7, 331), torch.randint(-9, 9, (331,))]),
    "vector_as_scalars": Form(
        lambda z: torch.view_as_real(z).square().sum(-1) + z.imag,
        None,
        "load",
        lambda: [torch.randn(7, 31, dtype=torch.complex64)],
    ),
    "serial": Form(sums, rows(kept="thread.x"), "-__syncthreads -shuffle_down"),
    "serial_welford": Form(normalized, rows(kept="thread.x"), "-__syncthreads"),
    "warp": Form(sums, rows(32), "shuffle_down -__syncthreads"),
    "warp_all_reduce": Form(normalized, rows(32), "shuffle_first -__syncthreads"),
    "block": Form(sums, rows(96), "shuffle_down __syncthreads -arrive"),
    "block_of_odd_size": Form(moments, rows(13, thread="thread.y", inner="thread.x"), "__syncthreads -shuffle_down"),
    "block_all_reduce": Form(normalized, rows(96, kept="serial"), "__syncthreads -synchronize_grid"),
    "block_as_long_as_the_axis": Form(normalized, whole_axes, "__syncthreads -shuffle_down"),
    "grid": Form(sums, rows(blocks=5, kept="thread.x"), "arrive -shared_memory"),
    "grid_welford": Form(moments, rows(blocks=5), "arrive -shared_memory"),
    "block_then_grid": Form(sums, rows(32, 3), "shuffle_down arrive"),
    "block_then_grid_welford": Form(moments, rows(13, 5), "shared_memory arrive"),
    "welford_of_parts": Form(lambda *parts: welford(*parts, 1), rows(32, 3), "arrive", partial_moments),
    "grid_entered_from_a_loop": Form(moments, rows(13, 5, kept="serial", inner="serial"), "arrive"),
    "grid_in_two_branches": Form(
        sums, lambda s: (rows(13, 5, kept="serial", inner="unroll")(s), s.reorder(s.loops[2], s.loops[1])), "arrive"
    ),
    "grouped_reduction": Form(sums, rows(13, inner="group"), "__syncthreads -arrive"),
    "grouped_warp_welford": Form(moments, rows(32, inner="group"), "shuffle_down -arrive"),
    "grouped_block_welford": Form(normalized, rows(13, inner="group"), "__syncthreads -arrive"),
    "grouped_grid_welfords": Form(two_welfords, rows(13, 5, inner="group"), "arrive"),
    "grid_all_reduce": Form(normalized, rows(blocks=5, kept="thread.x"), "synchronize_grid -arrive"),
    "persistent_from_a_loop": Form(
        lambda x: x - x.var(1, keepdim=True), rows(32, 5, kept="serial"), "synchronize_grid shuffle_first"
    ),
    "persistent_and_grouped": Form(normalized, rows(13, 3, kept="serial", inner="group"), "synchronize_grid"),
    "grid_broadcast": Form(
        normalized, rows(13, 3, kept="serial", inner="thread.y", broadcast=True), "synchronize_grid"
    ),
    "all_six_hardware_loops": Form(normalized, all_six, "synchronize_grid blockIdx.z threadIdx.z"),
    "vector_through_the_grid": Form(lambda x: x.logsumexp(0), vector_of_columns, "EACH_LANE arrive"),
    "row_kept_in_registers": Form(normalized, kept_in("local"), "-copy_async"),
    "row_kept_in_shared_memory": Form(normalized, kept_in("shared"), "copy_async commit_copies wait_for_copies"),
    "load_through_shared_memory": Form(torch.add, transposing("in1"), "copy_async", two_tensors),
    "store_through_shared_memory": Form(torch.add, transposing("t0"), "shared_memory -copy_async", two_tensors),
    "mma": Form(torch.mm, None, "multiply_halves", matrices(torch.float16)),
    "mma_batched": Form(lambda a, b: (a @ b).relu(), None, "multiply_bfloats", matrices(torch.bfloat16, 3)),
    "mma_with_depth_across_the_grid": Form(torch.mm, split_depth, "multiply_halves arrive", matrices(torch.float16)),
    "automatic_inner": Form(sums, None, "shuffle_down", lambda: [torch.randn(11, 1031)]),
    "automatic_outer": Form(lambda x: x.var(0), None, "arrive", lambda: [torch.randn(1031, 37)]),
    "automatic_full": Form(lambda x: (x.var(), x.argmin()), None, "arrive", lambda: [torch.randn(3, 23_003)]),
    "automatic_normalisation": Form(normalized, None, "synchronize_grid", lambda: [torch.randn(3, 33_013)]),
}


def pipeline_of(fused, args):
    (pipeline,), _ = fused._pipelines(fused._graph(args, {}))
    return pipeline
