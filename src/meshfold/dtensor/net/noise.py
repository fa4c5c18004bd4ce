"""Random ops. With equal seeds, shards get independent noise, replicas the same, and the generators stay in step."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.dtensor import calls, pending
from meshfold.dtensor.net.derived import Pointwise
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Operand, Runs, Tensors
from meshfold.engine.registry import Declaration
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.plan.context import RankContext

# Each element draws for itself.
_NAMES = frozenset(
    {"bernoulli", "binomial", "cauchy", "exponential", "geometric", "log_normal", "native_dropout", "normal"}
    | {"poisson", "rand_like", "randint_like", "randn_like", "random", "uniform", "_standard_gamma"}
)
_drawing = threading.RLock()  # ranks that are threads share the default generator


@contextmanager
def seeded(generator: torch.Generator, seed: int) -> Iterator[None]:
    """Afterwards, the generator is as it was."""
    with _drawing:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)


def own_seed(generator: torch.Generator, shard: int) -> int:
    """The generator moves on by one number, on all ranks alike. The host does not wait for the device."""
    with _drawing:
        state = generator.get_state().numpy().tobytes()
        torch.rand((), generator=generator, device=generator.device)
    return int.from_bytes(hashlib.blake2b(state, digest_size=7, salt=shard.to_bytes(8)).digest())


class _Noise(Pointwise):
    runs = Runs.WHEN_SPLIT

    def __init__(self, outputs: int, /, *args: Operand | Any, **kwargs: Operand | Any) -> None:
        super().__init__(outputs, *args, **kwargs)
        self.generator = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), None)

    def _for_all_shards(self, context: RankContext, group: Group, inputs: Tensors) -> Tensors:
        """A graph cannot seed a generator. So each rank draws for all, and keeps its own."""
        layout = context.output_layout()
        own, largest = (layout.local_shape(each) for each in (context.coordinate, (0,) * len(context.coordinate)))
        padding = [n for size, most in zip(own[::-1], largest[::-1], strict=True) for n in (0, most - size)]
        stacked = [torch.constant_pad_nd(x.expand(own), padding).expand(group.size, *largest).clone() for x in inputs]
        return [x[group.rank][tuple(map(slice, own))] for x in self.native(context.call, stacked)]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        group = Group(context.comm, tuple(context.plan.splits))
        if dispatch.is_recording() or inputs[0].is_meta:
            return self._for_all_shards(context, group, inputs)
        generator = self.generator or dispatch.default_generator(inputs[0].device)
        with seeded(generator, own_seed(generator, group.rank)):
            return self.native(context.call, inputs)


def _without_drawing(op: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    given = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator))
    generator = next(given, None) or dispatch.default_generator(args[isinstance(args[0], float | int)].device)
    with _drawing:
        state = generator.get_state()
        try:
            return op(*args, **kwargs)
        finally:
            generator.set_state(state)


@cache
def _declaration(op: dispatch.Overload) -> Declaration:
    decide = partial(_Noise, dispatch.fresh_tensors_returned(op) or 1)
    return Declaration(dispatch.op_name(op), decide, on_miniatures(partial(_without_drawing, op)))


def is_noise(op: dispatch.Overload) -> bool:
    return dispatch.op_name(op).removesuffix("_") in _NAMES and not dispatch.out_names(op)


def run(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    result = calls.call(_declaration(op), op, args, kwargs)
    if not dispatch.mutates(op):
        return result
    pending.overwrite(args[0], result)
    return args[0]
