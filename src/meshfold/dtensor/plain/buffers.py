"""Report a plain buffer that is filled with sharded data. Every rank then holds all of it, however small each write."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _options
from meshfold._options import NOTABLE_BYTES
from meshfold._torch import dispatch, hook, stack
from meshfold.dtensor.boundary import layout_of
from meshfold.mesh.plan import reports

_received: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()  # bytes


def note_write(func: hook.Function, target: Tensor, sources: Sequence[DTensor]) -> None:
    """Call it unhooked, before the write. One that reduces its sources, as `index_add_` does, fills no buffer."""
    if type(target) is not Tensor or target.layout != torch.strided or dispatch.is_recording():
        return
    memory, options = target.untyped_storage(), _options.current
    if memory.nbytes() < max(NOTABLE_BYTES, (options.gather_limit + 1) * options.strict):
        return
    is_part = func is Tensor.__setitem__
    copied = [x for x in sources if any(layout_of(x).cuts) and (x.shape == target.shape or is_part)]
    if not copied:
        return
    _received[memory] = total = _received.get(memory, 0) + max(x.numel() for x in copied) * target.element_size()
    if 2 * total > memory.nbytes():
        del _received[memory]
        reports.report(
            f"{stack.function_name(func)} fills a plain tensor of {reports.format_bytes(memory.nbytes())} with sharded "
            "data, so every rank gets all of that.",
            "Make the buffer with empty_like of a sharded tensor, or give the function that fills it a meshfold.rule",
        )
