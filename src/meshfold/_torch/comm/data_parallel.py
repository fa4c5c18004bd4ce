"""What DDP and FSDP2 do with a model's weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel


def running_ddp() -> DistributedDataParallel | None:
    """The one whose forward has led here."""
    found: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return found


def weights_of(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """Those whose gradients it averages."""
    return [weight for weight in ddp._module_parameters if weight.requires_grad]


def has_own_reduction(ddp: DistributedDataParallel) -> bool:
    """Whether a communication hook has taken the reduction over, on ranks of its own choice."""
    return bool(ddp._comm_hooks)


def reduce_over(ddp: DistributedDataParallel, group: dist.ProcessGroup) -> None:
    ddp._update_process_group(group)


class FsdpGroup:
    """Weights that FSDP2 gathers and reduces together."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    @property
    def mesh(self) -> DeviceMesh:
        mesh: DeviceMesh = self._inner.mesh_info.mesh
        return mesh

    @property
    def shard(self) -> int:
        """The number of the part that this rank holds."""
        return int(getattr(self._inner.mesh_info, "shard_mesh_rank", 0))

    def gathered_weights(self) -> list[nn.Parameter]:
        """Those that the model sees. Each is made when it is first gathered, and then kept."""
        return [each._unsharded_param for each in self._inner.fsdp_params if hasattr(each, "_unsharded_param")]

    def has_unreduced_gradients(self) -> bool:
        if self._inner._partial_reduce_output is not None:
            return True
        has_accumulated = any(each.unsharded_accumulated_grad is not None for each in self._inner.fsdp_params)
        return has_accumulated or any(weight.grad is not None for weight in self.gathered_weights())

    @property
    def after_reducing(self) -> Callable[[Tensor], None] | None:
        """It may change this rank's part of the gradients, which is flat and in the reduce dtype."""
        found: Callable[[Tensor], None] | None = self._inner._all_reduce_hook
        return found

    @after_reducing.setter
    def after_reducing(self, hook: Callable[[Tensor], None] | None) -> None:
        self._inner._all_reduce_hook = hook

    def set_reducing(self, reduces: tuple[bool, bool]) -> tuple[bool, bool]:
        """Whether a backward reduces over the ranks that shard, and over those that replicate. Gives the old values."""
        before = self._inner.reduce_grads, self._inner.all_reduce_grads
        self._inner.reduce_grads, self._inner.all_reduce_grads = reduces
        return before


def is_fsdp_hook(hook: object) -> bool:
    """Whether it is the hook that FSDP2 puts on a module's outputs, to gather the weights before their backward."""
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp.")


def fsdp_groups(model: nn.Module) -> Iterator[FsdpGroup]:
    # Importing FSDP2 for its class would register ops.
    wrapped: list[Any] = [each for each in model.modules() if hasattr(each, "_get_fsdp_state")]
    for state in dict.fromkeys(each._get_fsdp_state() for each in wrapped):
        # PyTorch 2.11 has one group at most.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        yield from map(FsdpGroup, filter(None, groups))


def weights_of_older_wrappers(model: nn.Module) -> set[int]:
    """The ids of those that the first FSDP, or DDP in the form of `replicate`, looks after. They seem to be plain."""
    from torch.distributed._composable import _get_registry

    wrapped = (
        each
        for each in model.modules()
        if hasattr(each, "_fsdp_wrapped_module") or "replicate" in (_get_registry(each) or ())
    )
    return {id(weight) for each in wrapped for weight in each.parameters() if type(weight.data) is Tensor}


def persistent_buffers(module: nn.Module) -> list[str]:
    """The names of its own buffers that belong to its state."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table, which may be written to."""
    return module._buffers


def broadcast_together(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """From the group's first rank, in a few large collectives."""
    dist._broadcast_coalesced(group, tensors, 250 << 20, 0)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()
