"""Which calls may start a formula, and which take one as it is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from meshfold import _scope
from meshfold._torch import compiling, hook, spellings
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.engine.arguments import Args, Kwargs
from meshfold.ops.formulas import attention, calls, constants, products, recording, repeated, starts


def _pointwise(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """Most calls of a forward come here, and start nothing."""
    if compiling.is_active():
        return NotImplemented
    if constants.are_among(args, kwargs):
        return constants.adopt(function, args, kwargs)
    return starts.start(function, args, kwargs) if starts.may_start(function, args) else NotImplemented


def _with_constants(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    may_adopt = not compiling.is_active() and constants.are_among(args, kwargs)
    return constants.adopt(function, args, kwargs) if may_adopt else NotImplemented


def _step_into(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """A mode does not hear the calls inside one of PyTorch's own functions, unless it is entered again."""
    if compiling.is_active() or not (scope := _scope.running.get()):
        return NotImplemented
    with scope.listening():
        return hook.step_into(function, (), args, kwargs)


def _check_padding(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """In eval mode `nn.TransformerEncoder` checks its padding, with a call that needs only the input's shape."""
    if compiling.is_active() or kwargs or not isinstance(x := args[0], DTensor):
        return NotImplemented
    return function(torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape), *args[1:])


# For the scope of a forward, which sees calls on plain tensors too.
STARTS: list[tuple[frozenset[hook.Function], hook.Handler]] = [
    (constants.FUNCTIONS - starts.FUNCTIONS, _with_constants),
    (repeated.FUNCTIONS, repeated.start),
    (starts.FUNCTIONS, _pointwise),
    (frozenset({torch.eye}), starts.identity),
    (products.FUNCTIONS, products.multiply),
    (attention.FUSED, attention.fused),
    (frozenset({spellings.PADDING_CHECK}), _check_padding),
    (frozenset({F.multi_head_attention_forward}), _step_into),
]

Formula.uses += [attention.dropped, attention.log_totals, calls.use]
Formula.dispatched_uses += [recording.dispatched]
