"""Which calls may start a formula, and which take one as it is."""

from typing import Any

import torch.nn.functional as F

from meshfold import _scope
from meshfold._torch import compiling, hook
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.engine.arguments import Args, Kwargs
from meshfold.ops.formulas import attention, calls, constants, products, recording, repeated, starts


def _step_into(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """A mode does not hear the calls inside one of PyTorch's own functions, unless it is entered again."""
    if compiling.is_active() or not (scope := _scope.running.get()):
        return NotImplemented
    with scope.listening():
        return hook.step_into(function, (), args, kwargs)


# For the scope of a forward, which sees calls on plain tensors too.
STARTS: list[tuple[frozenset[hook.Function], hook.Handler]] = [
    (constants.FUNCTIONS, constants.adopt),
    (repeated.FUNCTIONS, repeated.start),
    (starts.FUNCTIONS, starts.start),
    (products.FUNCTIONS, products.multiply),
    (attention.FUSED, attention.fused),
    (frozenset({F.multi_head_attention_forward}), _step_into),
]

Formula.uses += [attention.dropped, attention.log_totals, calls.use]
Formula.dispatched_uses += [recording.dispatched]
