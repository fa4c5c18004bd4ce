"""Measure one rank's traffic and tensor memory, by watching the ops that reach local tensors."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from meshfold._torch import dispatch
from meshfold._torch.comm import groups


class Listener(dispatch.TorchDispatchMode):
    """A context manager that hears of each op on local tensors. It slows ops down, so time them outside it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would step aside

    def heard(self, transfer: groups.Transfer | None) -> None:
        """Called before each op, with what it sends if it is a collective."""

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.heard(groups.transfer(func, args))
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented  # DTensor goes first, and its local ops come back here
        return self.run(func, args, kwargs or {})

    def run(self, func: dispatch.Overload, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


class Meter(Listener):
    def __init__(self) -> None:
        super().__init__()
        self.transfers: list[groups.Transfer] = []
        self.peak_bytes = 0  # the most that tensors made inside held at once
        self._live: dict[int, int] = {}

    def heard(self, transfer: groups.Transfer | None) -> None:
        self.transfers += [transfer] if transfer else []

    def run(self, func: dispatch.Overload, args: Any, kwargs: Any) -> Any:
        if not groups.is_functional_collective(func) or dispatch.mutates(func):
            return func(*args, **kwargs)
        # A backend's thread lets go of its buffers whenever it next runs. It gets copies, so that peaks repeat.
        received = func(*dispatch.tree_map_only(Tensor, Tensor.clone, args), **kwargs)
        return dispatch.tree_map_only(Tensor, lambda x: groups.arrived(x).clone(), received)

    @property
    def sent(self) -> int:
        return sum(transfer.sent for transfer in self.transfers)

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        given = {id(x.untyped_storage()) for x in _stored((args, kwargs))}
        for x in _stored(result):
            storage = x.untyped_storage()
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
                self.peak_bytes = max(self.peak_bytes, sum(self._live.copy().values()))
        return result


def _stored(values: Any) -> list[Tensor]:
    return [x for x in dispatch.tree_flatten(values)[0] if type(x) in (Tensor, Parameter) and x.layout == torch.strided]
