"""Notice when a `torch.nn.Module` that a traced function used has changed: its mode, a weight, a setting or a hook."""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _within_reach(function: Callable[..., Any], arguments: Sequence[Any]) -> Iterator[Module]:
    """Through arguments, closures and containers, and the globals and attributes that the code names."""
    pending: list[Any] = [*arguments, function]
    seen: dict[int, object] = {}
    names: set[str] = set()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, Module):
            yield each
        elif isinstance(each, MethodType):
            pending += each.__self__, each.__func__
        elif isinstance(each, partial):
            pending += each.args, each.keywords, each.func
        elif isinstance(each, list | tuple | dict):
            pending += each.values() if isinstance(each, dict) else each
        elif isinstance(each, FunctionType):
            pending += each.__defaults__, each.__kwdefaults__
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # it is still empty
                    pending.append(cell.cell_contents)
            if each.__globals__.get("__name__", "").partition(".")[0] not in ("torch", "meshfold"):
                names |= (own := _names(each.__code__))
                pending += map(each.__globals__.get, own)
        else:
            attributes = getattr(each, "__dict__", {})
            pending += (attributes[name] for name in (*names, "__wrapped__") if name in attributes)


@contextmanager
def modules_used(function: Callable[..., Any], arguments: Sequence[Any]) -> Iterator[list[Module]]:
    """Those that `function` can read, and those that this thread calls meanwhile."""
    found, thread = list(_within_reach(function, arguments)), threading.get_ident()

    def note(module: Module, _: object) -> None:
        if threading.get_ident() == thread:
            found.append(module)

    with register_module_forward_pre_hook(note):
        yield found


class ModuleState:
    """Which object each attribute holds. Parameters, buffers, children and hooks are in attributes that are dicts."""

    def __init__(self, modules: Sequence[Module]) -> None:
        tables = [*{id(each): vars(each) for module in modules for each in module.modules()}.values()]
        tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
        self._views = [table.values() for table in tables]
        self._held = [*chain.from_iterable(self._views)]

    def has_changed(self) -> bool:
        held = [*chain.from_iterable(self._views)]
        return len(held) != len(self._held) or any(map(operator.is_not, held, self._held))
