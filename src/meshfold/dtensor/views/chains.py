"""Keep chains of views short, as in `rest = rest[2:]` in a loop.

For a tensor subclass, autograd keeps every link of such a chain alive. So now and then the next piece is cut from the
chain's first tensor instead, which is the same to a tensor that needs no gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import compiling, dispatch, dtensor, hook, watched
from meshfold.engine.arguments import Args, Kwargs, tensors_in

_MOST_LINKS = 32
_CUTTING = frozenset(
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("__getitem__", "chunk", "narrow", "split", "split_with_sizes", "tensor_split")
    if hasattr(owner, name)
)


class Chain(NamedTuple):
    first: Tensor
    shadow: Tensor  # The same views of a row-major meta tensor. Its strides and offset say where the last link lies.
    links: int

    def box(self) -> tuple[slice, ...] | None:
        """The subscript that cuts the last link from `first`, if slices can."""
        rest, found = int(self.shadow.storage_offset()), []
        units = torch.empty(self.first.shape, device="meta").stride()
        for size, stride, unit, whole in zip(
            self.shadow.shape, self.shadow.stride(), units, self.first.shape, strict=False
        ):
            (start, rest), step = divmod(rest, unit), stride // unit
            if not step or stride % unit or start + (size - 1) * step >= whole:
                return None
            found.append(slice(start, start + size * step, step))
        return tuple(found) if self.shadow.numel() and len(found) == self.shadow.ndim == self.first.ndim else None


def _extend(func: hook.Function, args: Args, kwargs: Kwargs, result: Any) -> None:
    with hook.unhooked(), dispatch.unobserved():
        x = args[0]
        if len(tensors_in(*args, *kwargs.values())) > 1 or x.requires_grad:
            return
        chain = getattr(watched.watcher(x), "chain", None) or Chain(x, torch.empty(x.shape, device="meta"), 0)
        for piece, shadow in zip(tensors_in(result), tensors_in(func(chain.shadow, *args[1:], **kwargs)), strict=True):
            if hasattr(alias := watched.watcher(piece), "chain") and piece is not x:
                alias.chain = Chain(chain.first, shadow, chain.links + 1) if dtensor.is_view(shadow) else None


def may_cut(func: hook.Function, args: Args) -> bool:
    return func in _CUTTING and bool(args) and watched.is_marked(args[0]) and not compiling.is_active()


def cut(func: hook.Function, args: Args, kwargs: Kwargs, run: hook.Handler) -> Any:
    """Make a call that cuts pieces from a copy."""
    chain = getattr(watched.watcher(args[0]), "chain", None)
    if chain and chain.links >= _MOST_LINKS and not args[0].requires_grad and (box := chain.box()):
        args = (x := chain.first[box]), *args[1:]
        if hasattr(alias := watched.watcher(x), "chain"):
            alias.chain = chain._replace(links=1)
    _extend(func, args, kwargs, result := run(func, args, kwargs))
    return result
