"""Decide which rank of a ring computes which pairs of a query and a key, and in which step.

Each rank holds a run of both. In each step it hears from the rank a fixed distance before it. Mostly it gets keys for
its own queries. If it would idle, as under a causal mask, it gets that rank's queries for its own keys instead. Where
the work of a step is still uneven, as with documents of many lengths, an idle rank borrows both from busy ones.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

_SLACK = 0.02  # of the mean load; a rank that is closer to it neither helps nor is helped
_MOST_LOANS = 3  # that a rank takes in one step, which bounds its memory


class Task(NamedTuple):
    queries: range = range(0)
    keys: range = range(0)
    pairs: int = 0


class Job(NamedTuple):
    """A task, with the ranks that hold its queries and its keys."""

    task: Task
    query_owner: int
    key_owner: int


Step = list[list[Job]]  # the jobs of each rank
Seen = Callable[[range, range], Task]


class Schedule(NamedTuple):
    at_home: list[Task]  # What each rank does with its own queries and keys, while the first step's are on their way.
    steps: list[Step]


def _load(jobs: Sequence[Job]) -> int:
    return sum(job.task.pairs for job in jobs)


def _split(task: Task, pairs: float, seen: Seen) -> tuple[Task, Task]:
    """The second part has the last queries, and about so many pairs."""
    queries, keys = task.queries, task.keys
    kept = bisect_left(range(len(queries)), -pairs, key=lambda n: -seen(queries[n:], keys).pairs)
    return seen(queries[:kept], keys), seen(queries[kept:], keys)


def _level(phase: Step, excess: float, seen: Seen, fewest_keys: float) -> Step:
    """Take work from the ranks that have more than `excess` above the mean, and give the loans of each idle one."""
    loads, loans = [*map(_load, phase)], [list[Job]() for _ in phase]
    mean = sum(loads) / len(loads)
    slack = min(excess, mean / 4)
    idle = sorted((rank for rank, load in enumerate(loads) if mean - load > slack), key=lambda rank: -loads[rank])
    for rank in sorted(range(len(phase)), key=lambda rank: -loads[rank]):
        while idle and loads[rank] - mean > excess:
            helper, job = idle[-1], max(phase[rank], key=lambda each: each.task.pairs)
            kept, lent = _split(job.task, min(loads[rank] - mean, mean - loads[helper]), seen)
            travelling = len(lent.queries) * (job.query_owner != helper) + len(lent.keys) * (job.key_owner != helper)
            if not lent.pairs or 2 * lent.pairs < fewest_keys * travelling:
                break
            phase[rank][phase[rank].index(job)] = job._replace(task=kept)
            loans[helper].append(job._replace(task=lent))
            loads[rank], loads[helper] = loads[rank] - lent.pairs, loads[helper] + lent.pairs
            if mean - loads[helper] <= slack or len(loans[helper]) == _MOST_LOANS:
                idle.pop()
    return loans


def _by_distance(tasks: dict[tuple[int, int], Task], size: int, seen: Seen, fewest_keys: float) -> list[Step]:
    """The step at distance 0 comes first. Of the others, only those in which a rank has work."""
    loads = [0] * size
    for (rank, _), task in tasks.items():
        loads[rank] += task.pairs
    mean, steps = sum(loads) / size, {0: [list[Job]() for _ in range(size)]}

    def add(worker: int, distance: int, job: Job) -> None:
        if job.task.pairs:
            if distance % size not in steps:
                steps[distance % size] = [[] for _ in range(size)]
            steps[distance % size][worker].append(job)

    for rank, other in sorted(tasks, key=lambda pair: -abs(pair[0] - pair[1])):
        task = tasks[rank, other]
        spare = min(task.pairs, loads[rank] - mean, mean - loads[other])
        if spare > min(_SLACK * mean, task.pairs / 4) and len(task.keys) >= fewest_keys:
            task, given = (Task(), task) if spare == task.pairs else _split(task, spare, seen)
            add(other, other - rank, Job(given, rank, other))
            loads[rank], loads[other] = loads[rank] - given.pairs, loads[other] + given.pairs
        add(rank, rank - other, Job(task, rank, other))
    return [steps[distance] for distance in sorted(steps)]


def schedule(queries: Sequence[range], keys: Sequence[range], seen: Seen, fewest_keys: float) -> Schedule:
    """Queries travel only to meet at least `fewest_keys` keys."""
    size, everything = len(queries), range(keys[0].start, max(each.stop for each in keys))
    if size == 1:
        return Schedule([Task(queries[0], keys[0])], [])
    tasks = {
        (rank, other): task
        for rank, reach in enumerate(seen(each, everything).keys for each in queries)
        for other, held in enumerate(keys)
        if held.start < reach.stop and reach.start < held.stop and (task := seen(queries[rank], held)).pairs
    }
    at_home, *steps = _by_distance(tasks, size, seen, fewest_keys)
    # No rank waits for another between its work at home and the first step, so the two are levelled together.
    steps[:1] = [[own + jobs for own, jobs in zip(at_home, steps[0], strict=True)] if steps else at_home]
    excess = _SLACK * sum(task.pairs for task in tasks.values()) / size
    for step in steps if fewest_keys <= len(everything) else ():
        for jobs, loans in zip(step, _level(step, excess, seen, fewest_keys), strict=True):
            jobs[:] = [job for job in (*jobs, *loans) if job.task.pairs]
    own = [next((job for job in jobs if job[1:] == (rank, rank)), None) for rank, jobs in enumerate(steps[0])]
    steps[0] = [[job for job in jobs if job is not home] for jobs, home in zip(steps[0], own, strict=True)]
    return Schedule([job.task if job else Task() for job in own], [step for step in steps if any(step)])
