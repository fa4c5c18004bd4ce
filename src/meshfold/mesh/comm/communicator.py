"""All that the engine knows of other ranks."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from torch import Tensor
from torch.distributed.tensor import Partial

from meshfold._torch import collectives
from meshfold.folds import is_accelerator
from meshfold.mesh.comm.prices import BETWEEN_HOSTS, HOST, WITHIN_A_HOST, Prices

Coordinate = tuple[int, ...]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

running_mechanism = ContextVar[str | None]("running_mechanism", default=None)


def mechanism(label: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Tell `explain` what a function's collectives are for. The outermost label counts."""

    def labelled(function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        before = running_mechanism.set(running_mechanism.get() or label)
        try:
            return function(*args, **kwargs)
        finally:
            running_mechanism.reset(before)

    return lambda function: lambda *args, **kwargs: labelled(function, *args, **kwargs)


@dataclass(frozen=True, eq=False)
class Communicator:
    """A grid of ranks, as one of them sees it. With no dims, that rank is alone."""

    shape: tuple[int, ...] = ()
    coordinate: Coordinate = ()
    groups: tuple[str, ...] = ()  # the name of this rank's process group along each mesh dim
    device_type: str = "cpu"
    dim_names: tuple[str, ...] | None = None
    spans_hosts: bool = False  # if its ranks have accelerators

    @property
    def prices(self) -> Prices:
        if not is_accelerator(self.device_type):
            return HOST
        return BETWEEN_HOSTS if self.spans_hosts else WITHIN_A_HOST

    def world(self) -> list[Coordinate] | None:
        """The coordinate of each rank of the default process group, if that group can stand in for the grid."""
        return None

    def reduce(self, placement: Partial, local: Tensor, mesh_dim: int) -> Tensor:
        return collectives.all_reduce(local, placement.reduce_op, self.groups[mesh_dim])

    def all_gather(self, data: Tensor, mesh_dim: int) -> Tensor:
        return collectives.all_gather(data, self.shape[mesh_dim], self.groups[mesh_dim])

    def all_to_all(self, data: Tensor, received: list[int], sent: list[int], mesh_dim: int | None) -> Tensor:
        return self.start_all_to_all(data, received, sent, mesh_dim)()

    def start_all_to_all(
        self, data: Tensor, received: list[int], sent: list[int], mesh_dim: int | None
    ) -> Callable[[], Tensor]:
        """Gives a function that waits for the result. A `mesh_dim` of None means `world`."""
        return collectives.start_all_to_all(data, received, sent, None if mesh_dim is None else self.groups[mesh_dim])
