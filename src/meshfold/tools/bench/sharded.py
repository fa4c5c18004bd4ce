"""Ops along a sharded dim, against stock DTensor. Every rank runs this."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

from meshfold._switch import enabled
from meshfold._torch import dtensor
from meshfold.tools.bench.race import Contender, Row, Settings, agree, race, require_agreement, tensors_of
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

Work = Callable[..., Any]
_SMALL_CALLS = 1000


def _loss_step(x: Tensor, labels: Tensor) -> Any:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(leaf, labels), leaf)


def _finished(work: Work, *args: Tensor) -> list[Tensor]:
    """`Partial` sums and collectives in flight count too."""
    results = tensors_of(work(*args))
    for n, x in enumerate(results):
        if isinstance(x, DTensor):
            if any(each.is_partial() for each in x.placements):
                results[n] = x = x.redistribute(placements=[Replicate()])
            dtensor.local_of(x)
    return results


def _after_a_gather(work: Work, *args: DTensor) -> Any:
    return work(*(x.full_tensor() for x in args))


class Arena:
    def __init__(self, mesh: DeviceMesh, settings: Settings) -> None:
        self.mesh, self.settings = mesh, settings

    def wait(self) -> None:
        self.settings.wait()
        dist.barrier()

    def _shards(self, results: list[Any], expected: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's part of each. Gathering a wrong result could fail halfway."""
        parts = [distribute(whole, self.mesh, x.placements) for x, whole in zip(results, expected, strict=True)]
        return [*map(dtensor.local_of, results)], [*map(dtensor.local_of, parts)]

    def _stock_is_right(self, call: Callable[[], list[Tensor]], expected: list[Tensor]) -> bool:
        try:
            verdict = agree(*self._shards(call(), expected))
        except (RuntimeError, NotImplementedError, AssertionError):
            verdict = False
        dist.all_reduce(votes := torch.tensor(int(verdict), device=self.settings.device), dist.ReduceOp.MIN)
        return bool(votes)

    def duel(self, name: str, work: Work, *placed: tuple[Tensor, int | None], context: Any = nullcontext) -> Row:
        """Each tensor comes with the dim to shard."""
        args = [distribute(x, self.mesh, [Replicate() if dim is None else Shard(dim)]) for x, dim in placed]
        expected, call = tensors_of(work(*(x for x, _ in placed))), partial(_finished, work, *args)
        with enabled():
            require_agreement(name, *self._shards(call(), expected))
        with context():
            stock = call if self._stock_is_right(call, expected) else None
        peer = "a gather" if stock is None else "stock" if context is nullcontext else "loss_parallel"
        contenders = {
            "peer": Contender(stock or partial(_after_a_gather, work, *args), context),
            "meshfold": Contender(call, enabled),
        }
        seconds, sent = race(contenders, self.settings.rounds, self.wait), {}
        for who, (run, inside) in contenders.items():
            with inside(), Meter() as meter:
                run()
            sent[f"{who} sent bytes"] = meter.sent
        times = {f"{who} seconds": each for who, each in seconds.items()}
        return {"work": name, "against": peer, **times, "ratio": seconds["peer"] / seconds["meshfold"], **sent}


FOLDS: dict[str, Work] = {
    "var": torch.var,
    "logsumexp": torch.logsumexp,
    "softmax": torch.softmax,
    "topk": lambda x, dim: x.topk(min(50, x.shape[dim]), dim).values,
    "argmax": torch.argmax,
}


def main_ops(arena: Arena) -> Iterator[Row]:
    x = arena.settings.randn(512, 65536)
    labels, weight = torch.randint(x.shape[1], (512,), device=x.device), x[0].clone()
    for name, fold in FOLDS.items():
        yield arena.duel(name, partial(fold, dim=1), (x, 1))
    yield arena.duel("cross entropy + backward", _loss_step, (x, 1), (labels, None))
    yield arena.duel("cross entropy + backward", _loss_step, (x, 1), (labels, None), context=loss_parallel)
    yield arena.duel("layer norm", lambda x, w: F.layer_norm(x, w.shape, w, w), (x, 1), (weight, 0))
    yield arena.duel("cumsum", lambda x: x.cumsum(1), (x, 1))
    yield arena.duel("median", lambda x: x.median(1).values, (x, 1))
    yield arena.duel("sort", lambda x: x.sort(dim=1, stable=True), (x[:64].contiguous(), 1))
    yield arena.duel("sort of one row", lambda x: x.sort(stable=True), (x[:64].flatten(), 0))
    yield arena.duel("sort of short rows", lambda x: x.sort(dim=1, stable=True), (x[:64].view(-1, 256), 1))
    image, filters = arena.settings.randn(4, 16, 1024, 256), torch.randn(16, 16, 3, 3, device=x.device)
    yield arena.duel("conv 3x3", lambda x, w: F.conv2d(x, w, padding=1), (image, 2), (filters, None))


def other_layouts(arena: Arena) -> Iterator[Row]:
    randn = arena.settings.randn
    layouts: dict[str, tuple[Callable[[], Tensor], int]] = {
        "bfloat16": (lambda: randn(128, 65536, dtype=torch.bfloat16), 1),
        "short rows": (lambda: randn(131072, 64), 1),
        "one row": (lambda: randn(1, 1 << 23), 1),
        "columns": (lambda: randn(65536, 128), 0),
        "transposed": (lambda: randn(65536, 128).T, 1),
    }
    for layout, (make, dim) in layouts.items():
        x = make()
        for name, fold in FOLDS.items():
            yield arena.duel(f"{name}, {layout}", partial(fold, dim=dim), (x, dim))


def small_ops(arena: Arena) -> Iterator[Row]:
    x = distribute(torch.randn(8, 64, device=arena.settings.device), arena.mesh, [Shard(0)])
    leaf = x.clone().requires_grad_()
    works: dict[str, Callable[[], Tensor]] = {
        "softmax along another dim": lambda: x.softmax(1),
        "the same, recorded by autograd": lambda: leaf.softmax(1),
        "sum along another dim, recorded": lambda: leaf.sum(1),
        "add, which is DTensor's": lambda: x + x,
        "view, which is DTensor's": lambda: x.view(8, 8, 8),
        "slice of another dim": lambda: x[:, 1:],
    }
    for name, work in works.items():

        def many(work: Callable[[], Tensor] = work) -> None:
            for _ in range(max(_SMALL_CALLS // arena.settings.shrink, 1)):
                work()

        took = race({"peer": Contender(many), "ours": Contender(many, enabled)}, 4 * arena.settings.rounds, arena.wait)
        peer, ours = (each / max(_SMALL_CALLS // arena.settings.shrink, 1) for each in took.values())
        yield {"work": name, "stock seconds": peer, "meshfold seconds": ours, "ratio": peer / ours}


def _peak(call: Callable[[], Any]) -> int:
    with (meter := Meter()):
        call()
    return meter.peak_bytes


def memory(arena: Arena) -> Iterator[Row]:
    """The most tensor memory that a rank holds for the loss, against its shard of the logits and of their gradient."""
    whole = arena.settings.randn(512, 65536)
    labels = distribute(torch.randint(whole.shape[1], (512,), device=whole.device), arena.mesh, [Replicate()])
    x = distribute(whole, arena.mesh, [Shard(1)])
    shard = dtensor.local_of(x).nbytes
    for name, context in (("stock", nullcontext), ("loss_parallel", loss_parallel), ("meshfold", enabled)):
        with context():
            peak = shard + _peak(partial(_loss_step, x, labels))
        yield {"cross entropy + backward": name, "peak bytes": peak, "of shard and gradient ratio": peak / (2 * shard)}


def growth(arena: Arena) -> Iterator[Row]:
    """Meshfold alone, on rows ten times as long."""
    works: dict[str, Work] = {**FOLDS, "cumsum": torch.cumsum, "median": torch.median, "sort": torch.sort}
    short = arena.settings.randn(32, 100_000)
    sizes = [
        distribute(each, arena.mesh, [Shard(1)]) for each in (short, torch.randn(32, 10 * short.shape[1]).to(short))
    ]
    for name, work in works.items():
        calls = [partial(_finished, partial(work, dim=1), x) for x in sizes]
        with enabled():
            rounds = min(arena.settings.rounds, 3)
            before, after = race({str(n): Contender(each) for n, each in enumerate(calls)}, rounds, arena.wait).values()
            small, large = map(_peak, calls)
        yield {"work": name, "time ratio": after / before, "memory ratio": large / small}


SUITES = {"mesh": main_ops, "layouts": other_layouts, "small": small_ops, "memory": memory, "growth": growth}
