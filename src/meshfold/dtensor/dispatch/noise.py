"""Random ops. They give the numbers of one process that has the first rank's seed, however the ranks are seeded.

For that, each rank draws the whole tensor from the state of the first one's generator, and keeps its part. Where that
would cost too much, as for dropout, each shard seeds a stream of its own from its first replica's state and its number.
All of this follows from the generators' states, so a checkpoint, which restores those, draws the same noise again.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor, stack
from meshfold.dtensor import boundary, calls, partials
from meshfold.dtensor.boundary import Exit, as_meta, communicator, is_here, layout_of, memory_order
from meshfold.dtensor.dispatch.derived import Pointwise
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Operand, Runs, Tensors
from meshfold.engine.registry import Declaration
from meshfold.folds import is_accelerator
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.errors import fail_together
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext

# Each element draws for itself.
_NAMES = frozenset(
    {"bernoulli", "binomial", "cauchy", "exponential", "geometric", "log_normal", "native_dropout", "normal"}
    | {"poisson", "rand_like", "randint_like", "randn_like", "random", "uniform", "_standard_gamma"}
)
# How many numbers these take from the generator depends on their operands' values, or they run on every activation.
_BY_SHARD = frozenset({"binomial", "poisson", "_standard_gamma", "native_dropout"})
MOST_DRAWN_WHOLE = 1 << 25  # elements. The latents of 129 frames of 720p video have under a quarter of that.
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


def _own_seed(generator: torch.Generator, shard: int) -> int:
    """The generator moves on by one number, on all ranks alike. The host does not wait for the device."""
    with _drawing:
        state = generator.get_state().numpy().tobytes()
        torch.rand((), generator=generator, device=generator.device)
    return int.from_bytes(hashlib.blake2b(state, digest_size=7, salt=shard.to_bytes(8)).digest())


def _first_state(generator: torch.Generator, group: Group) -> Tensor | None:
    with _drawing:
        first = generator.get_state()
    for mesh_dim in group.mesh_dims:
        first = group.comm.ledger(mesh_dim).of_first(first)
    return first if group.mesh_dims else None


@contextmanager
def _borrowing(generator: torch.Generator, state: Tensor | None) -> Iterator[None]:
    """A generator in another state gets that back afterwards, moved on by one number. No seed is thus lost."""
    with _drawing:
        own = generator.get_state()
        if is_other := state is not None and own.numpy().tobytes() != state.numpy().tobytes():
            generator.set_state(state)
    try:
        yield
    finally:
        if is_other:
            with _drawing:
                generator.set_state(own)
                torch.rand((), generator=generator, device=generator.device)


@contextmanager
def first_ranks_state(generator: torch.Generator, group: Group) -> Iterator[None]:
    """Inside, `generator` has the state that it has on the first rank of `group`. Make no collective there."""
    first = _first_state(generator, group)
    with _drawing, _borrowing(generator, first):
        yield


@stack.entrance
def sample(func: Callable[..., Tensor], distribution: object, *args: Any, **kwargs: Any) -> Tensor:
    """For `torch.distributions`, which draws plain noise and then scales it. All ranks must draw the same."""
    spread = [] if torch.compiler.is_compiling() else [x for x in vars(distribution).values() if isinstance(x, DTensor)]
    if not spread or spread[0].is_meta or not is_here(spread[0]) or dispatch.is_capturing(spread[0].device.type):
        return func(distribution, *args, **kwargs)
    mesh, generator = spread[0].device_mesh, dispatch.default_generator(spread[0].device)
    with _borrowing(generator, _first_state(generator, Group(communicator(mesh), tuple(range(mesh.ndim))))):
        return func(distribution, *args, **kwargs)


def shared_seed(generator: torch.Generator, group: Group) -> int:
    """A seed that is the same on all ranks of `group`."""
    with first_ranks_state(generator, group):
        return _own_seed(generator, 0)


def replicas(context: RankContext) -> Group:
    """The ranks that do the same work."""
    return Group(
        context.comm, tuple(m for m, n in enumerate(context.comm.shape) if n > 1 and m not in context.plan.splits)
    )


def _generator(given: Iterable[object], device: torch.device) -> torch.Generator:
    return next((x for x in given if isinstance(x, torch.Generator)), None) or dispatch.default_generator(device)


def _taken_from_first(group: Group, drawn: Tensors) -> Tensors:
    """A graph can neither read nor set a generator. So in one, the first rank sends what it has drawn."""
    return [x.copy_(group.owned(group.once(x))) if group.mesh_dims else x for x in drawn]


def of_first_rank(work: Callable[[], Any], mesh: DeviceMesh, op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """Run a random op on whole tensors."""
    everyone, like = Group(communicator(mesh), tuple(range(mesh.ndim))), tensors_in(*args)[0]
    if like.is_meta:
        return work()
    if dispatch.is_capturing(mesh.device_type):
        _taken_from_first(everyone, tensors_in(result := work()))
        return result
    with first_ranks_state(_generator((*args, *kwargs.values()), like.device), everyone):
        return work()


class _Noise(Pointwise):
    runs = Runs.ALWAYS

    def __init__(self, outputs: int, /, *args: Operand | Any, **kwargs: Operand | Any) -> None:
        super().__init__(outputs, *args, **kwargs)
        self.generators = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]

    def _for_all_shards(self, context: RankContext, group: Group, inputs: Tensors) -> Tensors:
        """A graph cannot seed a generator. So each rank draws for all, and keeps its own."""
        layout = context.output_layout()
        own, largest = (layout.local_shape(each) for each in (context.coordinate, (0,) * len(context.coordinate)))
        padding = [n for size, most in zip(own[::-1], largest[::-1], strict=True) for n in (0, most - size)]
        stacked = [torch.constant_pad_nd(x.expand(own), padding).expand(group.size, *largest).clone() for x in inputs]
        return [x[group.rank][tuple(map(slice, own))] for x in self.native(context.call, stacked)]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        group = Group(context.comm, tuple(context.plan.splits))
        if inputs[0].is_meta:
            return self.native(context.call, inputs)
        if dispatch.is_capturing(context.comm.device_type):
            drawn = (
                self._for_all_shards(context, group, inputs) if group.mesh_dims else self.native(context.call, inputs)
            )
            return _taken_from_first(replicas(context), drawn)
        generator = _generator(self.generators, inputs[0].device)
        with (
            first_ranks_state(generator, replicas(context)),
            seeded(generator, _own_seed(generator, group.rank)) if group.mesh_dims else nullcontext(),
        ):
            return self.native(context.call, inputs)


def _without_drawing(op: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    generator = _generator((*args, *kwargs.values()), tensors_in(*args)[0].device)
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


def draws(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = {each.name: each.default for each in dispatch.parameters(op)}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return all(given.get(name) not in (0, False) for name in ("dropout", "dropout_p", "train", "training"))


def is_elementwise(op: dispatch.Overload) -> bool:
    return dispatch.op_name(op).removesuffix("_") in _NAMES and not dispatch.out_names(op)


def _layout_if_drawn_whole(op: dispatch.Overload, given: Tensors) -> Layout | None:
    """That of the result, if each rank can draw all of it."""
    name, spread = dispatch.op_name(op), [x for x in given if isinstance(x, DTensor)]
    mesh = spread[0].device_mesh
    if name in _BY_SHARD or spread[0].is_meta or dispatch.is_capturing(mesh.device_type):
        return None
    if name == "bernoulli_" and stack.is_called_by_pytorch():  # That is dropout on the CPU.
        return None
    shape = torch.broadcast_shapes(*(x.shape for x in given))
    layouts = (layout_of(x, mesh) for x in given[: 1 if dispatch.mutates(op) else None] if x.shape == shape)
    usable = (each for each in layouts if any(each.cuts) and not each.is_pending)
    return next(usable, None) if 0 < shape.numel() <= MOST_DRAWN_WHOLE else None


def _drawn_whole(layout: Layout, op: dispatch.Overload, args: Args, kwargs: Kwargs) -> DTensor:
    given = tensors_in(*args, *kwargs.values())
    mesh = next(x.device_mesh for x in given if isinstance(x, DTensor))
    comm, has_template = communicator(mesh), dispatch.mutates(op) or dispatch.op_name(op).endswith("_like")
    held = [layout.held(dim, comm.coordinate) for dim in range(len(layout.shape))]

    def whole(position: int, x: Tensor) -> Tensor:
        """The order of the draws follows the strides. Other ranks' elements are ones, which suit any parameter."""
        if not isinstance(x, DTensor):
            return x
        if (x.shape, x.placements) != (layout.shape, layout.placements):
            return boundary.whole(x, mesh)
        made = torch.empty_like(as_meta(x), device=x.device)
        if dispatch.mutates(op) and made.is_contiguous() and not x.is_contiguous():  # The CPU then draws one by one.
            made = made.new_empty(*x.shape, 2)[..., 0]
        if position or not has_template:
            places = torch.meshgrid([each.indices(x.device) for each in held], indexing="ij")
            made.fill_(1).index_put_(places, dtensor.local_of(x))
        return made

    args, kwargs = replaced(args, kwargs, [whole(n, x) for n, x in enumerate(given)])
    generator, everyone = _generator((*args, *kwargs.values()), given[0].device), Group(comm, tuple(range(mesh.ndim)))

    def draw() -> Tensor:
        with _drawing, _borrowing(generator, first):
            drawn: Tensor = op(*args, **kwargs)
        return drawn

    first = _first_state(generator, everyone)
    reads_values = len(given) > has_template and not is_accelerator(comm.device_type)
    own = fail_together(draw, comm, everyone.mesh_dims) if reads_values else draw()
    order = memory_order(own)
    for dim, indices in enumerate(held):
        own = indices.take(own, dim)
    result = replace(layout, dtype=own.dtype)
    return Exit(mesh, result, result, order).wrap(own.clone())


def run(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    layout = _layout_if_drawn_whole(op, tensors_in(*args, *kwargs.values()))
    result = _drawn_whole(layout, op, args, kwargs) if layout else calls.call(_declaration(op), op, args, kwargs)
    if not dispatch.mutates(op):
        return result
    partials.overwrite(args[0], result)
    return args[0]
