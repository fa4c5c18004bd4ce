"""The calls that end in attention: `scaled_dot_product_attention`, and the product of eager weights with the values."""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dispatch, hook
from meshfold.dtensor.boundary import communicator, on_mesh
from meshfold.dtensor.deferred import observers
from meshfold.dtensor.deferred.formulas import expressions
from meshfold.dtensor.deferred.formulas.expressions import Expression, Factor, Leaf
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.dtensor.deferred.formulas.views import Inexpressible, Reshape, has_two_long_dims, is_large
from meshfold.dtensor.dispatch import noise
from meshfold.dtensor.plain import equality
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.mesh.comm.collective import Group
from meshfold.ops.formulas import operands, scores
from meshfold.ops.formulas.calls import spelled
from meshfold.ops.formulas.masks import mask_of
from meshfold.ops.sdpa.attend import attend, attend_with_statistics
from meshfold.ops.sdpa.masks.survey import table_of

FUSED = spelled("scaled_dot_product_attention")
_DROPOUT, _LOGSUMEXP = spelled("dropout") | {F.dropout}, spelled("logsumexp")


def _unrepeated(x: Tensor) -> Tensor:
    found = Formula.of(x)
    keys = operands.expression_of(x) if found and isinstance(found.expression, Factor) else None
    return scores.unrepeated(keys) if isinstance(keys, Factor) else x


def _grouped(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Both without their repeats, if that leaves them as many heads."""
    fewer = _unrepeated(key), _unrepeated(value)
    return fewer if fewer[0].shape[1] == fewer[1].shape[1] else (key, value)


def _leaves(*given: Tensor) -> list[Leaf]:
    """Those to which the formulas among the tensors would now pass a gradient."""
    formulas = filter(None, map(Formula.of, given)) if torch.is_grad_enabled() else ()
    return [leaf for found in formulas for leaf in found.expression.leaves() if leaf.needs_gradient]


def _note_bypasses(*given: Tensor) -> None:
    for x in given:
        if leaves := _leaves(x):
            observers.note_bypass(x, [leaf.source for leaf in leaves if leaf.source is not None])


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if 2 <= query.ndim == key.ndim == value.ndim < 4 and attn_mask is not None and attn_mask.ndim <= query.ndim:
        query, key, value = (x.unsqueeze(0) for x in (query, key, value))
        return _fused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa).squeeze(0)
    if not query.ndim == key.ndim == value.ndim == 4:
        raise Inexpressible
    if not (enable_gqa or {key.shape[1], value.shape[1]} <= {1, query.shape[1]}):
        raise Inexpressible
    shape, (fewer_keys, fewer_values) = (*query.shape[:3], key.shape[2]), _grouped(key, value)
    if attn_mask is None or not _is_formula(attn_mask):
        if fewer_keys is key:
            raise Inexpressible
        _note_bypasses(key, value)
        given = query, fewer_keys, fewer_values, attn_mask, dropout_p, is_causal
        return F.scaled_dot_product_attention(*given, scale=scale, enable_gqa=True)
    dtypes = torch.bool, torch.float32, query.dtype, dtype_of_product(query)
    if is_causal or attn_mask.dtype not in dtypes or not operands.broadcasts_to(attn_mask.shape, shape):
        raise Inexpressible
    added, score = operands.aligned(attn_mask, 4), None
    if added.has_product or attn_mask.device != query.device:
        raise Inexpressible
    if not Formula.of(attn_mask) and isinstance(query, DTensor):
        equality.note("scaled_dot_product_attention", [cast(Leaf, added).values], query.device_mesh)
    if added.needs_gradient:
        score = scores.with_bias(added)
    mask = mask_of(added, shape, query.device)
    _note_bypasses(attn_mask, *(() if fewer_keys is key else (key, value)))
    return attend(query, fewer_keys, fewer_values, mask, scale=scale, score=score, dropout=dropout_p)


def _is_formula(mask: Tensor) -> bool:
    """A plain mask that is only expanded, as for padding alone, is one without steps."""
    if isinstance(mask, DTensor):
        return Formula.of(mask) is not None
    return type(mask) is Tensor and has_two_long_dims(mask.shape[-2:]) and not (is_large(mask) or mask.requires_grad)


def fused(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if compiling.is_active() or dispatch.is_transforming():
        return NotImplemented
    mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    if any(map(Formula.of, tensors_in(*args, *kwargs.values()))) or (isinstance(mask, Tensor) and _is_formula(mask)):
        with suppress(Inexpressible):
            return _fused(*args, **kwargs)
    return NotImplemented


def dtype_of_product(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_lowered = not x.is_meta and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_lowered and x.is_floating_point() else x.dtype


def dropped(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """Dropout of weights is a product with a formula, which attention can draw again for itself."""
    if function not in _DROPOUT:
        return NotImplemented
    given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
    x, chance, found = given["input"], given.get("p", 0.5), Formula.of(given["input"])
    if not (found and found.expression.has_product and given.get("training", given.get("train", True))):
        return NotImplemented
    if not 0 < chance < 1 or dispatch.is_transforming():
        return NotImplemented
    mesh, device, seed = found.memory.mesh, found.memory.device, 0
    with hook.unheard():
        if device.type != "meta":
            seed = noise.shared_seed(
                dispatch.default_generator(device), Group(communicator(mesh), tuple(range(mesh.ndim)))
            )
        heads = Leaf((), torch.int64, torch.arange(math.prod(x.shape[:-2]), device=device).view(*x.shape[:-2], 1, 1))
        parts = heads, *(expressions.places(dim, x.shape, device) for dim in (-2, -1))
        factors = Formula.tensor(scores.Noise(parts, x.dtype, chance, seed), mesh, found.layout, device)
    return x.mul_(factors) if given.get("inplace") else x * factors


class _EitherWay(dispatch.AutogradFunction):
    """Attention's result, whose gradient goes through the weights instead if somebody has got hold of those."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, weights: Tensor, value: Tensor, watched: Sequence[threading.Event]) -> Tensor:
        ctx.watched = watched
        ctx.save_for_backward(weights, value)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not any(each.is_set() for each in ctx.watched):
            return gradient, None, None, None
        weights, value = ctx.saved_tensors
        of_weights = (
            gradient @ operands.whole_along(value, -2).to(gradient.dtype).mT if ctx.needs_input_grad[1] else None
        )
        return None, of_weights, weights.to(gradient.dtype).mT @ gradient if ctx.needs_input_grad[2] else None, None


def _as_heads(x: Tensor, shape: Sequence[int], four: Sequence[int], may_be_fewer: bool = False) -> Tensor:
    """`x` has the leading dims of `shape`, or broadcasts to them."""
    if x.ndim == len(shape) == 4 and x.shape[0] == shape[0] and (may_be_fewer or x.shape[1] == shape[1]):
        return x
    if x.ndim == 4 and len(shape) == 4 and may_be_fewer:
        return x.expand(shape[0], -1, -1, -1)
    return x.expand(*shape[:-2], -1, -1).reshape(*four[:2], *x.shape[-2:])


def _of_leaf(x: Expression) -> Tensor:
    leaf = scores.uncast(x)
    return scores.with_gradient(leaf) if isinstance(leaf, Leaf) else operands.refuse()


def _for_rows(x: Expression, mesh: DeviceMesh) -> Tensor:
    """A number may lie on the host, whatever the mesh."""
    values = _of_leaf(x).to(x.dtype)
    return on_mesh(values, mesh) if values.ndim else values


def _arguments(x: Expression, like: Tensor) -> tuple[scores.Attention, list[Reshape]]:
    four = scores.in_four_dims(x, like.shape)
    views = [Reshape(tuple(like.shape), four)] if like.ndim != 4 else []
    found = scores.attention_of(x.viewed(views), four, like.device)
    query, key = _as_heads(found.query, four, four), _as_heads(found.key, four, four, may_be_fewer=True)
    return found._replace(query=query, key=key), views


def weighted(weights: Tensor, value: Tensor) -> Tensor:
    """`weights @ value`, for weights that are a formula."""
    expression, dtype = operands.expression_of(weights), dtype_of_product(weights)
    fits = operands.broadcasts_to(value.shape[:-2], weights.shape[:-2])
    if not (2 <= value.ndim <= weights.ndim and fits and value.shape[-2] == weights.shape[-1] and value.numel()):
        raise Inexpressible
    if dtype != dtype_of_product(value):
        raise Inexpressible
    parts = scores.taken_apart(expression)
    (query, key, mask, scale, score), views = _arguments(parts.scores, weights)
    fewer = _as_heads(_unrepeated(value) if weights.ndim == 4 else value, weights.shape, query.shape, may_be_fewer=True)
    common = torch.promote_types(query.dtype, dtype)  # Some models multiply queries and keys in float32.
    sinks = _of_leaf(parts.sinks.viewed(views)) if parts.sinks else None
    chance, seed = (parts.noise.chance, parts.noise.seed) if parts.noise else (0.0, None)
    with dispatch.without_autocast():
        query, key, fewer = (x.to(common) for x in (query, key, fewer))
        options: Kwargs = {"scale": scale, "score": score, "sinks": sinks, "dropout": chance, "seed": seed}
        if parts.clears_nan:
            result, log_total, _ = attend_with_statistics(query, key, fewer, mask, **options)
            result = result.masked_fill(log_total.isnan(), 0)
        elif parts.keeps_nan and mask and table_of(mask).has_hidden_rows:
            result, log_total, _ = attend_with_statistics(query, key, fewer, mask, **options)
            result = result.masked_fill(log_total == -math.inf, math.nan)
        else:
            result = attend(query, key, fewer, mask, **options)
    mesh, result = cast(DTensor, weights).device_mesh, result.reshape(*weights.shape[:-1], value.shape[-1])
    for step in parts.row_steps:
        result = step.apply(*(result if x.has_product else _for_rows(x, mesh) for x in step.parts))
    result = result.to(dtype)
    if not (watched := [leaf.is_watched for leaf in (*expression.leaves(), *_leaves(value)) if leaf.needs_gradient]):
        return result
    followed: Tensor = _EitherWay.apply(result, weights, on_mesh(value, mesh), watched)
    return followed


def log_totals(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """`logsumexp` of each row of scores, by which some models weigh a sink, is a statistic of attention."""
    if function not in _LOGSUMEXP or dispatch.is_transforming():
        return NotImplemented
    given = dict(zip(("input", "dim", "keepdim"), args, strict=False)) | kwargs
    x, found = given.get("input"), Formula.of(given.get("input"))
    if not (x is not None and found and found.expression.has_product) or "out" in given:
        return NotImplemented
    with suppress(Inexpressible), dispatch.without_autocast():
        if given.get("dim") in (-1, x.ndim - 1, (-1,), [-1]):
            (query, key, mask, scale, score), _ = _arguments(operands.expression_of(x), x)
            totals = attend_with_statistics(query, key, key.detach(), mask, scale=scale, score=score)[1]
            _note_bypasses(x)
            return totals.to(x.dtype).reshape(*x.shape[:-1], *[1] * bool(given.get("keepdim")))
    return NotImplemented
