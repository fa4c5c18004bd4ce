"""Take the expression of eager attention's weights apart, into the arguments of `attend`.

    dropout(softmax(cap(query @ key.mT * 0.125) + mask)) @ value

From the outside in, there may be casts, dropout and factors for whole rows; a softmax, perhaps with a sink; steps that
add a mask, fill or scale; and any other pointwise steps around one product. Those become attention's score function.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch
from meshfold.dtensor.boundary import replicated
from meshfold.dtensor.deferred.formulas import expressions
from meshfold.dtensor.deferred.formulas.expressions import Expression, Factor, Leaf, Product, Step, Table
from meshfold.dtensor.deferred.formulas.views import Cast, Inexpressible, Permute, Repeat, Reshape, compact
from meshfold.ops.formulas.masks import FormulaMask, mask_of, part_of
from meshfold.ops.sdpa import dropout
from meshfold.ops.sdpa.masks.base import Score, Tile, hiding_bound
from meshfold.ops.sdpa.masks.survey import table_of


@dataclass(frozen=True, eq=False)
class Noise(Expression):
    """The factors by which dropout multiplies weights. Its parts are each weight's head, query and key."""

    chance: float
    seed: int

    def apply(self, *values: Tensor) -> Tensor:
        return dropout.kept(self.chance, self.seed, *values).to(self.dtype) / (1 - self.chance)

    def _own_key(self) -> tuple[float, int]:
        return self.chance, self.seed


class Weights(NamedTuple):
    scores: Expression
    sinks: Expression | None
    noise: Noise | None
    row_steps: list[Step]  # They scale or clear whole rows, and so may be applied to the result, in this order.
    clears_nan: bool
    keeps_nan: bool  # of a softmax whose scores are all -inf


def uncast(x: Expression) -> Expression:
    while isinstance(x, Step) and x.name == "_to_copy" and x.dtype.is_floating_point:
        x = x.parts[0]
    return x


def _unshifted(x: Expression) -> Expression:
    """A softmax does not notice that each row's maximum was subtracted."""
    if isinstance(x, Step) and x.name == "sub" and len(x.parts) == 2 and x.kwargs.get("alpha", 1) == 1:
        scores, shift = x.parts
        if isinstance(shift, expressions.RowMaximum) and shift.key()[:-1] == scores.key():  # type: ignore[index]
            return uncast(scores)
    return x


def _filler(x: Step) -> float | None:
    """The value of a `masked_fill` of scores. To read it from a tensor, the host may have to wait."""
    if x.name != "masked_fill" or any(part.has_product for part in x.parts[1:]):
        return None
    if len(x.parts) == 2:
        return float(x.args[2])
    value = x.parts[2]
    is_known = isinstance(value, Leaf) and not (value.needs_gradient or value.values.is_meta)
    return float(cast(Leaf, value).values) if is_known else None


def _hidden_for_good(scores: Expression, zeroed: Expression) -> Expression:
    """Some models set the weights of hidden keys to 0 again. That changes only the queries that see no key at all."""
    value = _filler(scores) if isinstance(scores, Step) else None
    if value is None or value >= hiding_bound(scores.dtype) or scores.parts[1].key() != zeroed.key():
        raise Inexpressible
    if value != -math.inf and _masking(scores.parts[0]).has_mask:
        raise Inexpressible
    return expressions.step(torch.ops.aten.masked_fill.Scalar, scores.dtype, scores.parts[0], zeroed, -math.inf)


def _before_softmax(x: Expression) -> Expression | None:
    """The argument of a softmax, which may be written out as `exp(x) / exp(x).sum(-1, keepdim=True)`."""
    if isinstance(x, expressions.Softmax):
        return x.parts[0]
    if not (isinstance(x, Step) and x.name == "div" and len(x.parts) == 2) or x.kwargs.get("rounding_mode"):
        return None
    powers, total = x.parts
    is_own = isinstance(total, expressions.RowSum) and total.parts[0].key() == powers.key()
    return powers.parts[0] if is_own and total.needs_gradient == powers.needs_gradient else None


def _treats_rows_as_wholes(x: Step) -> bool:
    others = [part for part in x.parts if not part.has_product]
    if len(others) != len(x.parts) - 1 or not all(type(uncast(y)) is Leaf and not y.varies_along(-1) for y in others):
        return False
    is_divided = x.name == "div" and x.parts[0].has_product and not x.kwargs.get("rounding_mode")
    return x.name == "mul" or is_divided or _filler(x) == 0


def taken_apart(weights: Expression) -> Weights:
    x, noise, drops_sink, zeroed, row_steps, clears_nan = uncast(weights), None, False, None, list[Step](), False
    while not (logits := _before_softmax(x)):
        if clears_nan:
            raise Inexpressible
        if isinstance(x, expressions.WithoutSink) and not drops_sink:
            drops_sink = True
        elif isinstance(x, Step) and x.name == "nan_to_num" and x.args[1:2] in ((), (None,), (0,)):
            clears_nan = True
        elif isinstance(x, Step) and _treats_rows_as_wholes(x):
            row_steps.insert(0, x)
        elif isinstance(x, Step) and x.name == "mul" and isinstance(x.parts[-1], Noise) and not (noise or drops_sink):
            noise = x.parts[-1]
        elif isinstance(x, Step) and _filler(x) == 0 and not (zeroed or drops_sink):
            zeroed = x.parts[1]
        else:
            raise Inexpressible
        x = uncast(next(part for part in x.parts if part.has_product))
    x = _unshifted(uncast(logits))
    x = _hidden_for_good(x, zeroed) if zeroed else x
    # Dropout counts the heads in their order, which only a reshape keeps.
    is_reordered = noise and not all(isinstance(each, Reshape) for each in cast(Leaf, noise.parts[0]).views)
    if drops_sink != isinstance(x, expressions.WithSink) or is_reordered:
        raise Inexpressible
    scores, sinks = x.parts if drops_sink else (x, None)
    return Weights(scores, sinks, noise, row_steps, clears_nan, not (clears_nan or zeroed or sinks))


def in_four_dims(x: Expression, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the scores for attention. Heads that a model has merged into the batch are taken out again."""
    if len(shape) == 3:
        for view in (view for leaf in x.leaves() for view in leaf.views):
            if isinstance(view, Reshape) and len(view.old) == 4 and view.new == tuple(shape) and view.keeps_matrices:
                return view.old
    batch = shape[0] if len(shape) > 3 else 1
    return batch, math.prod(shape[:-2]) // batch, *shape[-2:]


class _Carried(dispatch.AutogradFunction):
    """A leaf's snapshot, whose gradient goes to its source. By now, FSDP may have freed the source's memory."""

    @staticmethod
    def forward(ctx: Any, source: DTensor, leaf: Leaf) -> DTensor:
        ctx.set_materialize_grads(False)
        ctx.shape = leaf.snapshot.shape
        return replicated(compact(leaf.snapshot).detach(), source.device_mesh)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        """An expanded source gets an equal share in each copy, which takes no memory."""
        if gradient is not None and gradient.shape != ctx.shape:
            gradient = (gradient * (gradient.numel() / ctx.shape.numel())).expand(ctx.shape)
        return gradient, None


def with_gradient(leaf: Leaf) -> Tensor:
    if leaf.is_stale:
        raise Inexpressible
    if isinstance(leaf, Factor):
        return leaf.follow(leaf.snapshot if leaf.source is None else leaf.source)
    return leaf.values if leaf.source is None else leaf.follow(_Carried.apply(leaf.source, leaf))


def unrepeated(keys: Factor) -> Tensor:
    """Attention takes fewer heads of keys than of queries, if nothing has moved the heads since they were repeated."""
    views = keys.views
    keeps_heads = all(
        each.order[:2] == (0, 1) if isinstance(each, Permute) else isinstance(each, Cast) for each in views[1:]
    )
    return with_gradient(
        replace(keys, views=views[1:]) if views and isinstance(views[0], Repeat) and keeps_heads else keys
    )


def _number(step: Step) -> float | None:
    """The second argument of a step, if it is a number."""
    return float(step.args[1]) if step.args[1:] and isinstance(step.args[1], int | float) else None


class _Masking(NamedTuple):
    """The outer steps of some scores, which come to `core * scale + mask`, or else only to something as hidden."""

    core: Expression
    scale: float
    has_mask: bool
    fills: list[Expression | float]  # the values that replace scores, as later steps scale them


def _masking(scores: Expression) -> _Masking:
    x, scale, has_mask, fills = scores, 1.0, False, list[Expression | float]()
    while isinstance(x, Step) and sum(part.has_product for part in x.parts) == 1:
        inner = next(part for part in x.parts if part.has_product)
        others, number = [part for part in x.parts if part is not inner], _number(x)
        if x.name in ("mul", "div") and number and number > 0 and not x.kwargs.get("rounding_mode"):
            scale = scale * number if x.name == "mul" else scale / number
        elif (x.name == "add" or (x.name == "sub" and inner is x.parts[0])) and x.kwargs.get("alpha", 1) == 1:
            has_mask = True
        elif x.name in ("masked_fill", "where") and not x.parts[x.name == "masked_fill"].has_product:
            has_mask, fills = True, [*fills, others[1] if len(others) > 1 else x.args[2] * scale]
        elif x.name in ("maximum", "clamp_min") or (x.name == "clamp" and x.args[2:] in ((), (None,))):
            fills.append(math.nan)  # A floor, which leaves hidden keys hidden.
        elif x.name != "_to_copy" or not x.dtype.is_floating_point:
            break
        x = inner
    return _Masking(x, scale, has_mask, fills)


def _is_added(masking: _Masking, mask: FormulaMask) -> bool:
    """A fill that hides keys is as good as a sum, except for the gradient of a query that sees nothing."""
    numbers = [each for each in masking.fills if not isinstance(each, Expression)]
    if len(numbers) < len(masking.fills) or not all(each < hiding_bound(mask.dtype) for each in numbers):
        return False
    return all(each == -math.inf for each in numbers) or not table_of(mask).has_hidden_rows


_SCORES = Leaf((), torch.float32, torch.empty((), device="meta"))  # In a score function, it stands for the product.


def _score(x: Expression, applies_mask: bool) -> Score:
    """The function holds no leaf's source, nor the product's sides, which would defeat a checkpoint."""
    # A straight-through estimator uses the same product both with its gradient and without.
    detached = expressions.step(torch.ops.aten.detach.default, x.dtype, _SCORES)
    x = x.rebuilt(lambda node: (_SCORES if node.needs_gradient else detached) if isinstance(node, Product) else None)
    learned = [leaf for leaf in x.leaves() if leaf.needs_gradient]
    tables = [leaf for leaf in learned if isinstance(leaf, Table) or not leaf.values.ndim]
    biases = [leaf for leaf in learned if leaf not in tables]
    bare = {leaf: replace(leaf, source=None) for leaf in (*biases, *tables)}
    x, given = x.rebuilt(lambda node: bare.get(node)), [_SCORES, *bare.values()]  # type: ignore[call-overload]

    def function(scores: Tensor, tile: Tile, *tensors: Tensor) -> Tensor:
        known = dict(zip(given, (scores, *tensors), strict=True))
        return x.evaluate(lambda leaf: known[leaf] if leaf in known else part_of(leaf, tile)).to(scores.dtype)

    return Score(function, [*map(with_gradient, biases)], [*map(with_gradient, tables)], applies_mask)


def with_bias(bias: Expression) -> Score:
    """The score function that adds a mask which needs a gradient."""
    return _score(expressions.step(torch.ops.aten.add.Tensor, bias.dtype, _SCORES, bias), applies_mask=True)


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    mask: FormulaMask | None
    scale: float
    score: Score | None


def attention_of(scores: Expression, shape: Sequence[int], device: torch.device) -> Attention:
    """Both have four dims."""
    uses = sorted((node for node in scores.nodes() if isinstance(node, Product)), key=lambda x: x.needs_gradient)
    products = {node.key(): node for node in uses}
    is_pointwise = all(isinstance(node, Step | Leaf | Product) for node in scores.nodes())
    if len(products) != 1 or not is_pointwise or not scores.dtype.is_floating_point:
        raise Inexpressible
    ((left, right),) = (cast(tuple[Factor, Factor], each.parts) for each in products.values())
    masking, mask = _masking(scores), None
    query, key = with_gradient(left), unrepeated(right).mT
    is_added = not masking.fills
    if masking.has_mask:
        zero = _zero(masking.core.dtype, device)
        added = scores.rebuilt(lambda node: zero if node is masking.core else None)
        mask = mask_of(added, shape, device)
        is_added = not added.needs_gradient and _is_added(masking, mask)
    if not is_added:
        return Attention(query, key, mask, 1.0, _score(scores, applies_mask=mask is not None))
    if isinstance(masking.core, Product):
        return Attention(query, key, mask, masking.scale, None)
    scaled = expressions.step(torch.ops.aten.mul.Tensor, masking.core.dtype, masking.core, masking.scale)
    return Attention(query, key, mask, 1.0, _score(scaled, applies_mask=False))


def _zero(dtype: torch.dtype, device: torch.device) -> Leaf:
    """All zeros have one number, so that each layer's mask has the same key."""
    return replace(expressions.constant(0, dtype, 4, device), number=-1)
