"""Find and replace the tensors in a model's arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from meshfold._torch import dispatch

_SIMPLE = frozenset({type(None), bool, int, float, str})


def mapped(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A container in which nothing changes stays the same object. Unlike pytrees, this looks into any dataclass."""
    if type(tree) in _SIMPLE:
        return tree
    if isinstance(tree, Tensor):
        return function(tree)
    put: Callable[[Any, Any, Any], None]
    if isinstance(tree, MutableMapping):
        parts, put = dict(tree), type(tree).__setitem__
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        parts = {each.name: getattr(tree, each.name, None) for each in dataclasses.fields(tree)}
        put = object.__setattr__  # It may be frozen.
    else:
        # PyTorch leaves `is_leaf` in a reference cycle, where it must not keep logits or a cache alive.
        own_id = id(tree)
        old, structure = dispatch.tree_flatten(tree, is_leaf=lambda each: id(each) != own_id)
        new = old if structure.is_leaf() else [mapped(function, each) for each in old]
        return tree if all(a is b for a, b in zip(old, new, strict=True)) else dispatch.tree_unflatten(new, structure)
    if not (changed := {key: new for key, old in parts.items() if (new := mapped(function, old)) is not old}):
        return tree
    tree = copy.copy(tree)
    for key, new in changed.items():
        put(tree, key, new)
    return tree


def tensors(tree: Any) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    mapped(lambda x: found.setdefault(id(x), x), tree)
    return [*found.values()]
