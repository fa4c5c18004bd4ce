"""Try a call on miniature tensors, to learn its dtypes and raise its errors as one process would."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.ops.arguments import Args, Kwargs, replaced


def _stand_in(x: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=x.dtype, device=device).requires_grad_(x.requires_grad)


def rehearse(
    function: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    inputs: Sequence[Tensor],
    outs: Sequence[Tensor],
    shrink: Callable[..., Any] | None,
) -> Any:
    """`inputs` and `outs` are the call's tensors in order. Meta tensors would not do: they check less."""
    # Sizes keep their order, and 0 and 1 keep their meaning, so shapes fit together exactly when the real ones do.
    small = {size: n for n, size in enumerate(sorted({0, 1, *(size for x in inputs for size in x.shape)}))}

    def attempt(call: Callable[..., Any], stand_in: Callable[[Tensor, Sequence[int]], Tensor]) -> Any:
        tensors = [*(stand_in(x, x.shape) for x in inputs), *(stand_in(x, [0]) for x in outs)]
        call_args, call_kwargs = replaced(args, kwargs, tensors)
        return call(*call_args, **call_kwargs)

    def miniature(x: Tensor, shape: Sequence[int]) -> Tensor:
        return _stand_in(x, [small[size] for size in shape], torch.device("cpu") if x.is_meta else x.device)

    # Saved-tensor hooks must not see this: a checkpoint would count tensors that its recomputation never saves.
    with dispatch.without_dispatch_modes(), dispatch.without_saved_tensor_hooks():
        try:
            return attempt(partial(shrink, function) if shrink else function, miniature)
        except Exception as error:
            if any(character.isdigit() for character in str(error)):
                try:
                    attempt(function, partial(_stand_in, device=torch.device("meta")))
                except Exception as with_real_sizes:
                    if type(with_real_sizes) is type(error):
                        raise with_real_sizes from None
                error.add_note(f"Sizes above may be scaled down; the shapes were {[list(x.shape) for x in inputs]}.")
            raise
