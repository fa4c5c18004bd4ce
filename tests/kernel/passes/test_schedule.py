"""Random fusions under random legal schedules, on the CPU and in the emulator."""

import random

import pytest
import torch
from support import exhaustive_except

import meshfold
from meshfold.kernel import ScheduleError

POINTWISE = [torch.tanh, torch.sigmoid, torch.abs, lambda x: x * 0.5 + 1, lambda x: torch.where(x > 0, x, x * x)]
FOLDS = [
    torch.sum,
    torch.mean,
    torch.amax,
    torch.var,
    torch.logsumexp,
    lambda x, *args, **kwargs: x.amin(*args, **kwargs),
]
HARDWARE = [f"{kind}.{axis}" for kind in ("thread", "block") for axis in "xyz"]


def random_fusion(chance):
    dims = chance.choice([(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
    steps = [(chance.choice(POINTWISE), chance.choice(FOLDS)) for _ in range(chance.randint(0, 3))]
    returns_elements = not steps or chance.random() < 0.5

    def fusion(x, weight):
        x, rows = x * weight, [x.argmax(dims[0])] if len(dims) == 1 and steps else []
        for pointwise, fold in steps:
            rows.append(fold(pointwise(x), dims, keepdim=True))
            x = x - rows[-1].tanh()
        return [*rows, x] if returns_elements else rows

    return fusion


def shape_randomly(s, chance, on_gpu):
    vector = s.split(chance.choice(s.loops), chance.choice([2, 4, 8]))[1] if chance.random() < 0.5 else None
    for _ in range(chance.randint(1, 5)):
        first, second = (chance.choice([dim for dim in s.loops if dim is not vector]) for _ in range(2))
        if first is not second and first.reduced == second.reduced and chance.random() < 0.5:
            s.merge(first, second)
        else:
            s.split(first, chance.choice([1, 2, 3, 4, 5, 32]), chance.choice([None, None, 3]))
    others = [dim for dim in s.loops if dim is not vector]
    s.reorder(*chance.sample(others, len(others)), *[vector] if vector else [])
    if vector:
        s.bind(vector, "vector")
    ways = [*chance.sample(HARDWARE, chance.randint(1, 4)), "group"] if on_gpu else ["parallel", "thread.x"]
    for dim, way in zip(chance.sample(others, len(others)), [*ways, "unroll"], strict=False):
        if way in HARDWARE or chance.random() < 0.6:
            s.bind(dim, way)
    for apply in (
        lambda: s.rfactor(chance.choice(s.loops)),
        lambda: s.compute_at(
            chance.choice(["in0", "in1", "t0"]), chance.choice([None, *s.loops]), chance.choice(["local", "shared"])
        ),
        s.broadcast,
    ):
        if chance.random() < 0.6:
            apply()


# 91 finishes a fold inside the very branch that computes it; 92 and 110 start a variance from a kept vector.
QUICK = [0, 1, 91, 92, 110]


@pytest.mark.parametrize("seed", exhaustive_except(range(200), *QUICK))
def test_any_legal_schedule_gives_the_same_result(seed):
    chance = random.Random(seed)
    fusion, args = random_fusion(chance), (torch.randn(7, 11, 13).permute(chance.sample(range(3), 3)), torch.randn(1))
    args = args[0], torch.randn(args[0].shape[chance.randrange(3) :])
    for target in ("cpu", "cuda-emulator"):
        got = None
        while got is None:
            try:
                got = meshfold.fuse(
                    fusion, target=target, schedule=lambda s, t=target: shape_randomly(s, chance, t != "cpu")
                )(*args)
            except ScheduleError:
                continue
        torch.testing.assert_close(got, fusion(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda s: s.merge(*s.axes[:2]), "both reduced or both kept"),
        (lambda s: s.split(s.axes[0], 0), "positive factor"),
        (lambda s: s.reorder(*s.axes[:2], s.axes[0]), "each loop at most once"),
        (lambda s: s.bind(s.axes[2], "vector"), "fixed length"),
        (lambda s: s.bind(s.axes[2], "warp"), "can be bound to"),
        (lambda s: s.bind(s.split(s.axes[0], 8)[1], "vector"), "must be innermost"),
        (lambda s: s.bind(s.axes[2], "parallel"), "outermost reduced loop"),
        (lambda s: s.bind(s.split(s.axes[0], 2)[1], "group"), "group is of kept steps"),
        (lambda s: s.rfactor(s.axes[0]), "may hold only"),
        (lambda s: (s.split(s.axes[0], 2), s.bind(s.axes[0], "unroll")), "not one of the loops"),
        (lambda s: s.compute_at("t99", None), "comes before any fold"),
        (lambda s: s.compute_at("in0", s.axes[2]), "outside the tile"),
        (lambda s: s.mma(*s.axes), "two kept axes and a reduced one"),
    ],
)
def test_illegal_schedules_are_refused(mistake, complaint):
    with pytest.raises(ScheduleError, match=complaint):
        meshfold.fuse(lambda x: x.var((0, 2)), schedule=mistake)(torch.empty(7, 11, 13))
