"""Living with selective activation checkpoints.

Such a checkpoint is a dispatch mode. It keeps the results of the ATen ops that its policy picks, and in the
recomputation hands them out by their number instead of running the op. So it assumes that both passes run the same
ops, and that nothing writes to a result. meshfold's work on local tensors promises neither: it writes in place, fills
caches on a first call, and differs between ranks, which must all make or all skip a collective.

Inside `shielded`, a policy therefore sees ops on DTensors as usual, but of those on local tensors only the costly ones,
and meshfold gets copies of what it keeps. All else runs again. `as_one_op` offers a larger piece of work as a whole.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import checkpoint

from meshfold._torch import compiling, dispatch

Result = TypeVar("Result")

_Keeping, _Replaying = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
_SAVING = True, checkpoint.CheckpointPolicy.MUST_SAVE, checkpoint.CheckpointPolicy.PREFER_SAVE
_COSTLY = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "convolution", "_grouped_mm", "_scaled_mm"}
    | {f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")}
    | {"_scaled_dot_product_flash_attention_for_cpu"}
)

count_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def _modes() -> list[Any]:
    """From the outermost to the innermost."""
    return [torch._C._get_dispatch_stack_at(n) for n in range(count_modes())]


@contextmanager
def _replacing_modes(replace: Callable[[Any], Any]) -> Iterator[None]:
    """`replace` gives None for a mode that is to be left out."""

    def exchange(modes: Sequence[Any]) -> None:
        for _ in range(count_modes()):
            torch._C._pop_torch_dispatch_stack(None)
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)

    before = _modes()
    exchange([mode for mode in map(replace, before) if mode is not None])
    try:
        yield
    finally:
        exchange(before)


class _Shield(dispatch.EagerMode):
    """It stands where a checkpoint's mode stood, and passes on what that may see."""

    supports_higher_order_operators = True

    def __init__(self, mode: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mode = mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs or {})
        if any(issubclass(each, DTensor) for each in types):
            return self.mode.__torch_dispatch__(func, types, args, kwargs)
        is_costly = dispatch.op_name(func) in _COSTLY and not dispatch.mutates(func)
        # Tensors without data belong to a tracer, which runs on the first call only.
        if (
            is_costly
            and not any(issubclass(each, dispatch.StoragelessTensor) for each in types)
            and not args[0].is_meta
        ):
            return self.offer(func, args, kwargs, lambda policy, *question, **named: policy(*question, **named))
        return func(*args, **kwargs or {})

    def offer(self, func: Any, args: Any, kwargs: Any, ask: Callable[..., Any]) -> Any:
        """Run `func`, or replay it. `ask` gets the policy, and what PyTorch would ask that."""
        mode, answers = copy.copy(self.mode), []  # the copy shares the kept results, and their counts

        def policy(*question: Any, **named: Any) -> Any:
            answers.append(ask(self.mode.policy_fn, *question, **named))
            return answers[-1]

        mode.policy_fn = policy
        result = mode.__torch_dispatch__(func, (), args, kwargs)
        is_kept = isinstance(mode, _Keeping) and any(answer in _SAVING for answer in answers)
        return dispatch.tree_map_only(Tensor, Tensor.clone, result) if is_kept else result


def is_watching() -> bool:
    """Whether a selective checkpoint would see the next op. Under torch.compile it only labels the graph's nodes."""
    if not any(isinstance(mode, _Keeping | _Replaying) for mode in _modes()):
        return False
    return not (compiling.is_active() or dispatch.is_recording())


@contextmanager
def shielded() -> Iterator[None]:
    if not (count_modes() and is_watching()):
        yield
        return
    with _replacing_modes(lambda mode: _Shield(mode) if isinstance(mode, _Keeping | _Replaying) else mode):
        yield


class _Work:
    """What a checkpoint takes for an op. Its argument is the function to run."""

    _schema = torch.ops.aten.mm.default._schema  # like this op, it returns no views

    def __call__(self, work: Callable[[], Result]) -> Result:
        return work()


_WORK = _Work()


def as_one_op(work: Callable[[], Result], names: Sequence[str], like: Callable[[], Sequence[Tensor]]) -> Result:
    """Run `work` inside `shielded`, or skip it in a recomputation if the policy keeps one of the ATen ops `names`.

    like: gives the arguments of those ops, and last a result. All ranks must show the policy the same ones.
    """
    shields = [mode for mode in _modes() if isinstance(mode, _Shield)]
    if not shields:
        return work()

    def ask(policy: Callable[..., Any], context: Any, *_: Any) -> bool:
        *args, context.op_output = like()
        return any(policy(context, getattr(torch.ops.aten, name).default, *args) in _SAVING for name in names)

    with _replacing_modes(lambda mode: None if mode is shields[-1] else mode):
        result: Result = shields[-1].offer(_WORK, (lambda: as_one_op(work, names, like),), None, ask)
    return result
