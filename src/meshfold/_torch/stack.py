"""What the Python stack and the autograd engine tell of the op that is running."""

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from meshfold._torch import redistribute

_ENGINE = "_engine_run_backward"
_MOVES = ("full_tensor", "redistribute", "distribute_tensor", "from_local")
_SUBSCRIPTS = {"__getitem__": "x[...]", "__setitem__": "x[...] = value"}


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def function_name(function: Any) -> str:
    name = str(getattr(function, "__name__", function))
    return _SUBSCRIPTS.get(name) or name.partition(".")[0].removeprefix("__").removesuffix("__")


def runs_engine(frame: FrameType) -> bool:
    return frame.f_code.co_name == _ENGINE


def calls_module(frame: FrameType) -> bool:
    return frame.f_code is torch.nn.Module._call_impl.__code__


def is_implicit(frames: Sequence[FrameType]) -> bool:
    """Whether one of DTensor's own ops is redistributing an operand."""
    return any(frame.f_code.co_name == redistribute.METHOD for frame in frames)


def outermost_op(frames: Sequence[FrameType]) -> str | None:
    """The call that the user made, among frames that are listed from the innermost."""
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_name == "torch_function":
            return function_name(frame.f_locals["func"])
        if code.co_name in _MOVES:
            return code.co_name
        if "op_call" in code.co_varnames:
            return function_name(frame.f_locals["op_call"])
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp"):
            return "FSDP"
    return None


def nodes_made() -> int:
    """The number that autograd will give to its next node."""
    return int(torch.autograd._get_sequence_nr())


def running_node() -> tuple[int, str] | None:
    """The number and name of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())
