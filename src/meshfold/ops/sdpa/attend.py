"""The ways into attention: `scaled_dot_product_attention`, `ops.attention`, and `attend` for masks read in tiles."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dispatch, hook
from meshfold._torch.attention import is_context_parallel, without_overrides
from meshfold._torch.saved import selective
from meshfold.dtensor import calls
from meshfold.dtensor.boundary import layout_of, whole
from meshfold.engine import arguments
from meshfold.engine.op import Op, Operand
from meshfold.engine.registry import Recipe, op
from meshfold.engine.run import PlannedOp
from meshfold.local.sort import may_filter
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.layout import Layout
from meshfold.ops.fused.checks import require, require_tensors
from meshfold.ops.sdpa.masks.base import Mask, Score
from meshfold.ops.sdpa.masks.given import Documents, Stored
from meshfold.ops.sdpa.masks.survey import side_for, table_of
from meshfold.ops.sdpa.masks.table import Region, Table, band
from meshfold.ops.sdpa.op import AttentionOp, Call, Form, Operands, running_call
from meshfold.ops.sdpa.planning import load_of, ranks_along_positions
from meshfold.ops.sdpa.rehearsal import AS_PYTORCH, IN_TILES, rehearse_in_tiles


def _scale_or_default(scale: float | None, features: int) -> float:
    return 1 / math.sqrt(max(features, 1)) if scale is None else scale


def _is_worth_a_table(query: Operand, key: Operand, value: Operand, mask: Operand) -> bool:
    """Only a mask that each rank has whole can guide the plan. On an accelerator, a look would make the host wait."""
    if compiling.is_active():  # The call is made again when the graph runs.
        return False
    if query.on_accelerator or mask.sharded or mask.needs_gradient or {query.ndim, key.ndim, value.ndim} != {4}:
        return False
    return mask.ndim > 1 and min(mask.shape[-2:]) > 2 * side_for(0, 0, torch.device("cpu"))


def _with_stored_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The mask is classed in each call, because a write to it need not show in its version."""
    with without_overrides(), torch.no_grad():
        may_look = may_filter(attn_mask) and not (attn_mask.is_meta or compiling.is_active())
        table = table_of(Stored(plain(attn_mask))) if may_look else _banded(*attn_mask.shape[-2:], False, None, True)
    return _run(Call(table), (query, key, value, None, attn_mask, (), ()), scale, dropout_p)[0]


@op(
    "scaled_dot_product_attention",
    when=lambda *args, **kwargs: not is_context_parallel(),
    sends="[by cost](attention.md): nothing for batch and heads; else an all-to-all, a ring of keys, or the states",
    sample="F.OP(picture, picture.cos(), picture.sin(), is_causal=True)",
    dry_run=AS_PYTORCH,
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
) -> Op | Recipe:
    if attn_mask and not is_causal and _is_worth_a_table(query, key, value, attn_mask):
        return Recipe(_with_stored_mask)
    table = Table.of(band(query.shape[-2], key.shape[-2], is_causal, is_mixed=attn_mask is not None))
    load = load_of(table, ranks_along_positions(*(x.layout for x in (query, key) if x.layout)))
    form = Form(load, _scale_or_default(scale, query.shape[-1]), dropout_p)
    call = Call(table, needs_fused_kernel=bool(attn_mask and is_causal))
    return AttentionOp(Operands(query, key, value, mask=attn_mask), form, call)


@op(
    "ops.attention",
    sends="as scaled_dot_product_attention, without the keys that no query of a rank sees",
    sample="meshfold.OP(picture, picture.cos(), picture.sin(), window=2)",
    dry_run=IN_TILES,
)
def _in_tiles(
    form: Form,
    query: Operand,
    key: Operand,
    value: Operand,
    sinks: Operand | None,
    mask: Operand | None,
    biases: Sequence[Operand],
    tables: Sequence[Operand],
) -> AttentionOp:
    return AttentionOp(Operands(query, key, value, sinks, mask, biases, tables), form)


@selective.shielded()
def _on_plain_tensors(form: Form, *given: Any) -> Sequence[Tensor]:
    tensors = arguments.tensors_in(*given)
    with dispatch.without_dispatch_modes(), dispatch.without_saved_tensor_hooks():
        dtypes = [x.dtype for x in rehearse_in_tiles(form, *given)]
    described, _ = arguments.replaced(given, {}, [calls.operand(n, x) for n, x in enumerate(tensors)])
    layouts = [Layout.alone(x.shape, x.dtype) for x in tensors]
    return PlannedOp("attention", _in_tiles(form, *described), layouts, dtypes, Communicator()).run(tensors)


def plain(x: Tensor) -> Tensor:
    """All values of a tensor, on each rank."""
    return whole(x, x.device_mesh) if isinstance(x, DTensor) else x


@lru_cache(maxsize=64)
def _banded(queries: int, keys: int, causal: bool, window: int | None, is_mixed: bool) -> Table:
    return Table.of(band(queries, keys, causal, window, is_mixed))


def _run(
    call: Call, tensors: Sequence[Any], scale: float | None, dropout: float = 0.0, statistics: bool = False
) -> Sequence[Tensor]:
    """`tensors` are in the order of `Operands`."""
    before = running_call.set(call)
    try:
        with without_overrides():
            query, key = tensors[:2]
            load = load_of(call.table, ranks_along_positions(layout_of(query), layout_of(key)))
            is_traceable = not (call.mask or call.score)
            form = Form(load, _scale_or_default(scale, query.shape[-1]), dropout, is_traceable, statistics)
            if not any(isinstance(x, DTensor) for x in arguments.tensors_in(*tensors)):
                return _on_plain_tensors(form, *tensors)
            results: Sequence[Tensor] = calls.by_name("ops.attention", _on_plain_tensors, form, *tensors)
            return results
    finally:
        running_call.reset(before)


def attend_with_statistics(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    scale: float | None = None,
    score: Score | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    causal: bool = False,
    statistics: bool = True,
) -> Sequence[Tensor]:
    """The result of `attend`, and each query's log-sum-exp. Last comes its greatest score, if there is a `score`."""
    lengths, tiled = (query.shape[2], key.shape[2]), mask if isinstance(mask, Mask) else None
    if tiled:
        require(not causal, "attention", "causal to be part of a mask that is read in tiles", causal)
        sizes = max(len(query), len(key)), query.shape[1]
        fits = tiled.shape[2:] == lengths and all(n in (1, size) for n, size in zip(tiled.shape, sizes, strict=False))
        require(fits, "attention", f"a mask that broadcasts to {[*sizes, *lengths]}", [*tiled.shape], RuntimeError)
        with without_overrides():
            table = table_of(tiled)
    else:
        table = _banded(*lengths, causal, None, mask is not None)
    call = Call(table, None if score and score.applies_mask else tiled, score.function if score else None, seed)
    leaves = ([*score.biases], [*score.tables]) if score else ((), ())
    return _run(call, (query, key, value, sinks, None if tiled else mask, *leaves), scale, dropout, statistics)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    scale: float | None = None,
    score: Score | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    causal: bool = False,
) -> Tensor:
    """`softmax(score(query @ key.mT * scale) + mask) @ value`, on `[batch, heads, length, features]`.

    sinks: logits that broadcast to `[batch, heads, queries, 1]`. They take part in the softmax, and have no value.
    seed: the same on all ranks. With one, dropout keeps just the weights that `dropout.kept` says.
    """
    is_ordinary = not (score or sinks is not None or dropout or causal) and hook.is_installed()
    if is_ordinary and isinstance(mask, Mask) and (region := _as_pytorch_has_it(mask, query, key)):
        # PyTorch's own kernel may then run on the shards.
        is_causal, is_grouped = not region.is_rectangle, len({x.shape[1] for x in (query, key, value)}) > 1
        return F.scaled_dot_product_attention(
            query, key, value, None, 0.0, is_causal, scale=scale, enable_gqa=is_grouped
        )
    options: dict[str, Any] = {"score": score, "sinks": sinks, "dropout": dropout, "seed": seed, "causal": causal}
    return attend_with_statistics(query, key, value, mask, scale=scale, statistics=False, **options)[0]


def _as_pytorch_has_it(mask: Mask, query: Tensor, key: Tensor) -> Region | None:
    """The mask's one region, if that hides nothing, or just what `is_causal` does."""
    with without_overrides():
        region = table_of(mask).only_region
    if not region or region.is_mixed or region[:2] != (range(query.shape[2]), range(key.shape[2])):
        return None
    return region if region.is_rectangle or region.is_causal_square else None


def _in_window(query: Tensor, key: Tensor, value: Tensor, causal: bool, window: int, scale: float) -> Tensor:
    """A graph can record this call, which has 0 for no window."""
    table = _banded(query.shape[2], key.shape[2], causal, window or None, False)
    return _run(Call(table), (query, key, value, None, None, (), ()), scale)[0]


def _in_documents(
    query: Tensor, key: Tensor, value: Tensor, ids: Tensor, causal: bool, window: int, scale: float
) -> Tensor:
    with without_overrides():
        ids = plain(ids)
        mask = Documents(ids, band(query.shape[2], key.shape[2], causal, window or None))
    # As an operand, the ids are compared among the ranks.
    return _run(Call(table_of(mask), mask), (query, key, value, None, None, (), [ids]), scale)[0]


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
    options = bool(causal), window or 0, _scale_or_default(scale, query.shape[3])
    result: Tensor
    if document_ids is not None:
        shape, kind = [query.shape[0], query.shape[2]], document_ids.dtype
        require(key.shape[2] == shape[1], name, f"as many keys as queries, {shape[1]}, for documents", key.shape[2])
        require([*document_ids.shape] == shape, name, f"document_ids of shape {shape}", [*document_ids.shape])
        require(not (kind.is_floating_point or kind.is_complex), name, "document_ids to be integers", kind, TypeError)
        result = compiling.as_one_call(_in_documents)(query, key, value, document_ids, *options)
    elif (is_on_mesh := any(isinstance(x, DTensor) for x in given.values())) or window:
        result = compiling.as_one_call(_in_window, is_traceable=is_on_mesh)(query, key, value, *options)
    else:
        result = F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=True)
    return result
