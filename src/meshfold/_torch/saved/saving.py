"""What autograd has saved, and how to keep a tensor's values safe from later writes without copying it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch


class SavedPlaces(NamedTuple):
    """The positions of the arguments and results that a backward will read. A write to those makes it raise."""

    arguments: frozenset[int]
    results: frozenset[int]
    is_exact: bool  # whether the same call on other sizes is sure to read no more


def _saved_by(node: Any) -> Iterator[Tensor]:
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            found = getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
            yield from (x for x in (found if isinstance(found, tuple) else [found]) if x is not None)


def saved_places(arguments: Sequence[Tensor], results: Sequence[Tensor], is_exact: bool) -> SavedPlaces | None:
    """For a call that has just been made. None if autograd has recorded nothing, or does not let us look."""
    nodes: list[Any] = [x.grad_fn for x in results if x.grad_fn]
    if not nodes:
        return None
    for node in nodes:  # the list grows meanwhile
        nodes += {each for each, _ in node.next_functions if each and each not in nodes}
    try:
        with dispatch.without_dispatch_modes():
            memory = {x.untyped_storage()._cdata for node in nodes for x in _saved_by(node)}
        first, second = (
            frozenset(n for n, x in enumerate(side) if x.untyped_storage()._cdata in memory)
            for side in (arguments, results)
        )
        return SavedPlaces(first, second, is_exact)
    except (RuntimeError, AttributeError):  # sparse and transformed tensors have no storage
        return None


def snapshot(x: Tensor, may_be_a_weight: bool = False) -> Tensor:
    """A clone that shares the memory of `x` until either of them is written to. Autograd follows it.

    The one that is written to then moves. So memory whose address NumPy or a CUDA graph holds is copied at once.
    """
    if x.is_meta:
        return x
    if may_be_a_weight:  # FSDP frees a weight by resizing its storage, which breaks one that has ever been shared.
        return x.clone()
    if type(x) is not Tensor or dispatch.is_recording() or dispatch.is_transformed(x):
        return x.clone()
    if not (x.numel() and x.untyped_storage().resizable()) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return x.clone()
    try:
        with dispatch.without_dispatch_modes():  # a mode that counts memory would count this
            return torch._lazy_clone(x)
    except RuntimeError:  # shared memory, for one, cannot change hands
        return x.clone()


def address(x: Tensor) -> int:
    """`data_ptr()` for reading, or for a new tensor. It does not make a snapshot take memory of its own."""
    if not torch._C._is_cow_tensor(x):
        return x.data_ptr()
    return int(torch._C._data_address(x) + x.storage_offset() * x.element_size())


def memory_of(x: Tensor) -> int:
    """Equal for tensors that share their storage."""
    return int(x.untyped_storage()._cdata)


@cache
def _slots(kind: Hashable) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def memory_saved_by(nodes: Iterable[Any]) -> set[int]:
    """Without what a saved-tensor hook has taken, for which PyTorch checks no writes either. It runs no hook."""
    slots = (getattr(node, name) for node in nodes for name in _slots(node.__class__))
    saved = (each for slot in slots for each in (slot if isinstance(slot, tuple) else [slot]))
    tensors = (each.data for each in saved if each is not None and each.unpack_hook is None)
    return {memory_of(x) for x in tensors if type(x) is Tensor and x.layout == torch.strided}
