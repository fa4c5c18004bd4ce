"""Find out whether a call treats each row by itself, so that it does not mind the order of the rows.

A declared op does if its `Rule` leaves the row dim free. Any other call runs on meta tensors, and the row dim is
followed through the ATen ops that it comes to: by their rules, by the strides of views, or by their decompositions.
So `1 - x`, `x.rsub(1)` and `torch.stack([x, y], 1)` need no entry anywhere.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, hook, spellings
from meshfold.dtensor import keys
from meshfold.dtensor.boundary import as_meta
from meshfold.dtensor.dispatch import derived, noise
from meshfold.dtensor.handlers import READERS
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.engine.op import Op, Operand, Runs
from meshfold.engine.registry import REGISTRY, Declaration, Recipe
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.rule import Rule, dim_name, parse, term
from meshfold.ops.linalg.matmul import Contraction
from meshfold.ops.reduce.sums import SumOp

# These read no values, and fill their result alike along every dim.
_FILLS = frozenset(
    name
    for fill in ("empty", "empty_strided", "full", "ones", "zeros", "rand", "randn")
    for name in (fill, f"new_{fill}", f"{fill}_like")
)
_COPIES = frozenset({"_to_copy", "copy", "fill", "masked_fill", "zero"})  # PyTorch does not tag these as pointwise.


def _product(pattern: str, has_bias: bool) -> Callable[..., Op]:
    def decide(*args: Any, **kwargs: Any) -> Op:
        operands = [x for x in args if isinstance(x, Operand)]
        left, right = parse(pattern)
        if not has_bias:
            return Contraction((left, right), *operands)
        bias, *factors = operands
        return Contraction(([*left, right[0][len(right[0]) - bias.ndim :]], right), *factors, bias=bias)

    return decide


class _Overwrite(Op):
    """`slice_scatter` or `select_scatter`, whose own forward would go by global positions."""

    def __init__(self, input: Operand, src: Operand, dim: int = 0, *place: Any, **named_place: Any) -> None:
        self.operands, self.dim = (input, src), input.dim(dim)

    def rule(self, dtype: torch.dtype) -> Rule:
        input, src = self.operands
        part = term(input.ndim, {self.dim: "part" * (src.ndim == input.ndim)})
        whole = frozenset({dim_name(self.dim), *{"part"}.intersection(part)})
        return Rule([term(input.ndim), part], [term(input.ndim)], whole=whole)


# The rules of ops that the engine runs by no such rule.
_RULES: Mapping[str, Callable[..., Op]] = {
    "mm": _product("row inner, inner column -> row column", has_bias=False),
    "addmm": _product("row inner, inner column -> row column", has_bias=True),
    "bmm": _product("batch row inner, batch inner column -> batch row column", has_bias=False),
    "baddbmm": _product("batch row inner, batch inner column -> batch row column", has_bias=True),
    "slice_scatter": _Overwrite,
    "select_scatter": _Overwrite,
}


class RowWise(NamedTuple):
    """How a call takes rows in another order."""

    operands: Mapping[int, int]  # the row dims of the call's tensors that must all be in that order, by position
    results: tuple[int | None, ...]  # the dim of each that is then in it too; None if it does not depend on the order
    writes: bool = False  # to its first tensor, which is its result


class _OrderMatters(Exception):
    pass


@lru_cache(maxsize=1)
def _by_spelling(declared: int) -> dict[hook.Function, Declaration]:
    """The number of declarations grows when a user adds a rule."""
    known = REGISTRY | {name: Declaration(name, decide) for name, decide in _RULES.items()}
    return {function: each for name, each in known.items() for function in spellings.spellings(name)}


def declaration_of(function: hook.Function) -> Declaration | None:
    return _by_spelling(len(REGISTRY)).get(function)


def _described(args: Args, kwargs: Kwargs, rows: Mapping[int, int]) -> tuple[Args, Kwargs]:
    """With operands that are sharded along their row dims, which `rows` has by position."""

    def operand(n: int, x: Tensor) -> Operand:
        layout = Layout((2,), (Shard(rows[n]) if n in rows else Replicate(),), tuple(x.shape), x.dtype)
        return Operand(n, layout.shape, x.dtype, False, frozenset([rows[n]] if n in rows else ()), layout)

    return replaced(args, kwargs, [operand(n, x) for n, x in enumerate(tensors_in(*args, *kwargs.values()))])


def _declared_op(function: hook.Function, args: Args, kwargs: Kwargs, rows: Mapping[int, int]) -> Op | None:
    declaration = declaration_of(function)
    if declaration is None or isinstance(declaration.decide, Recipe) or spellings.is_view(declaration.name):
        return None
    args, kwargs = _described(args, kwargs, rows)
    found = declaration.decide(*args, **declaration.keywords(kwargs))
    return found if isinstance(found, Op) else None


def _follow_rule(
    op: Op, rows: Mapping[int, int], uniform: Collection[int] = (), outputs: int | None = None
) -> list[int | None]:
    """The row dim of each of the first `outputs`. Tensors in `uniform` are alike along every dim, so in any order."""
    if op.runs is Runs.ALWAYS or op.writes or type(op).plan is not Op.plan:
        raise _OrderMatters  # Such an op may go by global positions, even along a free dim.
    rule = op.rule(op.operands[0].dtype)
    bound = replace(rule, follows={}).bind([x.shape for x in op.operands])
    terms = list(zip(op.operands, bound.inputs, strict=True))
    labels = {own[rows[x.position]] for x, own in terms if x.position in rows}
    if len(labels) != 1 or not rows.keys() <= {x.position for x in op.operands}:
        raise _OrderMatters
    (label,) = labels
    if isinstance(op, SumOp) and label in rule.folded:
        return [None]  # The order of a sum changes only its rounding, as sharding does.
    placed = rule.folded | rule.indexed | rule.whole | rule.ordered | rule.exchanged | {*rule.follows, *rule.becomes}
    if label is None or label in placed or any(own.count(label) != 1 for own in bound.outputs[:outputs]):
        raise _OrderMatters
    if any(own.count(label) != (x.position in rows) for x, own in terms if x.position not in uniform):
        raise _OrderMatters
    return [own.index(label) for own in bound.outputs[:outputs]]


class Viewed(NamedTuple):
    dim: int  # of the rows, in the view
    rows: range  # those of the base that it has
    is_whole: bool  # Each of those rows is as it was in the base.


def follow_view(op: dispatch.Overload, args: Args, kwargs: Kwargs, dim: int = 0) -> list[Viewed] | None:
    """For each view that `op` makes of its first argument. None unless each has a run of the rows as one dim."""
    x = args[0]
    if "as_strided" in dispatch.op_name(op) or len(tensors_in(*args, *kwargs.values())) > 1:
        return None
    # With a gap after each row, the rows cannot merge with another dim, and no other dim has their stride.
    others = [size for d, size in enumerate(x.shape) if d != dim]
    strides, step = list(torch.empty(others, device="meta").stride()), 2 * math.prod(others) + 1
    probe = torch.empty_strided(x.shape, [*strides[:dim], step, *strides[dim:]], dtype=x.dtype, device="meta")
    try:
        views = tensors_in(op(probe, *args[1:], **kwargs))
    except (RuntimeError, IndexError, ValueError):
        return None
    found = []
    for view in views:
        dims = [d for d in range(view.ndim) if view.stride(d) >= step]
        dims = [d for d in dims if view.shape[d] != 1] or dims[:1]
        if len(dims) != 1 or view.stride(dims[0]) != step or view.dtype != x.dtype or view.is_conj() or view.is_neg():
            return None
        start, inner = divmod(int(view.storage_offset()), step)
        is_whole = not inner and view.stride() == probe.stride() and view.shape[1:] == x.shape[1:]
        found.append(Viewed(dims[0], range(start, start + view.shape[dims[0]]), is_whole))
    return found


class _Follower(dispatch.EagerMode):
    """Follows the row dim through ops on meta tensors. It knows tensors by their ids, and so keeps them alive."""

    def __init__(self, given: Sequence[Tensor], rows: Mapping[int, int], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows, self.uniform, self.written = {id(given[n]): dim for n, dim in rows.items()}, set[int](), set[int]()
        self.bases: dict[int, int] = {}
        self.draws = False
        self._kept, self._device = list(given), device

    def base_of(self, x: Tensor) -> int:
        return self.bases.get(id(x), id(x))

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), dispatch.op_name(func)
        if (device := kwargs.get("device")) is not None and device.type != "meta":
            if device.type != self._device.type or device.index not in (None, self._device.index):
                raise _OrderMatters
            kwargs["device"] = torch.device("meta")
        self.draws |= noise.draws(func, args, kwargs)
        given = tensors_in(*args, *kwargs.values())
        rows = {n: self.rows[id(x)] for n, x in enumerate(given) if id(x) in self.rows and name not in _FILLS}
        uniform = {n for n, x in enumerate(given) if id(x) in self.uniform}
        pure = spellings.functional(func) if dispatch.mutates(func) else func
        if pure is None or dispatch.out_names(func) or torch.Tag.inplace_view in func.tags:
            raise _OrderMatters
        is_elementwise = dispatch.is_pointwise(pure) or noise.is_elementwise(pure) or dispatch.op_name(pure) in _COPIES
        dims: Sequence[int | None] = ()
        if rows and dispatch.is_view(func):
            views = follow_view(func, args, kwargs, rows[0])
            if views is None or any(view.rows != range(args[0].shape[rows[0]]) for view in views):
                raise _OrderMatters
            dims = [view.dim for view in views]
        elif rows and noise.is_elementwise(pure) and name != "native_dropout":
            raise _OrderMatters  # Each element must get the number that it gets in one process.
        elif rows and is_elementwise:
            described, named = _described(args, kwargs, rows)
            outputs = dispatch.fresh_tensors_returned(pure) or 1
            dims = _follow_rule(derived.Pointwise(outputs, *described, **named), rows, uniform)
        elif rows and (op := _declared_op(pure, args, kwargs, rows)):
            dims = _follow_rule(op, rows, uniform)
        elif rows:
            return self._decomposed(func, args, kwargs)
        is_uniform = name in _FILLS or (len(uniform) == len(given) and (is_elementwise or dispatch.is_view(func)))
        if pure is not func:
            self._note_write(given[0], bool(rows))
        result = func(*args, **kwargs)
        self._kept += (made := tensors_in(result))
        self.rows |= {id(x): dim for x, dim in zip(made, dims, strict=False) if dim is not None}
        self.uniform |= {id(x) for x in made if is_uniform}
        self.bases |= {id(x): self.base_of(given[0]) for x in made if dispatch.is_view(func)}
        return result

    def _decomposed(self, func: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
        steps = dispatch.decompositions().get(func)
        with self:
            if dispatch.is_composite(func):
                return dispatch.decomposed(func, args, kwargs)
            if steps is None or (result := steps(*args, **kwargs)) is NotImplemented:
                raise _OrderMatters
            return result if dispatch.mutates(func) else dispatch.tree_map_only(Tensor, torch.clone, result)

    def _note_write(self, target: Tensor, has_rows: bool) -> None:
        """Only the target itself learns what it now holds, so it must have no alias unless that stays the same."""
        is_aliased = id(target) in self.bases or id(target) in self.bases.values()
        if is_aliased and id(target) not in self.rows and (has_rows or self.uniform):
            raise _OrderMatters
        self.uniform.discard(id(target))
        self.written.add(self.base_of(target))


def _traced(function: hook.Function, args: Args, kwargs: Kwargs, rows: Mapping[int, int]) -> RowWise:
    real = tensors_in(*args, *kwargs.values())
    given = [as_meta(x) for x in real]
    args, kwargs = replaced(args, kwargs, given)
    with _Follower(given, rows, real[min(rows, default=0)].device) as seen:
        made = tensors_in(function(*args, **kwargs))
    inputs = {id(x) for x in given}
    if seen.written & inputs:
        if seen.written & inputs != {id(given[0])} or 0 not in rows or [*map(id, made)] != [id(given[0])]:
            raise _OrderMatters
        return RowWise(rows, (rows[0],), writes=True)
    # A view is left to the dispatcher, so that autograd knows it for one.
    if not made or any(seen.base_of(x) in inputs for x in made):
        raise _OrderMatters
    return RowWise(rows, tuple(seen.rows.get(id(x)) for x in made))


def keeps_rows(
    function: hook.Function, args: Args, kwargs: Kwargs, with_rows: Collection[int], dim: int, device: torch.device
) -> bool:
    """Whether a call treats each place along `dim` by itself, leaves that dim where it is, and draws no random number.

    Its tensors are on the meta device, and stand for tensors on `device`. It may write to the first one only.
    """
    given, rows = tensors_in(*args, *kwargs.values()), dict.fromkeys(with_rows, dim)
    seen = _Follower(given, {}, device)
    try:
        op = _declared_op(function, args, kwargs, rows)
        seen.rows = {} if op else {id(given[n]): dim for n in rows}
        with seen:
            made = tensors_in(function(*args, **kwargs))
        dims = _follow_rule(op, rows, outputs=len(made)) if op else [seen.rows.get(id(x)) for x in made]
    except Exception:  # If the call itself is wrong, the usual way raises its error.
        return False
    if seen.draws or seen.written & {*map(id, given[1:])} or {*dims} != {dim}:
        return False
    return len({x.shape[dim] for x in (*made, *(given[n] for n in rows))}) == 1


def _tried(function: hook.Function, args: Args, kwargs: Kwargs, rows: Mapping[int, int]) -> RowWise | None:
    try:
        if (op := _declared_op(function, args, kwargs, rows)) is None:
            return _traced(function, args, kwargs, rows)
        if not rows:
            return None if op.writes else RowWise(rows, ())
        return RowWise(rows, tuple(_follow_rule(op, rows)))
    except Exception:  # If the call itself is wrong, the usual way raises its error.
        return None


_answers: BoundedCache[tuple[RowWise | None]] = keys.plan_cache(2048)


def row_wise(function: hook.Function, args: Args, kwargs: Kwargs, permuted: Mapping[int, int]) -> RowWise | None:
    """`permuted` has the dims that are in another order, by the positions of their tensors in the call."""
    if function in READERS or "out" in kwargs or any(map(callable, args)):
        return None
    with hook.unhooked():
        key, given = keys.described((function, *permuted.items()), args, kwargs)
        try:
            known = _answers.get(key)
        except TypeError:  # An argument cannot be hashed.
            return None
        if known:
            return known[0]
        # Another operand that is as long may have rows too, or be a weight that only happens to fit.
        lengths, last = {given[n].shape[dim] for n, dim in permuted.items()}, max(permuted.values(), default=0)
        as_long = {
            n: dim for n, x in enumerate(given) for dim, size in enumerate(x.shape[: last + 1]) if size in lengths
        } | dict(permuted)
        with dispatch.without_dispatch_modes(), dispatch.without_saved_tensor_hooks():
            readings = [permuted] if as_long == permuted else [permuted, as_long]
            tries = (_tried(function, args, kwargs, each) for each in readings)
            return _answers.store(key, (next(filter(None, tries), None),))[0]
