"""Keep a selective checkpoint from looking inside an op of ours."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode


@contextmanager
def _without_checkpoints() -> Iterator[None]:
    with ExitStack() as stack:
        modes = _get_current_dispatch_mode_stack()
        for _ in modes:
            stack.callback(_push_mode, _pop_mode())
        for mode in modes:
            if not isinstance(mode, _CachingTorchDispatchMode | _CachedTorchDispatchMode):
                _push_mode(mode)
                stack.callback(_pop_mode)
        yield


def unseen() -> AbstractContextManager[None]:
    """Inside, a selective checkpoint saves nothing: it would keep buffers that are reused. Other modes stay on."""
    return _without_checkpoints() if torch._C._len_torch_dispatch_stack() else nullcontext()
