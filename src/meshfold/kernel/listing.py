"""The IR after each pass, as text."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from meshfold.folds import TypedFold
from meshfold.kernel.frontend.graph import Graph
from meshfold.kernel.ir import instructions, statements
from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.loops import Dim, Mode, fixed_extent
from meshfold.kernel.ir.nodes import Address, Attribute, FoldOver, Node, Place, Sources, walk
from meshfold.kernel.passes.schedule import Loops
from meshfold.kernel.passes.stage import Stage
from meshfold.kernel.pipeline import Pipeline
from meshfold.kernel.targets.printing import TYPES, name


def _attribute(attr: Attribute | Mode) -> str:
    match attr:
        case Address(buffer, strides):
            return f"buffer {buffer}, strides {strides}"
        case FoldOver(fold, dims):
            return f"{_attribute(fold)} over {dims}"
        case Place(strides, offset):
            return str((strides, offset))
        case Sources(dims):
            return str(dims)
        case torch.dtype():
            return TYPES[attr]
        case Mode():
            return attr.value
    return type(attr).__name__ if isinstance(attr, TypedFold) else str(attr)


def _values(roots: Iterable[Node], names: Mapping[Node, str]) -> Iterator[str]:
    for each in walk(roots):
        shown = [*([] if each.attr is None else [_attribute(each.attr)]), *(names[arg] for arg in each.args)]
        yield f"{names[each]}: {TYPES[each.dtype]}{list(each.shape) or ''} = {each.op}({', '.join(shown)})"


def _numbered(prefix: str) -> "defaultdict[object, str]":
    numbers = itertools.count()
    return defaultdict(lambda: f"{prefix}{next(numbers)}")


def _graph(outputs: Sequence[Node]) -> Iterator[str]:
    names = {each: f"t{n}" for n, each in enumerate(walk(outputs))}
    yield from _values(outputs, names)
    yield f"return {', '.join(names[each] for each in outputs)}"


def _stage(stage: Stage, sizes: Sequence[int]) -> Iterator[str]:
    yield "axes " + ", ".join(f"{'r' if each else 'k'}{n} ({sizes[n]})" for n, each in enumerate(stage.reduced))
    yield from _values(dict(stage.writes).values(), names := stage.names())
    yield from (f"out{n} = {names[value]}" for n, (_, value) in enumerate(stage.writes))


def _loop(dim: Dim) -> str:
    return f"{dim.name}{f' < {extent}' if (extent := fixed_extent(dim)) else ''}: {dim.mode.value}"


def _schedule(loops: Loops) -> Iterator[str]:
    for depth, dim in enumerate(loops.order):
        yield "  " * depth + _loop(dim) + "  # the tile starts" * (dim in loops.tile[:1])


class _Nest:
    def __init__(self, stage: Stage) -> None:
        self._slots, self._first_output = _numbered("s"), stage.writes[0][0]

    def _expression(self, value: Node, depth: int = 3) -> str:
        if value.op is Kind.READ:
            return self._slots[value.slot]
        if value.op in (Kind.LOAD, Kind.CONST):
            return f"in{value.index}" if value.op is Kind.LOAD else str(value.literal)
        op = value.combiner if value.op is Kind.REDUCE else value.op
        return f"{op}({', '.join(self._expression(arg, depth - 1) for arg in value.args) if depth else '...'})"

    def lines(self, body: statements.Body) -> Iterator[str]:
        for each in body:
            match each:
                case statements.Loop(dim, inner):
                    yield from (f"for {_loop(dim)}", *(f"  {line}" for line in self.lines(inner)))
                case statements.Declare(slots):
                    yield "declare " + ", ".join(f"{self._slots[x]}{[d.name for d in x.private] or ''}" for x in slots)
                case statements.Update(slots, values) | statements.Reduce(slots, values):
                    tile = f" over {', '.join(dim.name for dim in each.tile)}" if hasattr(each, "tile") else ""
                    pairs = zip(slots, values, strict=True)
                    yield from (f"{self._slots[slot]} = {self._expression(value)}{tile}" for slot, value in pairs)
                case statements.Write(accesses, values, only_if):
                    when = f"if {self._slots[only_if]}: " if only_if else ""
                    for access, value in zip(accesses, values, strict=True):
                        yield f"{when}out{access - self._first_output} = {self._expression(value)}"
                case statements.Share(slot, value):
                    yield f"shared {self._slots[slot]} = {self._expression(value)}"
                case statements.Fetch(slot, value):
                    yield f"fetch {self._slots[slot]} = {self._expression(value)}"
                case statements.Commit() | statements.Await():
                    yield type(each).__name__.lower()
                case statements.Multiply(slot, left, right):
                    yield f"{self._slots[slot]} += mma({self._expression(left)}, {self._expression(right)})"
                case statements.Combine(_, slots, owner, everywhere):
                    kind = "all-reduce" if everywhere else "reduce"
                    yield f"{self._slots[owner]} = {kind} {', '.join(self._slots[slot] for slot in slots)}"


def _instructions(body: Sequence[instructions.Instruction]) -> Iterator[str]:
    for each in body:
        if isinstance(each, instructions.For | instructions.If):
            if isinstance(each, instructions.For):
                yield f"{'parallel ' * each.parallel}for {each.index.name} in {name(each.start)}..{name(each.stop)}"
            else:
                yield f"if {'' if each.expected else 'not '}{name(each.condition)}"
            yield from (f"  {line}" for line in _instructions(each.body))
        elif isinstance(each, instructions.Allocate):
            yield f"{each.buffer.name} = allocate({name(each.size)})"
        else:
            shown = [*([] if each.attr is None else [_attribute(each.attr)]), *map(name, each.args)]
            target = f"{each.target.name} = " if isinstance(each, instructions.Let) else ""
            yield f"{target}{each.op}({', '.join(shown)})"


def passes(graph: Graph, pipelines: Sequence[Pipeline], blocks: str) -> dict[str, str]:
    kernels = [kernel for each in pipelines for kernel in each.kernels]
    found: dict[str, Iterable[Iterable[str]]] = {
        "trace": [_graph([value for value, _ in graph.outputs])],
        **({"blocks": [[blocks]]} if blocks else {}),
        "segment": (
            [f"domain {list(domain.shape)}, reduced {list(domain.reduced)}", *_graph([each.value for each in results])]
            for pipeline in pipelines
            for domain, results in pipeline.segments
        ),
        "stage": (_stage(stage, binding.extents) for each in pipelines for stage, binding in each.stages),
        "schedule": (_schedule(each.loops) for each in kernels),
        "nest": (_Nest(each.loops.stage).lines(each.nest) for each in kernels),
        "indexing": (_instructions(each.program.body) for each in kernels),
        "source": ([each.source] for each in kernels),
    }
    return {key: "\n\n".join("\n".join(lines) for lines in parts) for key, parts in found.items()}
