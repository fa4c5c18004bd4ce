"""The redistributions that DTensor's own ops make of their operands without being asked."""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch
from meshfold._torch.dtensor import Spec

METHOD = "redistribute_local_args"


def install(check: Callable[[str, Spec, Spec], None], wrap: Callable[[Any], Any]) -> None:
    """Have `check(op, source, target)` called for each operand, before any is moved. `wrap` decorates the moving."""
    stock = wrap(getattr(type(DTensor._op_dispatcher), METHOD))

    def redistribute(call: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
        targets = wanted.args_schema if call.args_tree_spec is None else dispatch.tree_flatten(wanted.args_schema)[0]
        for source, target in zip(call.flat_args_schema, targets, strict=False):
            if hasattr(source, "placements") and source.placements != target.placements:
                check(dispatch.op_name(wanted.op), source, target)
        return stock(call, wanted, *args, **kwargs)

    setattr(DTensor._op_dispatcher, METHOD, redistribute)


def uninstall() -> None:
    vars(DTensor._op_dispatcher).pop(METHOD, None)
