"""A function from `torch.jit.script` tells no subclass of its calls, though a scripted module does."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import handle_torch_function, has_torch_function

from meshfold.dtensor.deferred.placeholders.base import Placeholder
from meshfold.engine.arguments import tensors_in

_stock = torch.jit.ScriptFunction.__call__


def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Through the hook, the function's plain operands count as replicated, as those of any other call do."""
    ours = [x for x in tensors_in(*args, *kwargs.values()) if isinstance(x, DTensor | Placeholder)]
    if ours and has_torch_function(ours):
        return handle_torch_function(script, ours, *args, **kwargs)
    return _stock(script, *args, **kwargs)
