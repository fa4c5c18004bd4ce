"""Generated CUDA: in the emulator, through NVIDIA's compiler, and on a GPU if there is one."""

import ctypes
import re

import pytest
import torch
from forms import FORMS, moments, normalized, pipeline_of, rows, sums, whole_axes
from support import R, S, agree, exhaustive_except, leaf

import meshfold
from meshfold.kernel import EmulatorError, ScheduleError, fused, welford
from meshfold.kernel.targets.cuda import driver, emulator

EMULATOR = "cuda-emulator"
ONE_OF_EACH_LOWERING = [
    "pointwise",
    "warp_all_reduce",
    "block_of_odd_size",
    "block_then_grid",
    "grouped_grid_welfords",
    "persistent_from_a_loop",
    "vector_through_the_grid",
    "row_kept_in_shared_memory",
    "store_through_shared_memory",
    "mma_with_depth_across_the_grid",
    "automatic_outer",
]


def body(source):
    return "".join(text.partition('extern "C" __global__')[2] for text in source.split("// Generated"))


def check_twice(function, args, target, schedule=None):
    """The second launch has other data, and finds the semaphores as the first left them."""
    kernel = meshfold.fuse(function, target=target, schedule=schedule)
    for given in (args, [x.flip(-1).clone().as_strided(x.shape, x.stride()) for x in args]):
        got = kernel(*(x.cuda() if target == "cuda" else x for x in given))
        torch.testing.assert_close(got, function(*given), rtol=1e-4, atol=1e-4, check_device=False)
    assert all(kernel._compiled.values()), "it fell back to PyTorch"
    return kernel


@pytest.mark.parametrize("name", exhaustive_except(FORMS, *ONE_OF_EACH_LOWERING))
def test_in_the_emulator_and_through_nvrtc(name):
    function, schedule, expected, build = FORMS[name]
    args = build()
    source = check_twice(function, args, EMULATOR, schedule).source(*args)
    assert source == meshfold.fuse(function, target="cuda", schedule=schedule).source(*args)
    for word in expected.split():
        assert (word.lstrip("-") in body(source)) != word.startswith("-"), word
    for text in source.split("// Generated")[1:]:
        for architecture in (80, 90):
            assert driver.compile_cubin("//" + text, architecture).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMS)
def test_on_a_gpu(name):
    function, schedule, _, build = FORMS[name]
    check_twice(function, build(), "cuda", schedule)


@pytest.mark.gpu
def test_on_another_stream_and_with_a_gradient():
    x = torch.randn(3, 70_001, device="cuda", requires_grad=True)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        got = torch.autograd.grad(meshfold.fuse(torch.logsumexp, target="cuda")(x, 1).sum(), x)
    stream.synchronize()
    torch.testing.assert_close(got[0], x.detach().softmax(1))


@pytest.mark.parametrize(
    "name", ["mma", "persistent_and_grouped", "store_through_shared_memory", "mma_with_depth_across_the_grid"]
)
def test_a_gpu_schedule_runs_as_plain_loops_on_the_cpu(name):
    function, schedule, _, build = FORMS[name]
    check_twice(function, build(), "cpu", schedule)


def test_the_local_stages_of_ops_run_as_cuda(ranks, kernels_for_tiny_tensors, monkeypatch):
    monkeypatch.setattr(fused, "_local_target", lambda x: EMULATOR)
    launches, launch = [], emulator.EmulatedLaunch.__call__
    monkeypatch.setattr(emulator.EmulatedLaunch, "__call__", lambda *args: launches.append(1) or launch(*args))
    loss = torch.nn.functional.cross_entropy
    agree(ranks, loss, (leaf(3, 77, dtype=torch.float32), S(1)), (torch.tensor([0, 76, -100]), R), mesh=(2,))
    assert len(launches) == 4


def test_welford_of_parts_gives_the_statistics_of_all():
    pieces = torch.randn(40, dtype=torch.float64).split([1, 0, 9, 30])
    parts = [[x.mean(), (x - x.mean()).square().sum(), torch.tensor(len(x))] for x in pieces]
    mean, m2, count = welford(*map(torch.stack, zip(*parts, strict=True)), 0)
    torch.testing.assert_close((m2 / count, mean), torch.var_mean(torch.cat(pieces), correction=0))


def launch_of(name, change_source=lambda source: source):
    """The form's one kernel, and a function that runs and checks it."""
    function, schedule, _, build = FORMS[name]
    args = build()
    pipeline = pipeline_of(meshfold.fuse(function, target=EMULATOR, schedule=schedule), args)
    pipeline.kernels = [kernel._replace(source=change_source(kernel.source)) for kernel in pipeline.kernels]
    (launch,) = pipeline.load(torch.device("cpu")).launches

    def run():
        for _ in range(4):
            torch.testing.assert_close(
                tuple(pipeline(args)), tuple(torch.utils._pytree.tree_leaves(function(*args))), rtol=1e-4, atol=1e-4
            )

    return launch, run


def sizes(name):
    return [size for size, _, _ in launch_of(name)[0].geometry.scratch]


def test_the_sizes_of_work_and_sync_buffers():
    blocks, groups = 5, 7
    assert sizes("block_then_grid_welford") == [blocks * groups] * 3 + [groups]
    assert sizes("grid") == [blocks * groups] * 3 + [1]  # 7 threads keep their rows apart, in one group of blocks
    assert sizes("grid_entered_from_a_loop") == [4 * 2 * blocks] * 3 + [4 * 2]
    assert sizes("grid_in_two_branches") == [4 * 2 * blocks] * 3 + [4 * 2]
    assert sizes("grouped_grid_welfords") == [4 * blocks * 2] * 6 + [4]  # two Welfords share one semaphore
    assert sizes("persistent_from_a_loop")[:4] == [2 * blocks] * 3 + [1]  # doubled, instead of one for each row
    assert sizes("persistent_and_grouped")[:4] == [2 * 3 * 2] * 3 + [1]


@pytest.mark.parametrize("name", ["grid_entered_from_a_loop", "grid_broadcast"])
def test_semaphores_are_left_ready(name):
    launch, run = launch_of(name)
    run()
    assert launch._semaphores and not any((x & 0x7FFFFFFF).any() for x in launch._semaphores.values())


def without(call, number):
    def change(source):
        start = [
            each.start() for each in re.finditer(re.escape(call), source) if each.start() > source.index("__global__")
        ]
        return source[: start[number]] + "//" + source[start[number] :]

    return change


@pytest.mark.parametrize(
    ("name", "call", "number"),
    [
        ("block_of_odd_size", "__syncthreads()", 1),
        ("block_all_reduce", "__syncthreads()", 3),
        ("load_through_shared_memory", "__syncthreads()", 0),
        ("load_through_shared_memory", "wait_for_copies(", 0),
        ("persistent_from_a_loop", "synchronize_grid(", 0),
    ],
)
def test_a_removed_barrier_is_caught(name, call, number):
    with pytest.raises((AssertionError, EmulatorError)):
        launch_of(name, without(call, number))[1]()


def test_a_work_buffer_that_is_too_small_is_caught():
    launch, run = launch_of("block_then_grid_welford")
    (size, *rest), *others = launch.geometry.scratch
    launch.geometry = launch.geometry._replace(scratch=((size - 1, *rest), *others))
    with pytest.raises(EmulatorError, match="beyond a work buffer"):
        run()


def test_a_work_buffer_that_is_not_doubled_is_caught():
    with pytest.raises(AssertionError):
        launch_of("persistent_from_a_loop", lambda source: re.sub(r"= 1 - v\d+;", "= 0;", source))[1]()


def test_blocks_that_wait_without_being_resident_deadlock():
    launch, run = launch_of("grid_all_reduce")
    launch.geometry = launch.geometry._replace(persistent=False)
    with pytest.raises(EmulatorError, match="deadlock"):
        run()


def no_rfactor(s):
    s.bind(s.split(s.axes[1], 50)[0], "block.x")


@pytest.mark.parametrize(
    ("function", "shape", "schedule", "complaint"),
    [
        (sums, (7, 331), no_rfactor, "r1i is reduced serially and r1o across the grid; rfactor"),
        (sums, (7, 1031), whole_axes, r"block of \[1031, 1, 1\] threads is beyond"),
        (sums, (7, 331), rows(70, thread="thread.z"), "threads is beyond"),
        (sums, (70_000, 2), rows(kept="block.y"), r"grid of \[1, 70000, 1\] blocks is beyond"),
        (sums, (7, 30_011), lambda s: s.compute_at("in0", s.axes[0], "shared"), "bytes of shared memory are beyond"),
        (normalized, (99, 331), rows(32, 5), "all 495 must be resident at once"),
        (sums, (7, 331), lambda s: s.compute_at("in0", s.axes[0]), "needs a fixed length"),
        (sums, (7, 331), lambda s: s.bind(s.axes[0], "parallel"), "for CPU threads"),
        (sums, (7, 331), lambda s: [s.bind(dim, "thread.x") for dim in s.axes], "thread.x is taken by k0"),
        (lambda x: x @ x.T, (7, 331), lambda s: s.mma(*s.axes[::2], s.axes[1]), "float16 or two bfloat16"),
    ],
)
def test_what_cannot_run_is_refused(function, shape, schedule, complaint):
    with pytest.raises(ScheduleError, match=complaint):
        meshfold.fuse(function, target=EMULATOR, schedule=schedule)(torch.ones(shape))


def test_targets_are_checked():
    with pytest.raises(ValueError, match="one of 'cpu', 'cuda', 'cuda-emulator'; got 'tpu'"):
        meshfold.fuse(sums, target="tpu")
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        meshfold.fuse(sums, target="cuda")(torch.ones(2, 2))


def test_every_half_converts_exactly():
    every = torch.arange(-(2**15), 2**15, 3, dtype=torch.int16).view(torch.float16)
    halfway = every.float().sort().values.unfold(0, 2, 1).mean(1)
    for x, dtype in ((every, torch.float32), (halfway, torch.float16), (halfway, torch.bfloat16)):
        got = meshfold.fuse(torch.Tensor.to, target=EMULATOR)(x, dtype)
        torch.testing.assert_close(got, x.to(dtype), rtol=0, atol=0, equal_nan=True)


class StandInDriver:
    """NVIDIA's driver API, as far as a launch uses it, with the emulator behind it."""

    def __init__(self, real, source):
        self.real, self.source, self.launches = real, source, []

    def __getattr__(self, name):
        real = getattr(self.real, name)
        answers = {"cuDeviceGetAttribute": self.attribute, "cuOccupancyMaxActiveBlocksPerMultiprocessor": lambda *_: 2}
        if name.startswith("cuLaunch"):
            return lambda *args: self.launch(name, *args)
        return (
            (lambda *args: (self.real.CUresult(0), answers.get(name, lambda *_: 0)(*args)))
            if name[:2] == "cu"
            else real
        )

    def attribute(self, kind, _):
        return {"MAJOR": 8, "MINOR": 0, "COUNT": 64, "OPTIN": 99 << 10}.get(kind.name.rpartition("_")[2], 2048)

    def launch(self, name, function, *args):
        shape, shared_bytes, stream, arguments = (ctypes.c_uint * 6)(*args[:6]), *args[6:9]
        self.launches.append((name, int(stream)))
        run = emulator._entry_point(self.source, emulator.find_compiler())
        assert run(arguments, shape, shared_bytes, "Cooperative" in name, 0) is None
        return (self.real.CUresult(0),)


@pytest.mark.parametrize(
    ("name", "call"), [("block_then_grid", "cuLaunchKernel"), ("grid_all_reduce", "cuLaunchCooperativeKernel")]
)
def test_the_driver_gets_the_launch_on_the_current_stream(name, call, monkeypatch):
    function, schedule, _, build = FORMS[name]
    args = build()
    pipeline = pipeline_of(meshfold.fuse(function, target="cuda", schedule=schedule), args)
    stand_in, bindings = StandInDriver(driver._bindings("driver"), pipeline.kernels[0].source), driver._bindings
    monkeypatch.setattr(driver, "_bindings", lambda name: stand_in if name == "driver" else bindings(name))
    monkeypatch.setattr(driver, "_device", driver._Device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: type("Stream", (), {"cuda_stream": 77}))
    torch.testing.assert_close(tuple(pipeline.load(torch.device("cpu"))(args)), function(*args), rtol=1e-4, atol=1e-4)
    assert stand_in.launches == [(call, 77)]


def test_each_pass_can_be_read():
    passes = meshfold.fuse(moments, target="cuda", schedule=rows(32, 3)).passes(torch.empty(7, 331))
    assert list(passes) == ["trace", "segment", "stage", "schedule", "nest", "indexing", "source"]
    assert "fold(Welford over (1,)" in passes["trace"] and "axes k0 (7), r1 (331)" in passes["stage"]
    assert "r1i < 32: thread.x" in passes["schedule"] and "= reduce s0, s1, s2" in passes["nest"]
    assert "arrive(semaphores" in passes["indexing"]
