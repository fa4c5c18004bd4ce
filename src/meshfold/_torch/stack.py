"""What the Python stack and the autograd engine tell of the call that is running."""

import contextlib
import os
import site
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch.dtensor import Spec
from meshfold._torch.watched import plain_spec

LIBRARIES = (str(Path(__file__).parents[1]) + os.sep, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)
PYTORCH = LIBRARIES[1]
PACKAGES = (*site.getsitepackages(), site.getusersitepackages())
STANDARD = ("<frozen", sysconfig.get_path("stdlib"))
HISTORY = "_meshfold_history"  # An attribute of DTensors: see `dtensor.history`.

_FORMULAS = tuple(PYTORCH + name + os.sep for name in ("masked", "distributions", "signal"))
_ENGINE = "_engine_run_backward"
_ABOVE_AUTOGRAD = ("torch_function", "__torch_function__", "_call_impl", "unpack_hook", "apply")
_REDISTRIBUTING = "redistribute_local_args"
_MOVES = ("full_tensor", "redistribute", "distribute_tensor", "from_local")
_SUBSCRIPTS = {"__getitem__": "x[...]", "__setitem__": "x[...] = value"}
_SHOWN_BY_VALUE = (bool, int, float, str, slice, torch.dtype, type(None), type(...))

Entrance = TypeVar("Entrance", bound=Callable[..., Any])
_entrances: dict[int, CodeType] = {}  # by their ids, since the hash of code is slow


class _Owners(dict[str, int]):
    """Whose code each file is. Every collective and every weight walks the stack, so this is kept for each file."""

    def __missing__(self, path: str) -> int:
        is_installed = path.startswith((*PACKAGES, *STANDARD))
        return self.setdefault(path, _OURS if path.startswith(LIBRARIES) else _INSTALLED if is_installed else _USERS)


_OURS, _INSTALLED, _USERS = range(3)  # PyTorch counts as ours.
_owners = _Owners()


def entrance(function: Entrance) -> Entrance:
    """Mark a function through which calls enter meshfold. Its variables `func`, `args` and `kwargs` hold the call."""
    _entrances[id(function.__code__)] = function.__code__
    return function


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def function_name(function: Any) -> str:
    name = str(getattr(function, "__name__", type(function).__name__))
    return _SUBSCRIPTS.get(name) or name.partition(".")[0].removeprefix("__").removesuffix("__")


def runs_engine(frame: FrameType) -> bool:
    return frame.f_code.co_name == _ENGINE


def calls_module(frame: FrameType) -> bool:
    return frame.f_code is torch.nn.Module._call_impl.__code__


def is_implicit(frames: Sequence[FrameType]) -> bool:
    """Whether one of DTensor's own ops is redistributing an operand."""
    return any(frame.f_code.co_name == _REDISTRIBUTING for frame in frames)


def library_frames(frames: Iterable[FrameType]) -> list[FrameType]:
    """The frames of the op that is running: up to its caller, or to the autograd engine."""
    return list(takewhile(lambda each: each.f_code.co_filename.startswith(LIBRARIES) and not runs_engine(each), frames))


def outermost_op(frames: Sequence[FrameType]) -> str | None:
    """The call that the user made, among frames that are listed from the innermost."""
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_name in _MOVES:
            return code.co_name
        if id(code) in _entrances:
            return function_name(frame.f_locals["func"])
        if "op_call" in code.co_varnames:
            return function_name(frame.f_locals["op_call"])
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp"):
            return "FSDP"
    return None


def _callers_file() -> str:
    """Of the code that made the call which is now in meshfold."""
    frames = (each.f_code.co_filename for each in outward(sys._getframe()))
    passing_on = (PYTORCH + "overrides.py", PYTORCH + "_tensor.py", LIBRARIES[0])
    return next((each for each in frames if not each.startswith(passing_on)), "")


def is_called_by_pytorch() -> bool:
    return _callers_file().startswith(PYTORCH)


def is_called_by_engine() -> bool:
    """Whether one of PyTorch's own derivatives has made the op that is now in DTensor's dispatcher."""
    frame: FrameType | None = sys._getframe()
    while frame and (code := frame.f_code).co_name != _ENGINE:
        if _owners[code.co_filename] != _OURS or code.co_name in _ABOVE_AUTOGRAD:
            return False
        frame = frame.f_back
    return True


def is_called_by_formula() -> bool:
    """Whether the caller is one of PyTorch's Python functions that make tensors, and that the hook does not see."""
    return _callers_file().startswith(_FORMULAS)


def user_line(start: FrameType | None = None) -> str:
    """The innermost line outside PyTorch and meshfold. If that is in another library, the user's own follows."""
    frame: FrameType | None = start or sys._getframe()
    while frame and _owners[frame.f_code.co_filename] == _OURS:
        frame = frame.f_back
    if (caller := frame) is None:
        return ""
    while frame and _owners[frame.f_code.co_filename] != _USERS:
        frame = frame.f_back
    line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    return f"{line}, called from {frame.f_code.co_filename}:{frame.f_lineno}" if frame and frame is not caller else line


class Call(NamedTuple):
    """A call, described so that ranks can compare theirs."""

    name: str
    arguments: str = ""
    history: int = 0  # It stands for the calls that made the arguments.
    line: str = ""

    @property
    def tag(self) -> int:
        """Ranks may make one call from different lines, so the line does not count."""
        return zlib.crc32(f"{self.name} {self.arguments} {self.history}".encode())

    def __str__(self) -> str:
        return self.name + f"({self.arguments})" * bool(self.arguments) + f" at {self.line}" * bool(self.line)


@lru_cache(maxsize=1024)
def tensor_text(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


@lru_cache(maxsize=1024)
def _spec_text(spec: Spec) -> str:
    assert spec.tensor_meta
    return f"{tensor_text(spec.tensor_meta.dtype, spec.shape)} {''.join(map(str, spec.placements))}"


def _text(value: object, histories: list[int]) -> str:
    if isinstance(value, DTensor):
        histories.append(vars(value).get(HISTORY, 0))
        return _spec_text(plain_spec(value))
    if isinstance(value, Tensor):
        return tensor_text(value.dtype, value.shape)
    if isinstance(value, list | tuple):
        return f"[{', '.join([_text(each, histories) for each in value])}]"
    if isinstance(value, slice):
        return ":".join(_text(each, histories) for each in (value.start, value.stop, value.step)).replace("None", "")
    is_placement = hasattr(value, "is_replicate")
    return str(value) if is_placement or isinstance(value, _SHOWN_BY_VALUE) else type(value).__name__


def described(name: str, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType | None = None) -> Call:
    histories: list[int] = []
    texts = [_text(each, histories) for each in args]
    texts += [f"{key}={_text(each, histories)}" for key, each in kwargs.items() if key != "device"]
    return Call(name, ", ".join(texts), hash(tuple(histories)), user_line(frame))


def running_call(with_line: bool = True) -> Call:
    """The user's call, or in a backward the autograd node, that has led here."""
    frame: FrameType | None = sys._getframe()
    outermost = None
    while frame and _owners[(code := frame.f_code).co_filename] == _OURS and code.co_name != _ENGINE:
        outermost = frame if id(code) in _entrances else outermost
        frame = frame.f_back
    if outermost is None:
        node = running_node()
        return Call(
            f"the backward of {node_name(node)}" if node else "a collective", line=user_line() if with_line else ""
        )
    found = outermost.f_locals
    return described(function_name(found["func"]), found["args"], found["kwargs"] or {}, frame)


def forget_specs() -> None:
    """Specs keep their meshes alive."""
    _spec_text.cache_clear()


def nodes_made() -> int:
    """The number that autograd will give to this thread's next node."""
    return int(torch.autograd._get_sequence_nr())


def running_node() -> Any:
    """The autograd node whose backward is running, or None."""
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    """Each thread counts its nodes from 0."""
    return int(node._sequence_nr())


def node_name(node: Any) -> str:
    """meshfold's own nodes may have a `label`, which says more than their class does."""
    return str(getattr(node, "label", None) or node.name().partition("Backward")[0].lstrip("_"))
