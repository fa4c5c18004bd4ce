"""Step between autograd and a program's saved-tensor hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint

from meshfold._torch.patches import Patch, wrapping

Pack = Callable[[Tensor], Any]
Unpack = Callable[[Any], Tensor]

_OF_CHECKPOINTS = checkpoint._checkpoint_hook, checkpoint._recomputation_hook


def around_hooks(adapted: Callable[[Pack, Unpack], tuple[Pack, Unpack]]) -> Patch:
    """Autograd gets the hooks that `adapted` makes. A checkpoint's stay, as do graphs that the compiler inlines."""

    def enter(stock: Callable[..., None], hooks: saved_tensors_hooks) -> None:
        if isinstance(hooks, _OF_CHECKPOINTS) or isinstance(hooks.pack_hook, torch.fx.GraphModule):
            stock(hooks)
        else:
            stock(saved_tensors_hooks(*adapted(hooks.pack_hook, hooks.unpack_hook)))

    return wrapping(saved_tensors_hooks, "__enter__", enter)
