"""Show, op by op, what a function sends under meshfold, and what stock DTensor would send."""

import math
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.overrides import TorchFunctionMode

from meshfold._switch import enabled
from meshfold._torch import dispatch, dtensor, hook, spellings, stack
from meshfold._torch.comm import groups
from meshfold.dtensor.boundary import Exit, layout_of
from meshfold.dtensor.dispatch.table import DECLARED, bypassed, running_way
from meshfold.mesh.comm.communicator import running_mechanism
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.reports import GatherWarning, format_bytes
from meshfold.tools.memory import MOST_RANKS, is_imagining, is_wrapped_on_meta, peak_of
from meshfold.tools.meter import Listener
from meshfold.tools.tables import table

Transfers = list[groups.Transfer]
Placements = Sequence[Sequence[Placement] | None]

MOST_ELEMENTS = 2**56  # so that the bytes of a widened copy can be counted in 64 bits

_FOOTNOTE = (
    "Bytes are those that this rank sends. Stock DTensor may leave a result Partial, and its values are not checked."
)


@dataclass
class Step:
    """One op. Each cost is a list of transfers, or says why there is none."""

    op: str
    placements: str = ""
    algorithms: dict[str, None] = field(default_factory=dict)
    ways: dict[str, None] = field(default_factory=dict)  # rows of the dispatcher's table
    forward: Transfers = field(default_factory=list)
    backward: Transfers | str | None = None
    stock_forward: Transfers | str = ""
    stock_backward: Transfers | str | None = None


class _Ear(Listener):
    """Adds each collective to the step that is running. Outside one, it is a move that the user asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.running: Step | None = None

    def heard(self, transfer: groups.Transfer | None) -> None:
        if transfer is None:
            return
        step = self.running or Step(
            stack.outermost_op(stack.library_frames(stack.outward(sys._getframe()))) or transfer.name
        )
        step.forward.append(transfer)
        step.algorithms[running_mechanism.get() or "collective"] = None
        if step is not self.running:
            step.stock_forward = step.forward
            self.steps.append(step)


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in dispatch.tree_flatten(values)[0] if isinstance(x, Tensor)]


def _shown(tensors: Sequence[Tensor]) -> str:
    def one(x: Tensor) -> str:
        placed = ",".join(map(str, x.placements)) if isinstance(x, DTensor) else "plain"
        return f"{list(x.shape)} {placed}".replace(", ", ",")

    return "; ".join(dict.fromkeys(map(one, tensors)))


def _blank(layout: Layout, mesh: DeviceMesh) -> DTensor:
    shape = layout.local_shape(tuple(mesh.get_coordinate() or ()))
    return Exit(mesh, layout, layout).wrap(torch.empty(shape, dtype=layout.dtype, device="meta"))


def _needs_values(error: Exception) -> bool:
    return bool(re.search(r"(?<!tensor)meta(?!data)|data-dependent", str(error), re.IGNORECASE))


def _replayed(function: hook.Function, call: Any, ear: _Ear) -> tuple[Transfers | str, Transfers | str | None]:
    """The forward and backward transfers of a call on tensors without data."""
    mesh, leaves = next(x.device_mesh for x in _tensors(call) if isinstance(x, DTensor)), list[Tensor]()

    def stand_in(x: Tensor) -> Tensor:
        made = dtensor.without_data(x) if isinstance(x, DTensor) else _blank(layout_of(x, mesh), mesh)
        leaves.extend([made.requires_grad_()] if x.requires_grad and torch.is_grad_enabled() else [])
        return made

    def measured(work: Callable[[], Any]) -> tuple[Any, Transfers | str]:
        ear.running = step = Step("")
        try:
            return work(), step.forward
        except Exception as error:  # stock DTensor fails in many ways, and that is the answer
            return None, "unknown" if _needs_values(error) else "raises"

    args, kwargs = dispatch.tree_map_only(Tensor, stand_in, call)
    result, forward = measured(lambda: function(*args, **kwargs))
    outputs = [x for x in _tensors(result) if isinstance(x, DTensor) and x.requires_grad]
    if not outputs or not leaves:
        return forward, None
    seeds = [_blank(layout_of(x, x.device_mesh).settled(), x.device_mesh) for x in outputs]
    return forward, measured(lambda: torch.autograd.grad(outputs, leaves, seeds, allow_unused=True))[1]


@contextmanager
def _noting_ways(step: Step) -> Iterator[None]:
    before = running_way.set(step.ways.setdefault)
    try:
        yield
    finally:
        running_way.reset(before)


class _Stepper(TorchFunctionMode):
    def __init__(self, ear: _Ear) -> None:
        super().__init__()
        self._ear = ear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, ear = (args, kwargs or {}), self._ear
        if not hook.is_heard() or not any(isinstance(x, DTensor) for x in _tensors(call)):
            return func(*args, **call[1])
        ear.running = step = Step(stack.function_name(func))
        try:
            with _noting_ways(step):
                result = func(*args, **call[1])
            outputs = _tensors(args[:1] if func is Tensor.__setitem__ else result)
            if step.forward or (outputs and step.op not in ("get", "requires_grad_", "detach")):
                step.placements = f"{_shown(_tensors(call))} -> {_shown(outputs)}"
                ear.steps.append(step)
                if step.op not in ("backward", "grad"):
                    self._compare(step, func, call, any(x.requires_grad for x in outputs))
            return result
        finally:
            ear.running = None

    def _compare(self, step: Step, function: hook.Function, call: Any, differentiable: bool) -> None:
        with torch.set_grad_enabled(differentiable and not _tensors(spellings.written(function, *call))):
            if torch.is_grad_enabled():
                step.backward = _replayed(function, call, self._ear)[1]
            with bypassed():
                step.stock_forward, step.stock_backward = _replayed(function, call, self._ear)


def check_shape(shape: Sequence[int]) -> None:
    if math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise ValueError(f"explain takes tensors of at most {MOST_ELEMENTS:,} elements, got the shape {list(shape)}")


@contextmanager
def _placed(args: Any, mesh: Mapping[str, int] | Sequence[int], placements: Placements) -> Iterator[Any]:
    names, shape = (list(mesh), list(mesh.values())) if isinstance(mesh, Mapping) else (None, list(mesh))
    tensors, remaining = _tensors(args), iter(placements)
    if not shape or min(shape) < 1:
        raise ValueError(f"explain needs a mesh of positive sizes, got {mesh}")
    if math.prod(shape) > MOST_RANKS:
        raise ValueError(f"explain takes a mesh of at most {MOST_RANKS:,} ranks, got {mesh}")
    for x in tensors:
        check_shape(x.shape)
    if len(placements) != len(tensors) or any(own is not None and len(own) != len(shape) for own in placements):
        raise ValueError(f"explain needs {len(tensors)} lists with a placement for each of {len(shape)} mesh dims")

    def place(x: Tensor) -> Tensor:
        given = next(remaining)
        own = list(given or [Replicate()] * len(shape))
        for n, sharding in enumerate(map(dtensor.sharding, own)):
            if sharding and not -x.ndim <= sharding[0] < x.ndim:
                raise ValueError(f"explain cannot shard dim {sharding[0]} of a tensor of shape {list(x.shape)}")
            own[n] = dtensor.make_shard(sharding[0] % x.ndim, sharding[1]) if sharding else own[n]
        layout = Layout(tuple(shape), tuple(own), tuple(x.shape), x.dtype)
        return _blank(layout, imagined).requires_grad_(x.requires_grad)

    with groups.imagined_mesh(shape, names) as imagined:
        yield dispatch.tree_map_only(Tensor, place, args)


def steps(
    fn: Callable[..., Any],
    args: Sequence[Any],
    mesh: Mapping[str, int] | Sequence[int] | None = None,
    placements: Placements | None = None,
) -> list[Step]:
    if (mesh is None) != (placements is None):
        raise ValueError("explain needs both mesh and placements, or neither")
    if mesh is not None and placements is not None:
        with _placed(tuple(args), mesh, placements) as placed:
            try:
                return steps(fn, placed)
            except (RuntimeError, NotImplementedError) as error:
                if _needs_values(error):
                    error.add_note("From shapes alone, explain cannot follow what depends on values. Give it DTensors.")
                raise
    with enabled(), warnings.catch_warnings(action="ignore", category=GatherWarning), _Ear() as ear, _Stepper(ear):
        fn(*args)
    return cast(list[Step], ear.steps)


def sent(cost: Transfers | str | None) -> int:
    return sum(each.sent for each in cost) if isinstance(cost, list) else 0


def _cost(cost: Transfers | str | None) -> list[str]:
    if not isinstance(cost, list):
        return [cost or "", ""]
    counts = Counter(each.name for each in cost)
    return [format_bytes(sent(cost)), ", ".join(f"{count} {name}" for name, count in counts.items())]


def explanation(found: Sequence[Step]) -> str:
    if not found:
        return "No op on a DTensor was called."
    rows = [["op", "algorithm", "meshfold", "collectives", "stock", "collectives"]]
    for step in found:
        rows.append([step.op, ", ".join(step.algorithms) or "local", *_cost(step.forward), *_cost(step.stock_forward)])
        if step.backward is not None:
            rows.append(["  backward", "", *_cost(step.backward), *_cost(step.stock_backward)])
    compared = [step for step in found if step.stock_forward != ""]
    ours = sum(sent(step.forward) + sent(step.backward) for step in compared)
    stock = [cost for step in compared for cost in (step.stock_forward, step.stock_backward)]
    rows.append(
        [
            "all",
            "",
            format_bytes(ours),
            "",
            next((each for each in stock if isinstance(each, str)), format_bytes(sum(map(sent, stock)))),
            "",
        ]
    )
    head, *lines = table(rows, right=(2, 4)).splitlines()
    text, remaining = [head], iter(lines)
    for step in found:
        text += [next(remaining) for _ in range(1 + (step.backward is not None))]
        ways = ", ".join(each for each in step.ways if each != DECLARED)
        text += [f"  {step.placements}" + f"  ({ways})" * bool(ways)] if step.placements else []
    return "\n".join([*text, *remaining, "", _FOOTNOTE])


def _is_about_memory(fn: Callable[..., Any], given: Sequence[Tensor]) -> bool:
    if is_wrapped_on_meta(fn):
        return True
    return not any(isinstance(x, DTensor) for x in given) and (is_imagining.get() or any(x.is_meta for x in given))


def explain(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mapping[str, int] | Sequence[int] | None = None,
    placements: Placements | None = None,
    **kwargs: Any,
) -> None:
    """Print each op of `fn(*args)`: placements, algorithm, collectives and bytes, beside those of stock DTensor.

    On DTensors, all ranks must call this. `fn` runs once, and the first rank prints. With `mesh`, such as
    `{"dp": 128, "tp": 8}`, and `placements`, a list for each tensor, it needs only shapes: use meta tensors.

    For a model from `shard_input` on meta tensors, it instead prints a rank's peak memory in a training step, and the
    lines that hold the most. `fn` is that model, or a function that takes a step with it. See `imagined_mesh`.
    Other keywords are passed on to `fn`.
    """
    if mesh is None and placements is None and _is_about_memory(fn, _tensors((args, kwargs))):
        try:
            print(peak_of(fn, *args, **kwargs))
        except (RuntimeError, NotImplementedError) as error:
            if _needs_values(error):
                error.add_note("On meta tensors, explain cannot follow a model whose shapes depend on values.")
            raise
        return
    text = explanation(steps(partial(fn, **kwargs), args, mesh, placements))
    if mesh is not None or not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        print(text)
