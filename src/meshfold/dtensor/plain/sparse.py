"""A DTensor cannot be sparse, so a call that takes or makes a sparse tensor runs on plain ones.

Products have rules that leave their dense operand sharded. Any other such call needs its DTensors whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import hook, spellings, stack
from meshfold.dtensor.boundary import communicator, layout_of, whole
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.mesh.plan import reports

# These take a call's own arguments, with a plain sparse one, and may give NotImplemented.
PRODUCTS: dict[hook.Function, Callable[..., Any]] = {}
# PyTorch tells only a mode of these calls, and no subclass.
MAKERS = [getattr(torch, f"sparse_{layout}_tensor") for layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed")]


def is_among(tensors: Sequence[Tensor]) -> bool:
    return any(type(x) is not DTensor and x.layout is not torch.strided for x in tensors)


def _gathered(func: hook.Function, x: Tensor) -> Tensor:
    if not isinstance(x, DTensor):
        return x
    layout = layout_of(x)
    reports.report_move(stack.function_name(func), layout, layout.replicated(), communicator(x.device_mesh))
    return whole(x, x.device_mesh)


def _on_plain_tensors(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    given = tensors_in(*args, *kwargs.values())
    targets = {id(x): x for x in tensors_in(*spellings.written(func, args, kwargs)) if isinstance(x, DTensor)}
    with hook.unhooked():
        plain = {id(x): _gathered(func, x) for x in given}
    plain |= {key: plain[key].clone() for key in targets}
    args, kwargs = replaced(args, kwargs, [plain[id(x)] for x in given])
    result = func(*args, **kwargs)
    for key, target in targets.items():
        target.copy_(plain[key])
        result = target if result is plain[key] else result
    return result


def call(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """Make a call that has a sparse tensor among its arguments."""
    result = PRODUCTS[func](*args, **kwargs) if func in PRODUCTS else NotImplemented
    return _on_plain_tensors(func, args, kwargs) if result is NotImplemented else result


def make(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """A call of one of the `MAKERS`."""
    has_dtensor = any(isinstance(x, DTensor) for x in tensors_in(*args, *kwargs.values()))
    return _on_plain_tensors(func, args, kwargs) if has_dtensor else NotImplemented
