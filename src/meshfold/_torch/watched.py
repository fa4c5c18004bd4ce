"""DTensors that meshfold hears of whenever they are used.

Their spec equals no ordinary one, so DTensor never finds a cached sharding for them, and has to ask.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec


class Watcher(Protocol):
    def before_read(self, x: Tensor) -> None: ...
    def after_write(self, x: Tensor) -> None: ...


class WatchedSpec(DTensorSpec):
    plain: DTensorSpec
    watcher: Watcher | None = None
    tensor: "weakref.ref[Tensor]"
    local: Tensor | None = None  # DTensor may use the spec again for other data
    is_read_by_graph = True  # If not, the graph breaks before any call that reads the tensor.

    @staticmethod
    def of(plain: DTensorSpec, **attributes: object) -> "WatchedSpec":
        spec = object.__new__(WatchedSpec)
        vars(spec).update(vars(plain), plain=plain, **attributes)
        return spec

    def _check_equals(self, other: object, skip_shapes: bool = False) -> bool:
        # A compiled graph's guard, the last thing to run before the graph reads the data.
        is_read = skip_shapes and getattr(other, "is_read_by_graph", False)
        if is_read and self.watcher and (x := self.tensor()) is not None and watcher(x):
            read_for_graph(cast(DTensor, x))
        return type(other) is WatchedSpec and super()._check_equals(other, skip_shapes)

    def __eq__(self, other: object, /) -> bool:
        return self._check_equals(other)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __deepcopy__(self, memo: Any) -> "WatchedSpec":
        return WatchedSpec.of(self.plain, is_read_by_graph=self.is_read_by_graph)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(0)


def watch(x: DTensor, watcher: Watcher) -> DTensor:
    x._spec = spec = WatchedSpec.of(x._spec, watcher=watcher, local=x._local_tensor)
    spec.is_read_by_graph = not getattr(watcher, "holds_no_data", False)
    # PyTorch 2.11 leaks the spec of a view's input, which must then keep no data alive.
    spec.tensor = weakref.ref(x, lambda _: vars(spec).update(watcher=None, local=None))
    return x


def read_for_graph(x: DTensor) -> None:
    """A graph's guard may be asked again, so `x` keeps its kind of spec."""
    spec = x._spec
    watcher(x).before_read(x)
    x._spec = spec
    vars(spec).update(is_read_by_graph=True)


def release(x: Any) -> None:
    """Make `x` an ordinary DTensor again."""
    x._spec = plain_spec(x)


def take_over(x: DTensor, other: DTensor) -> None:
    """Give `x` the shard and the watcher of `other`."""
    x._local_tensor, x._spec = other._local_tensor, plain_spec(other)
    if found := watcher(other):
        watch(x, found)


def stale_local(x: DTensor) -> Tensor:
    """This rank's data as it is, without a word to the watcher."""
    return x._local_tensor


def is_marked(x: object) -> bool:
    return isinstance(x, DTensor) and type(x._spec) is WatchedSpec


def watcher(x: Any) -> Any:
    spec = getattr(x, "_spec", None)
    return spec.watcher if type(spec) is WatchedSpec and spec.local is x._local_tensor else None


def plain_spec(x: DTensor) -> DTensorSpec:
    return x._spec.plain if type(x._spec) is WatchedSpec else x._spec


@contextmanager
def unwatched(x: DTensor) -> Iterator[None]:
    """`x` brought up to date, for DTensor's own code, whose caches would keep its watcher alive."""
    if found := watcher(x):
        found.before_read(x)
    spec, x._spec = x._spec, plain_spec(x)
    try:
        yield
    finally:
        x._spec = spec
