"""Decide who averages each weight's gradient over the mesh: FSDP2, DDP, or buckets of our own.

A weight that none of them can take has its gradient summed after each use, which is slower and just as right.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from meshfold._torch import autograd
from meshfold._torch.comm import data_parallel
from meshfold._torch.comm.data_parallel import FsdpGroup
from meshfold._torch.patches import Lease, lease
from meshfold.dtensor.boundary import communicator
from meshfold.dtensor.plain.averages import Averager, averagers, is_on_device
from meshfold.mesh.comm.buckets import Buckets
from meshfold.model.ranks import from_each_rank, ranks_along, ranks_of


class _InBuckets(Averager):
    watches_weights = True

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh)
        self.is_deferring = False
        self._buckets = Buckets(communicator(mesh))
        self._owing: Any = WeakIdKeyDictionary()  # Weights whose gradients may differ, and if each is in a bucket.

    @property
    def owes_a_mean(self) -> bool:
        return bool(self._owing)

    def include(self, weight: Tensor) -> None:
        """Average its gradient too, unless that is under way."""
        if not self._owing.get(weight):
            self.after_accumulating(weight)

    def before_accumulating(self, weight: Tensor) -> None:
        self._buckets.take_back(id(weight))

    def after_accumulating(self, weight: Tensor) -> None:
        if self.is_deferring:
            self._owing[weight] = False
        else:
            self._add(weight)

    def _add(self, weight: Tensor) -> None:
        self._owing[weight] = True
        # A share is never sparse, so a sparse gradient is whole.
        gradient = weight.grad
        if gradient is not None and gradient.layout == torch.strided and is_on_device(weight, self.mesh):
            self._buckets.add(id(weight), gradient.detach())

    def after_backward(self, has_failed: bool) -> None:
        if has_failed:
            self._buckets.abandon()
            self._owing.update(dict.fromkeys(self._owing, False))
        elif not self.is_deferring:
            for weight in [weight for weight, is_added in self._owing.items() if not is_added]:
                self._add(weight)
            self._buckets.finish()
            self._owing.clear()


class _WithFsdp(Averager):
    """Finishes what FSDP2 has reduced. That is this rank's part alone, so the factor N costs little there."""

    may_divide = True

    def __init__(self, mesh: DeviceMesh, group: FsdpGroup, mesh_dims: Sequence[int]) -> None:
        """`mesh_dims` are those that FSDP2's own ranks do not span."""
        super().__init__(mesh)
        self._group, self._mesh_dims, self._lease = ref(group), mesh_dims, list[Lease]()
        self.earlier: Callable[[Tensor], None] | None = None
        self.gathers_weights = not mesh_dims and group.mesh.ndim == 1
        self.install(group)

    def install(self, group: FsdpGroup) -> None:
        """A hook that the program sets at any time runs after this one."""
        if (found := group.after_reducing) is not self:
            self.earlier = found.earlier if isinstance(found, _WithFsdp) else found
            group.after_reducing = self

    def before_backward(self) -> None:
        if group := self._group():
            self.install(group)
            if not group.has_unreduced_gradients():
                self.divisor, self._lease = self.mesh.size(), [lease()]  # Any backward must now come by meshfold.

    def after_backward(self, has_failed: bool) -> None:
        if not ((group := self._group()) and group.has_unreduced_gradients()):
            self.divisor, self._lease = 1, []

    def __call__(self, part: Tensor) -> None:
        for mesh_dim in self._mesh_dims:
            communicator(self.mesh).start_average(part, mesh_dim)()
        if self.divisor > 1:
            part.mul_(self.divisor)
        if self.earlier:
            self.earlier(part)


def _ranks_of(ddp: DistributedDataParallel) -> set[int]:
    return set(dist.get_process_group_ranks(ddp.process_group))


class Gradients:
    def __init__(self, mesh: DeviceMesh, weights: Iterable[Tensor]) -> None:
        self._mesh, self._ours, self._theirs = mesh, _InBuckets(mesh), Averager(mesh)
        # Only weights that are plain now count. FSDP2 around a larger model shows plain ones during the forward.
        self.weights = [weight for weight in weights if not isinstance(weight, DTensor)]
        self._fsdp: list[tuple[FsdpGroup, _WithFsdp | None]] = []
        self._widened: ref[DistributedDataParallel] | None = None
        self._state: object = None  # what the weights were last assigned for
        self._has_whole_gradients = False
        self.data_parallel_ranks: set[int] = set()
        self._assign(None)

    def _dims_outside(self, ranks: set[int]) -> list[int]:
        return [m for m in range(self._mesh.ndim) if not ranks_along(self._mesh, m) <= ranks]

    def share_with_fsdp(self, model: nn.Module) -> None:
        """All ranks of the mesh must call this."""
        is_aligned: dict[object, bool] = {}
        for group in data_parallel.fsdp_groups(model):
            outside = self._dims_outside(ranks := ranks_of(group.mesh))
            if (key := id(group.mesh)) not in is_aligned:
                # Two ranks can only average their parts if those are the same part.
                shards = [from_each_rank(group.shard, self._mesh, mesh_dim) for mesh_dim in outside]
                is_aligned[key] = all(len(set(each)) == 1 for each in shards)
            self._fsdp.append((group, _WithFsdp(self._mesh, group, outside) if is_aligned[key] else None))
            self.data_parallel_ranks |= ranks

    def share_with_ddp(self, ddp: DistributedDataParallel) -> None:
        """Make DDP's one reduction span the mesh too. All ranks of both must call this."""
        ranks = _ranks_of(ddp)
        if outside := self._dims_outside(ranks):
            for mesh_dim in outside:
                ranks = set[int]().union(*from_each_rank(ranks, self._mesh, mesh_dim))
            backend = dist.get_backend(ddp.process_group)
            if len(ranks) == dist.get_world_size() and backend == dist.get_backend():
                group = dist.group.WORLD
            else:
                group = dist.new_group(sorted(ranks), backend=backend, use_local_synchronization=True)
            assert isinstance(group, dist.ProcessGroup)
            data_parallel.reduce_over(ddp, group)
            self._widened = ref(ddp)
        self.data_parallel_ranks |= ranks

    def has_replicas_here(self) -> bool:
        """Whether this forward is one of DDP's or FSDP2's, which the other replicas make too."""
        return bool(self._fsdp) or data_parallel.running_ddp() is not None

    def _assign(self, ddp: DistributedDataParallel | None) -> None:
        averagers.update((weight, self._ours) for weight in self.weights)
        if ddp is None:
            return
        is_widened = self._widened is not None and self._widened() is ddp
        keeps_old_ranks = is_widened and data_parallel.has_own_reduction(ddp)
        spans_mesh = not (keeps_old_ranks or self._dims_outside(_ranks_of(ddp)))
        for weight in data_parallel.weights_of(ddp):
            if averagers.get(weight) is self._ours:
                averagers[weight] = self._theirs if spans_mesh else None

    def after_forward(self, has_sharded: bool, results: Sequence[Tensor]) -> None:
        """For a forward that autograd has recorded."""
        ddp = data_parallel.running_ddp()
        if (state := ddp and (ref(ddp), data_parallel.has_own_reduction(ddp))) != self._state:
            self._state = state
            self._assign(ddp)
        for group, averager in self._fsdp:
            averagers.update((weight, averager) for weight in group.gathered_weights())
        if not has_sharded:
            for x in results:
                if x.grad_fn is not None:
                    x.grad_fn.register_prehook(self._note_whole_gradients)

    def _note_whole_gradients(self, _: object) -> None:
        self._has_whole_gradients = True
        autograd.after_this_backward(self._average_whole_gradients)

    def _average_whole_gradients(self) -> None:
        """Kernels that are not deterministic leave other roundings on each rank, and the weights would drift."""
        if not self._has_whole_gradients:  # Each of the results has asked.
            return
        self._has_whole_gradients = False
        for weight in self.weights:
            if averagers.get(weight) is self._ours:
                self._ours.include(weight)
        self._ours.after_backward(has_failed=False)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        with ExitStack() as stack:
            for group, _ in self._fsdp:
                stack.callback(group.set_reducing, group.set_reducing((False, False)))
            stack.callback(setattr, self._ours, "is_deferring", self._ours.is_deferring)
            self._ours.is_deferring = True
            yield

    def release(self) -> None:
        for weight in (*self.weights, *(weight for group, _ in self._fsdp for weight in group.gathered_weights())):
            averagers.pop(weight, None)
        for group, averager in self._fsdp:
            if averager and group.after_reducing is averager:
                group.after_reducing = averager.earlier
