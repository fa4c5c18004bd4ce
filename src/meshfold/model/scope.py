"""The mode that is on during a model's forward. Unlike DTensor's hook, it sees calls that have only plain tensors."""

from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, hook
from meshfold.dtensor.plain import sparse
from meshfold.engine.arguments import Args, Kwargs
from meshfold.ops.cache import decoding
from meshfold.ops.formulas import table as formulas

# By the function that is called. The first handler that does not give NotImplemented has made the call.
CALLS: dict[hook.Function, list[hook.Handler]] = {function: [each] for function, each in decoding.CALLS.items()}
for _functions, _handler in (*formulas.STARTS, (sparse.MAKERS, sparse.make)):
    for _function in _functions:
        CALLS.setdefault(_function, []).append(_handler)

_ONLY_DTENSORS = (DTensor,)


class Listening(compiling.EagerFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # Dynamo gets here only through another mode.
            return func(*args, **kwargs)
        for handler in CALLS.get(func, ()):
            if (result := handler(func, args, kwargs)) is not NotImplemented:
                return result
        if types == _ONLY_DTENSORS and hook.is_next():  # PyTorch would parse the arguments again to find that out.
            return DTensor.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs)
