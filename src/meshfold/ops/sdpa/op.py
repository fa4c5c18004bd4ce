"""scaled_dot_product_attention, and `ops.attention`."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dispatch
from meshfold._torch.attention import allowing, is_context_parallel
from meshfold._torch.saved import selective
from meshfold.dtensor import calls
from meshfold.engine import arguments
from meshfold.engine.dry_run import DryRun, at_real_size, small_sizes
from meshfold.engine.op import Choice, Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.engine.run import PlannedOp
from meshfold.mesh.algorithms.ring import Ring, Step, schedule
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Communicator, Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.constants import constant
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Plan, Split
from meshfold.mesh.plan.rule import BoundRule, Rule
from meshfold.ops.fused.checks import require, require_tensors
from meshfold.ops.sdpa.across import AttentionAcross, Share
from meshfold.ops.sdpa.dropout import Dropout
from meshfold.ops.sdpa.pattern import Band, Pattern, stretches_of
from meshfold.ops.sdpa.planning import KEYS, RING, SHARED_HEADS, Planner, result_layout
from meshfold.ops.sdpa.tiles import Kernels, Tiling

_BYTES_A_FLOP_TO_HELP = 2  # what a helper is sent for a query, over what it computes for each of its keys


def _scale_for(features: int) -> float:
    return 1 / math.sqrt(max(features, 1))


def _group(context: RankContext, is_member: Callable[[Split], bool]) -> Group:
    roles = context.plan.roles
    return Group(context.comm, tuple(m for m, role in enumerate(roles) if isinstance(role, Split) and is_member(role)))


class _SharedHeads:
    """Gets a rank the heads of keys or values that its own heads of queries use, however the two counts divide."""

    def __init__(self, context: RankContext, operand: int) -> None:
        layout, output = context.plan.inputs[operand], context.output_layout()
        self._dim, size = len(layout.shape) - 3, output.shape[-3] // layout.shape[-3]

        def used_at(coordinate: Coordinate) -> list[int]:
            return [head // size for run in output.held(len(output.shape) - 3, coordinate).runs for head in run]

        def wanted(coordinate: Coordinate) -> list[IndexSet]:
            return [IndexSet.of(range(head, head + 1) for head in dict.fromkeys(used_at(coordinate)))]

        self._group = _group(context, lambda role: role.label == "head" and bool(role.also))
        self._exchange = Exchange(self._group, self._dim, lambda each: [layout.held(self._dim, each)], wanted)
        distinct = list(dict.fromkeys(used := used_at(context.coordinate)))
        self._places = [*map(distinct.index, used)]
        self._are_whole_groups = self._places == [n * len(distinct) // len(used) for n in range(len(used))]
        self._are_whole_groups &= not used or len(used) % len(distinct) == 0

    def __call__(self, context: RankContext, x: Tensor) -> Tensor:
        if not self._exchange.changes_nothing:
            (x,) = self._exchange(self._group._replace(tether=context.tether), x)
        return x if self._are_whole_groups else x.index_select(self._dim, constant(self._places, x.device))


class AttentionOp(Op):
    """`extra` is a mask, or with `has_documents` their ids."""

    runs, keeps_memory_order = Runs.WHEN_SPLIT, True

    def __init__(
        self,
        tensors: Sequence[Operand],
        extra: Operand | None,
        band: Band,
        scale: float | None,
        dropout: float = 0,
        has_documents: bool = False,
    ) -> None:
        self.operands, self.mask = (*tensors, *([extra] if extra else [])), None if has_documents else extra
        self.band, self.dropout, self.has_documents = band, dropout, has_documents
        self.scale = _scale_for(tensors[0].shape[-1]) if scale is None else scale
        self.saves, self.traceable = Saves(range(len(self.operands)), (0,)), not (dropout or has_documents)
        self.runs = Runs.ALWAYS if dropout else self.runs  # PyTorch's own op would follow each rank's own seed.

    def rule(self, dtype: torch.dtype) -> Rule:
        (query, key, value), ndim = self.operands[:3], max(x.ndim for x in self.operands[:3])
        leading = [*(f"batch{n}" for n in range(ndim - 3)), "head"][: ndim - 2]
        heads = query.shape[-3] if query.ndim > 2 else 1
        terms = [[*leading, "query", "feature"][-query.ndim :]]
        for x, own, last in zip((key, value), SHARED_HEADS, ("feature", "value"), strict=True):
            is_shared = x.ndim > 2 and 1 < x.shape[-3] < heads
            terms.append([*leading[:-1], own if is_shared else "head", "key", last][-x.ndim :])
        if self.mask:
            last = "masked_key" if self.mask.shape[-1:] != (1,) else "1"
            terms.append([*leading, "query", last][ndim - self.mask.ndim :])
        terms += [["batch0", "position"]] * self.has_documents
        return Rule(terms, [[*leading, "query", "value"]], folded=frozenset({"key"}))

    def plan(
        self, rule: BoundRule, sources: Sequence[Layout], comm: Communicator, dtypes: Sequence[torch.dtype]
    ) -> Choice:
        # A fused kernel's dropout depends on the plan, and a reentrant checkpoint runs first without gradients.
        gradients = [n < 3 if self.dropout else x.needs_gradient for n, x in enumerate(self.operands)]
        plan = Planner(rule, tuple(sources), comm, dtypes[0], self.band, self.has_documents, gradients).cheapest()
        if self.runs is Runs.WHEN_SPLIT and self._suits_pytorch(plan, dtypes[0]):
            self.runs = Runs.ON_EMPTY_SHARD
        self.guards = self._saved_by_pytorch(dtypes[0])
        pending = (each for each in plan.gathers() if sources[each.operand].placements[each.mesh_dim].is_partial())
        return Choice(plan, [result_layout(plan, dtypes[0])], tuple(pending))

    def _saved_by_pytorch(self, dtype: torch.dtype) -> Saves:
        """It saves copies of what it casts. Its plain form saves only the values as they are."""
        query, _, value = self.operands[:3]
        needs_plain_form = (
            self.dropout or query.shape[-1] != value.shape[-1] or (self.mask and self.mask.needs_gradient)
        )
        is_fused = query.ndim == 4 and (query.on_accelerator or not needs_plain_form)
        uncast = [n for n, x in enumerate(self.operands) if x.dtype == dtype and (is_fused or n == 2)]
        return Saves(uncast, (0,) if is_fused else ())

    def _suits_pytorch(self, plan: Plan, dtype: torch.dtype) -> bool:
        """Whether its own call on the shards is right, and takes a fused kernel. That may be one which we lack."""
        (query, key, value), mask, roles = self.operands[:3], self.mask, [x for x in plan.roles if isinstance(x, Split)]
        if self.dropout or any(role.label in ("query", "key") for role in roles) or key.shape[:2] != value.shape[:2]:
            return False
        if any(x.ndim != 4 or x.shape[0] != query.shape[0] for x in (query, key, value)):
            return False
        if mask and (mask.needs_gradient or mask.shape[-2:-1] != (1,) or mask.ndim == 3):
            return False
        if key.shape[1] != query.shape[1]:
            by_heads = {m: x for m, x in enumerate(plan.roles) if isinstance(x, Split) and x.label == "head"}
            divides = key.shape[1] % math.prod(plan.mesh_shape[m] for m in by_heads) == 0
            in_groups = divides and all(role.also and role.split_factor == 1 for role in by_heads.values())
            is_fused = not query.on_accelerator or (dtype.itemsize == 2 and not mask)
            if not (in_groups and is_fused) or 1 in (key.shape[1], query.shape[1]):
                return False
        return dtype != torch.float64 if query.on_accelerator else query.shape[3] == value.shape[3]

    def prepare(self, context: RankContext) -> None:
        shared = [n for n, label in enumerate(SHARED_HEADS, 1) if label in context.plan.rule.inputs[n]]
        self._shared_heads = {n: _SharedHeads(context, n) for n in shared}
        self._steps = [] if self.has_documents else self._schedule(context, Pattern(self.band))

    def _span(self, context: RankContext, operand: int, coordinate: Coordinate) -> range:
        layout = context.plan.inputs[operand]
        return layout.held(len(layout.shape) - 2, coordinate).run

    def _schedule(self, context: RankContext, pattern: Pattern) -> list[Step]:
        ring = _group(context, RING.__eq__).coordinates()
        queries, keys = ([self._span(context, n, each) for each in ring] for n in (0, 1))
        has_rows = self.mask is not None and self.mask.shape[-2:-1] > (1,)  # which only a query's own rank holds
        fewest_keys = math.inf if has_rows else _BYTES_A_FLOP_TO_HELP * context.plan.prices.flops_a_byte
        return schedule(queries, keys, pattern.seen, fewest_keys)

    def _in_four_dims(self, context: RankContext, inputs: Tensors, shape: Sequence[int]) -> list[Tensor]:
        """`shape` is that of the batch and the heads."""
        query, key, value = (x.to(context.dtypes[0]) for x in inputs[:3])
        key, value = (self._shared_heads.get(n, lambda _, x: x)(context, x) for n, x in ((1, key), (2, value)))
        counts = {x.shape[-3] if x.ndim > 2 else 1 for x in (key, value)}
        groups = shape[-1] if len(counts) > 1 or not shape[-1] else counts.pop()

        def flattened(x: Tensor, heads: int) -> Tensor:
            if x.ndim > 2 and 1 < x.shape[-3] < heads:
                x = x.repeat_interleave(heads // x.shape[-3], -3)
            x = x.expand(*shape[:-1], heads, -1, -1).reshape(math.prod(shape[:-1]), heads, *x.shape[-2:])
            return x if x.stride(-1) == 1 and x.shape[-1] > 1 else x.clone(memory_format=torch.contiguous_format)

        return [flattened(query, shape[-1]), flattened(key, groups), flattened(value, groups)]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        local_shape = context.output_layout().local_shape(context.coordinate)
        shape = (1, 1, *local_shape[:-2])[-max(len(local_shape) - 2, 2) :]
        tensors, mask, ids = self._in_four_dims(context, inputs, shape), None, None
        if self.mask:
            mask = inputs[3].view(*[1] * (len(shape) + 2 - inputs[3].ndim), *inputs[3].shape)
            is_wide = mask.dtype == torch.float32 and context.dtypes[0].itemsize == 2
            is_wide &= mask.is_meta or not torch.is_autocast_enabled(mask.device.type)
            mask = mask if mask.dtype == torch.bool or is_wide else mask.to(context.dtypes[0])
        pattern, steps = Pattern(self.band), self._steps
        if self.has_documents and inputs[3].numel():
            ids = inputs[3]
            steps = self._schedule(context, pattern := Pattern(self.band, tuple(map(stretches_of, ids))))
        queries, keys = (self._span(context, n, context.coordinate) for n in (0, 1))
        has_keys = self.mask and "masked_key" in context.plan.rule.inputs[3]
        corner = queries.start, context.held(self.operands[3].ndim - 1, 3).run.start if has_keys else 0
        query, key, value = tensors
        dropout = Dropout.drawn(self.dropout, context, query) if self.dropout else None
        kernels = Kernels.chosen(query, key, value, mask, self.dropout)
        tiling = Tiling(pattern, self.scale, kernels, dropout, shape[:-1], corner, ids)
        ring, merging = Ring(_group(context, RING.__eq__), steps), _group(context, KEYS.__eq__)
        shapes = [*(x.shape for x in self.operands[:3]), context.output_layout().shape]
        share = Share(tiling, queries, keys, ring, merging, shapes)
        return context.followed(partial(_attend, share), *tensors, *[] if mask is None else [mask])


def _attend(share: Share, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensors:
    output, _ = AttentionAcross.apply(share, query, key, value, mask)
    return [output]


def _shortened(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Numbers of queries, keys and features are only compared with each other, so a few of each show as much."""
    small = small_sizes(shape[-2:] for shape in shapes)
    return [[*shape[:-2], *(small[size] for size in shape[-2:])] for shape in shapes]


def _rehearse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """PyTorch's plain form checks the shapes, which its fused kernels do not. Single elements show all else."""
    tensors = query, key, value, attn_mask
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout_p}")

    def attend(make: Callable[[Tensor], Tensor], causal: bool) -> Tensor:
        stand_ins: list[Any] = [x if x is None else make(x) for x in tensors]
        return F.scaled_dot_product_attention(*stand_ins, 0.0, causal, **options)  # type: ignore[call-arg]

    # No fused CUDA kernel takes single elements, and only the fused kernels take a mask beside `is_causal`.
    with allowing("math"):
        causal = is_causal and query.is_cpu
        result = attend(lambda x: x.new_zeros([1] * x.ndim, requires_grad=x.requires_grad), causal)
        attend(lambda x: torch.empty(x.shape, dtype=x.dtype if x.dtype == torch.bool else None, device="meta"), False)
    if key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"attention needs as many values as keys, got {value.shape[-2]} and {key.shape[-2]}")
    return result


@op(
    "scaled_dot_product_attention",
    when=lambda *args, **kwargs: not is_context_parallel(),
    sends="[by cost](attention.md): nothing for batch and heads; else a trade for heads, a ring of keys, or the states",
    sample="F.OP(picture, picture.cos(), picture.sin(), is_causal=True)",
    dry_run=DryRun(shapes=_shortened, stand_in=_rehearse),
)
def _scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Op:
    return AttentionOp((query, key, value), attn_mask, Band.of(is_causal, None), scale, dropout_p)


def _rehearse_sparse(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return _rehearse(query, key, value, enable_gqa=True)


@op(
    "ops.attention",
    sends="as scaled_dot_product_attention, without the keys that no query of a rank sees",
    sample="meshfold.OP(picture, picture.cos(), picture.sin(), window=2)",
    dry_run=at_real_size(_rehearse_sparse),
)
def _sparse(
    query: Operand, key: Operand, value: Operand, ids: Operand | None, causal: bool, window: int | None, scale: Any
) -> AttentionOp:
    found = AttentionOp((query, key, value), ids, Band.of(causal, window), scale, has_documents=ids is not None)
    found.runs = Runs.ALWAYS
    return found


@selective.shielded()
def _on_plain_tensors(*args: Any) -> Tensor:
    tensors = [x for x in args[:4] if x is not None]
    with dispatch.without_dispatch_modes(), dispatch.without_saved_tensor_hooks():
        dtype = _rehearse_sparse(*args).dtype
    described, _ = arguments.replaced(args, {}, [calls.operand(n, x) for n, x in enumerate(tensors)])
    found = _sparse(*described)
    layouts = [Layout.alone(x.shape, x.dtype) for x in tensors]
    return PlannedOp("attention", found, layouts, [dtype], Communicator()).run(tensors)[0]


def _banded_on_mesh(query: Tensor, key: Tensor, value: Tensor, causal: bool, window: int, scale: float) -> Any:
    """A graph can record this call, which has 0 for no window."""
    return calls.by_name("ops.attention", _on_plain_tensors, query, key, value, None, causal, window or None, scale)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    document_ids: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention on `[batch, heads, length, features]`, with no mask in memory. Keys may have fewer heads than queries.

    window: a query sees the keys that are less than this many places away.
    document_ids: integers of shape `[batch, length]`. A query sees only the keys with its own id.
    """
    name, given = "attention", {"query": query, "key": key, "value": value}
    require_tensors(name, **given, **({} if document_ids is None else {"document_ids": document_ids}))
    for what, x in given.items():
        require(x.ndim == 4, name, f"{what} to be [batch, heads, length, features]", list(x.shape))
    window = None if window is None else operator.index(window)
    require(window is None or window > 0, name, "window to be at least 1", window)
    if document_ids is not None:
        shape, kind = [query.shape[0], query.shape[2]], document_ids.dtype
        require(key.shape[2] == shape[1], name, f"as many keys as queries, {shape[1]}, for documents", key.shape[2])
        require([*document_ids.shape] == shape, name, f"document_ids of shape {shape}", [*document_ids.shape])
        require(not (kind.is_floating_point or kind.is_complex), name, "document_ids to be integers", kind, TypeError)
    args = query, key, value, document_ids, bool(causal), window, scale
    is_on_mesh = any(isinstance(x, DTensor) for x in args)
    if is_on_mesh and document_ids is None:
        options = bool(causal), window or 0, _scale_for(query.shape[3]) if scale is None else scale
        result: Tensor = compiling.as_one_call(_banded_on_mesh, is_traceable=True)(query, key, value, *options)
    elif is_on_mesh:
        result = compiling.as_one_call(calls.by_name)("ops.attention", _on_plain_tensors, *args)
    elif window is None and document_ids is None:
        result = F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=True)
    else:
        result = compiling.as_one_call(_on_plain_tensors)(*args)
    return result
