"""What a DTensor remembers of how it was made, so that ranks can tell whether they made theirs alike.

Its *history* is a number that stands for the calls that led to it. It goes into the tag of any collective on the
tensor, so `x.sin().sum()` on one rank never meets `x.cos().sum()` on another. Keeping it costs each call a little, and
is done under `replicate_plain` only.

Its *doubts* are notes of plain tensors that met nothing but replicated ones. One rank may make such calls alone, as
for a log, so the notes are not compared until the tensor meets sharded data, is read, or starts a backward.

Both travel with the tensor. What one rank does on the side therefore never counts as a disagreement.
"""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _options
from meshfold._torch import dtensor, hook, spellings
from meshfold._torch.short.calls import sort_out
from meshfold._torch.stack import HISTORY
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.mesh.comm.agreement.statements import Note

_DOUBTS = "_meshfold_doubts"
_KEEP_VALUES = frozenset({"clone", "contiguous", "cpu", "cuda", "detach", "redistribute", "to", "__get__"})
OTHER_TENSORS = (Tensor.grad.__get__, Tensor._grad.__get__, Tensor._base.__get__)  # type: ignore[union-attr]

doubted: set[int] = set()  # While this is empty, no tensor has doubts.


class _Doubts(list[Note]):
    def __init__(self, notes: Iterable[Note]) -> None:
        super().__init__(notes)
        doubted.add(id(self))

    def __del__(self, forget: Any = doubted.discard) -> None:
        forget(id(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved tensor has none, and opens without meshfold."""
        return OrderedDict, ()


def doubts_of(tensors: Iterable[Tensor]) -> list[Note]:
    if not doubted:
        return []
    return [*dict.fromkeys(note for x in tensors for note in vars(x).get(_DOUBTS, ()) if not note.is_settled)]


def code_of(func: hook.Function) -> int | None:
    """What stands for the function in a history. None if its result has the history of its first DTensor."""
    name = getattr(func, "__name__", "")
    return None if name in _KEEP_VALUES else zlib.crc32(name.encode())


def of_call(code: int | None, first: DTensor, integers: list[int], floats: list[float]) -> int:
    """The history of a call's first result, given what `sort_out` has found among its arguments."""
    if code is None:
        return getattr(first, HISTORY, 0)
    # A float that the host has read from an accelerator may differ by rounding.
    return hash((code, *integers, *floats) if floats and dtensor.is_on_cpu(first) else (code, *integers))


def record(
    func: hook.Function, args: Args, kwargs: Kwargs, spread: Sequence[DTensor], result: Any, doubts: Sequence[Note]
) -> None:
    """After a call on the DTensors `spread`, mark what it has made or written to."""
    if result is not None and not isinstance(result, DTensor | tuple | list):
        return
    written = tensors_in(*spellings.written(func, args, kwargs))
    made = [x for x in tensors_in(result) if isinstance(x, DTensor) and not any(x is each for each in spread)]
    if not (marked := made + [x for x in written if isinstance(x, DTensor)]) or func in OTHER_TENSORS:
        return
    if doubts:
        shared = _Doubts(doubts)
        for x in (*marked, *(dtensor.base_of(x) for x in written)):
            vars(x)[_DOUBTS] = _Doubts(dict.fromkeys([*doubts_of([x]), *doubts])) if _DOUBTS in vars(x) else shared
    if not _options.current.replicate_plain:
        return
    integers, floats = list[int](), list[float]()
    sort_out((*args, *kwargs.values()), [], [], integers, floats)
    history = of_call(code_of(func), spread[0], integers, floats)
    for n, x in enumerate(marked):
        vars(x)[HISTORY] = history + n
