"""All that the engine knows of other ranks."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from meshfold._cache import cached_property
from meshfold._torch.comm import collectives
from meshfold.folds import is_accelerator
from meshfold.mesh.comm.agreement.ledger import Ledger, Splits, ledger_of
from meshfold.mesh.comm.agreement.statements import ERROR_TYPES
from meshfold.mesh.comm.bytewise import from_bytes
from meshfold.mesh.comm.prices import BETWEEN_HOSTS, HOST, WITHIN_A_HOST, Prices

Coordinate = tuple[int, ...]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_GATHERED_FOR_A_SUM = 1 << 16  # bytes; an all-gather grows with the ranks, and an all-reduce does not

running_mechanism = ContextVar[str | None]("running_mechanism", default=None)


def mechanism(label: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Tell `explain` what a function's collectives are for. The outermost label counts."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        def labelled(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            before = running_mechanism.set(running_mechanism.get() or label)
            try:
                return function(*args, **kwargs)
            finally:
                running_mechanism.reset(before)

        return labelled

    return decorate


@dataclass(frozen=True, eq=False)
class Communicator:
    """A grid of ranks, as one of them sees it. With no dims, that rank is alone."""

    shape: tuple[int, ...] = ()
    coordinate: Coordinate = ()
    groups: tuple[str, ...] = ()  # the name of this rank's process group along each mesh dim
    device_type: str = "cpu"
    dim_names: tuple[str, ...] | None = None
    spans_hosts: bool = False  # if its ranks have accelerators
    lengths: tuple[int, ...] | None = None  # as in `Layout`

    @property
    def prices(self) -> Prices:
        if not is_accelerator(self.device_type):
            return HOST
        return BETWEEN_HOSTS if self.spans_hosts else WITHIN_A_HOST

    def world(self) -> list[Coordinate] | None:
        """The coordinate of each rank of the default process group, if that group can stand in for the grid."""
        return None

    def ledger(self, mesh_dim: int | None) -> Ledger:
        """A `mesh_dim` of None means `world`, here and below."""
        if mesh_dim is None:
            return ledger_of(None, self.device_type)
        return self._ledgers.get(mesh_dim) or self._ledgers.setdefault(
            mesh_dim, ledger_of(self.groups[mesh_dim], self.device_type)
        )

    @cached_property
    def _ledgers(self) -> dict[int, Ledger]:
        return {}

    def compare(
        self, error: Exception | None = None, mesh_dims: Iterable[int] | None = None, waits: bool = False
    ) -> None:
        """Compare now what the ranks have yet to. If that fails, or one rank brings an `error`, all of them raise."""
        for mesh_dim in range(len(self.shape)) if mesh_dims is None else mesh_dims:
            try:
                self.ledger(mesh_dim).compare(error, waits)
            except ERROR_TYPES as found:
                error = found
        if error:
            raise error

    def _group(self, mesh_dim: int | None) -> str | None:
        return None if mesh_dim is None else self.groups[mesh_dim]

    def _all_reduce(self, placement: Partial, local: Tensor, mesh_dim: int) -> Tensor:
        return collectives.all_reduce(local, placement.reduce_op, self.groups[mesh_dim])

    def reduce(self, placement: Partial, local: Tensor, mesh_dim: int) -> Tensor:
        def add_up(rows: Tensor) -> Tensor:
            return from_bytes(rows, (len(rows), *local.shape), local.dtype).sum(0, dtype=local.dtype)

        is_sum = type(placement) is Partial and placement.reduce_op == "sum" and local.dtype != torch.bool
        is_sum &= local.nbytes * self.shape[mesh_dim] <= _MOST_GATHERED_FOR_A_SUM
        work = partial(self._all_reduce, placement, local, mesh_dim)
        result: Tensor = self.ledger(mesh_dim).run(work, local, add_up if is_sum else None)
        return result

    def all_gather(self, data: Tensor, mesh_dim: int) -> Tensor:
        """A row for each rank, with its vector of bytes. There may be gaps between the rows."""

        def gather() -> Tensor:
            return collectives.all_gather(data, self.shape[mesh_dim], self.groups[mesh_dim]).view(-1, len(data))

        rows: Tensor = self.ledger(mesh_dim).run(gather, data, lambda rows: rows)
        return rows

    def all_to_all(self, data: Tensor, received: list[int], sent: list[int], mesh_dim: int | None) -> Tensor:
        """`data` is a vector."""
        result: Tensor = self.ledger(mesh_dim).run(
            lambda: self.start_all_to_all(data, received, sent, mesh_dim)(), data, splits=Splits(received, sent)
        )
        return result

    def announce(self, like: Tensor, mesh_dim: int | None) -> None:
        """Check that the ranks agree, before collectives that do not check for themselves."""
        self.ledger(mesh_dim).run(lambda: None, like)

    def start_all_to_all(
        self, data: Tensor, received: list[int], sent: list[int], mesh_dim: int | None
    ) -> Callable[[], Tensor]:
        """Gives a function that waits for the result. It waits for no other rank, so `announce` must come first."""
        return collectives.start_all_to_all(data, received, sent, self._group(mesh_dim))

    def start_average(self, data: Tensor, mesh_dim: int) -> Callable[[], Tensor]:
        """Average `data` in place. Gives a function that waits for that."""
        self.announce(data, mesh_dim)
        return collectives.start_average(data, self.groups[mesh_dim])

    def start_together(self, own: list[bytes]) -> list[bytes]:
        """Raise on all ranks unless they are in the same call. Gives the first rank's `own`."""
        error = None
        for mesh_dim in range(len(self.shape)):
            try:
                own = self.ledger(mesh_dim).start_together(own, error)
            except ERROR_TYPES as found:
                error = found
        if error:
            raise error
        return own
