"""What it takes to stand in for `flex_attention`, which neither a subclass nor a mode can override."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling
from meshfold._torch.patches import replacing

_flex: Any = importlib.import_module("torch.nn.attention.flex_attention")
_CODE = _flex.flex_attention.__code__


class Request(NamedTuple):
    """A call of `flex_attention` that has passed PyTorch's checks."""

    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Callable[..., Tensor]
    block_mask: Any
    scale: float
    wants_statistics: bool
    wants_greatest: bool


# It gives the output. If they are wanted, the log-sum-exp and the greatest score follow, in powers of 2.
Handler = Callable[[Request], tuple[Tensor, Tensor, Tensor]]
handlers: list[Handler] = []  # `ops` adds the one.


def _stock(**changed: object) -> Any:
    """PyTorch's own function, among changed globals."""
    made = FunctionType(
        _CODE, vars(_flex) | changed if changed else vars(_flex), None, _flex.flex_attention.__defaults__
    )
    made.__kwdefaults__ = _flex.flex_attention.__kwdefaults__
    return made


def _on_mesh(*args: Any, return_aux: Any) -> Any:
    """PyTorch checks the arguments and packs the results. Only its kernel is replaced, on any device."""
    block_mask, return_lse = args[4], args[7]

    def kernel(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, _: Any, scale: float, options: Any) -> Any:
        wants_greatest = bool(return_aux and return_aux.max_scores)
        wants_statistics = return_lse or bool(return_aux and return_aux.lse) or wants_greatest
        options["BACKEND"] = "AUTO"  # With another, the statistics would be taken for natural logarithms.
        return handlers[0](Request(query, key, value, score_mod, block_mask, scale, wants_statistics, wants_greatest))

    changed = {"setup_compilation_env": nullcontext, "_validate_device": lambda *tensors: None}
    return _stock(flex_attention_hop=kernel, _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True, **changed)(
        *args, return_aux=return_aux
    )


def _chosen(query: Any, key: Any, value: Any) -> Any:
    if isinstance(query, DTensor) or isinstance(key, DTensor) or isinstance(value, DTensor):
        return compiling.as_one_call(_on_mesh)
    return _flex._meshfold_stock


def _entrance(  # type: ignore[no-untyped-def]
    query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, *, return_aux
):
    """This code runs among the globals of PyTorch's module, and with the defaults of its function."""
    chosen = _meshfold_chosen(query, key, value)  # type: ignore[name-defined]  # noqa: F821
    options = score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    return chosen(query, key, value, *options, return_aux=return_aux)


@contextmanager
def intercepting() -> Iterator[None]:
    """The function's code is replaced, since users import the function itself, perhaps before `enable()`."""
    with replacing(_flex, "_meshfold_stock", _stock()), replacing(_flex, "_meshfold_chosen", _chosen):
        _flex.flex_attention.__code__ = _entrance.__code__
        try:
            yield
        finally:
            _flex.flex_attention.__code__ = _CODE


def indexing_by_positions() -> AbstractContextManager[Any]:
    """Under `vmap`, this lets a tensor be indexed by a position that has no dims."""
    mode: AbstractContextManager[Any] = torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex()
    return mode


def version_of(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version
