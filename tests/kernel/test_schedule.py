import random

import pytest
import torch

from meshfold._torch.dispatch import tree_flatten
from meshfold.kernel.cpu.launch import Launch
from meshfold.kernel.cpu.printer import print_cpp
from meshfold.kernel.cpu.toolchain import find_compiler
from meshfold.kernel.fused import Pipeline
from meshfold.kernel.indexing import lower
from meshfold.kernel.nest import build_nest
from meshfold.kernel.schedule import Schedule, ScheduleError


def statistics(x):
    return x.var((0, 2)), (x - x.mean((0, 2), keepdim=True)).amax((0, 2)), x - x.logsumexp((0, 2), keepdim=True)


def pipeline_for(x):
    return Pipeline(statistics, *tree_flatten(((x,), {})))


def random_schedule(stage, chance):
    schedule = Schedule(stage)
    vector = (
        schedule.split(chance.choice(schedule.loops), chance.choice([2, 4, 8]))[1] if chance.random() < 0.7 else None
    )
    for _ in range(chance.randint(1, 4)):
        first, second = chance.sample([dim for dim in schedule.loops if dim is not vector], 2)
        if first.reduced == second.reduced and chance.random() < 0.4:
            schedule.merge(first, second)
        else:
            schedule.split(first, chance.randint(1, 5), chance.choice([None, None, 3]))
    others = [dim for dim in schedule.loops if dim is not vector]
    schedule.reorder(*chance.sample(others, len(others)), *[vector] if vector else [])
    if vector:
        schedule.vectorize(vector)
    for apply in (schedule.parallelize, schedule.unroll, schedule.rfactor):
        if chance.random() < 0.7:
            apply(chance.choice(others))
    schedule.check()
    return schedule


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(12, 150))])
def test_any_legal_schedule_gives_the_same_result(seed):
    chance, x = random.Random(seed), torch.randn(7, 11, 13)
    pipeline = pipeline_for(x)
    ((stage, binding),) = pipeline.stages
    schedule = None
    while schedule is None:
        try:
            schedule = random_schedule(stage, chance)
        except ScheduleError:
            continue
    pipeline.launches = [Launch(print_cpp(lower(schedule, build_nest(schedule), 4)), stage, binding, find_compiler())]
    torch.testing.assert_close(pipeline.run([x]), statistics(x))


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda s: s.merge(*s.axes[:2]), "both reduced or both kept"),
        (lambda s: s.split(s.axes[0], 0), "positive factor"),
        (lambda s: s.reorder(*s.axes[:2]), "reorder needs each"),
        (lambda s: s.vectorize(s.axes[2]), "fixed length"),
        (lambda s: s.vectorize(s.split(s.axes[0], 8)[1]), "must be innermost"),
        (lambda s: s.parallelize(s.axes[2]), "outermost reduced loop"),
        (lambda s: s.rfactor(s.axes[0]), "may hold only"),
        (lambda s: (s.split(s.axes[0], 2), s.unroll(s.axes[0])), "not one of the loops"),
    ],
)
def test_illegal_schedules_are_refused(mistake, complaint):
    schedule = Schedule(pipeline_for(torch.empty(7, 11, 13)).stages[0][0])
    with pytest.raises(ScheduleError, match=complaint):
        mistake(schedule)
        build_nest(schedule)
