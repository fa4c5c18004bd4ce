"""PyTorch's dispatcher, as a tracer needs it."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

__all__ = ["TorchDispatchMode", "TreeSpec", "tree_flatten", "tree_map_only", "tree_unflatten"]

Overload: TypeAlias = OpOverload[..., Any]
Subclass = TypeVar("Subclass", bound="StoragelessTensor")

LinAlgError: type[Exception] = torch.linalg.LinAlgError

_NOTHING = nullcontext()

without_dispatch_modes = _disable_current_modes
without_autocast: Callable[[], AbstractContextManager[None]] = torch._C._DisableAutocast


class EagerMode(TorchDispatchMode):
    """For a mode that never runs under torch.compile. Shielding it would import Dynamo, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class StoragelessTensor(torch.Tensor):
    """A tensor that has a shape, strides and a dtype, but no data."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def make(cls: type[Subclass], shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> Subclass:
        made: Subclass = cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=torch.device("cpu"))
        return made


@cache
def op_name(op: Overload) -> str:
    """`add_` for `aten.add_.Tensor`. Ops of other libraries keep their namespace."""
    return op._schema.name.removeprefix("aten::")


def mutates(op: Overload) -> bool:
    return op._schema.is_mutable


class Parameter(NamedTuple):
    name: str
    default: Any
    holds_tensors: bool


def parameters(op: Overload) -> list[Parameter]:
    return [Parameter(each.name, each.default_value, "Tensor" in str(each.type)) for each in op._schema.arguments]


def fresh_tensors_returned(op: Overload) -> int | None:
    """None if `op` returns anything else."""
    returns = op._schema.returns
    return len(returns) if all(str(each.type) == "Tensor" and not each.alias_info for each in returns) else None


_UNTAGGED_POINTWISE = frozenset(
    {f"{name}_backward" for name in ("elu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu")}
    | {f"{name}_backward" for name in ("mish", "rrelu_with_noise", "softplus", "softshrink", "_prelu_kernel")}
    | {"complex", "_conj_physical", "floor_divide", "hardswish", "polar", "_prelu_kernel"}
    | {f"prims::{name}" for name in ("add", "div", "mul", "sub")}  # Forward mode finds a zero tangent's shape by these.
)


def is_pointwise(op: Overload) -> bool:
    return (torch.Tag.pointwise in op.tags or op_name(op) in _UNTAGGED_POINTWISE) and bool(fresh_tensors_returned(op))


def is_view(op: Overload) -> bool:
    """`_unsafe_view` is one too, of a tensor that nobody else has."""
    return op.is_view or op is torch.ops.aten._unsafe_view.default


def is_differentiable_view(op: Overload) -> bool:
    return op.is_view and op not in (torch.ops.aten.detach.default, torch.ops.aten.view.dtype)


@cache
def returns_list(op: Overload) -> bool:
    return isinstance(op._schema.returns[0].type, torch.ListType)


@cache
def mutated_names(op: Overload) -> tuple[str, ...]:
    """The arguments whose elements `op` writes to."""
    if torch.Tag.inplace_view in op.tags:
        return ()
    return tuple(each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)


@cache
def out_names(op: Overload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if argument.is_out)


def has_composite_body(op: Overload) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def is_composite(op: Overload) -> bool:
    """A few ops have a composite body only for devices that lack a kernel."""
    return has_composite_body(op) and op_name(op) not in ("silu_backward", "mish_backward")


def decomposed(op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite op's C++ body, as autograd's dispatch would."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return op._op_dk(key, *args, **kwargs)
    return op.decompose(*args, **kwargs)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, of ops that are not composite."""
    return dict(torch._decomp.core_aten_decompositions())


@contextmanager
def below_autograd() -> Iterator[None]:
    """As in a dispatch handler: nothing is recorded or counted as a write. But lazy conjugates still count."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        torch.no_grad(),
        torch._C.DisableTorchFunctionSubclass(),
        torch._C._AutoDispatchBelowAutograd(),
        torch._C._DisableAutocast(),
        exclude(keys.ADInplaceOrView, True),
        exclude(keys.Conjugate, False),
        exclude(keys.Negative, False),
    ):
        yield


def inference_like(x: torch.Tensor) -> AbstractContextManager[Any]:
    """Inside, new tensors are inference tensors if `x` is one, as its views must be."""
    wanted = x.is_inference()
    return nullcontext() if wanted == torch.is_inference_mode_enabled() else torch.inference_mode(wanted)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index]
    return generator


def autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    """What autocast lowers to on the CPU and on the accelerator; empty when it is off."""
    if not torch._C._is_any_autocast_enabled():
        return ()
    devices = ["cpu", *([accelerator.type] if (accelerator := torch.accelerator.current_accelerator()) else [])]
    return tuple(torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None for each in devices)


def assert_on_device(holds: torch.Tensor, message: str) -> None:
    """Fail as PyTorch's own device kernels do: later, and without making the host wait."""
    torch._assert_async(holds, message)


def openmp_launcher() -> int | None:
    """The address of `GOMP_parallel` in the OpenMP runtime that PyTorch loaded, if it has one."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def is_transformed(x: torch.Tensor) -> bool:
    """Whether `x` is inside `vmap`, `torch.func.grad` or forward-mode AD, which a raw pointer would bypass."""
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward-mode AD, is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def stored_values(x: torch.Tensor) -> torch.Tensor:
    """A dense tensor with the numbers that `x` holds, whatever its kind."""
    if x.layout != torch.strided or x.is_nested:
        return x._values() if x.is_sparse else x.to_dense() if x.is_mkldnn else x.values()
    if is_traceable_wrapper_subclass(x):
        return stored_values(getattr(x, x.__tensor_flatten__()[0][0]))
    return x.int_repr() if x.is_quantized else x


def shares_memory(x: torch.Tensor, y: torch.Tensor) -> bool:
    """This also works on the meta device, where all addresses are 0."""
    return bool(torch._C._is_alias_of(x, y))


def is_dense(x: torch.Tensor) -> bool:
    """Whether its elements lie in memory once each, without gaps."""
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they lie in one storage, or one is a snapshot of the other."""
    if not all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided for x in (first, second)):
        return False
    return bool(torch._C._data_address(first) == torch._C._data_address(second))


def is_recording() -> bool:
    """Whether a tracer is watching ops, and so would miss what a kernel does behind PyTorch's back."""
    if torch._C._get_tracing_state() is not None:
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def unobserved() -> AbstractContextManager[Any]:
    """`without_dispatch_modes`, at no cost where there are none."""
    return without_dispatch_modes() if torch._C._len_torch_dispatch_stack() else _NOTHING


def is_fake(x: torch.Tensor) -> bool:
    """A compiler may work on such a tensor even while none of its modes is on."""
    return isinstance(x, FakeTensor)


def is_capturing(device_type: str) -> bool:
    """Whether ops are going into a graph, which will run without the Python code around them."""
    if is_recording():
        return True
    return device_type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def saving_hook() -> Callable[..., Any] | None:
    """The function that packs what autograd saves. Each pass of a checkpoint has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def without_saved_tensor_hooks() -> AbstractContextManager[object]:
    if saving_hook() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)


class AutogradFunction(torch.autograd.Function):
    """`torch.autograd.Function`, with a type for `apply`."""

    apply: ClassVar[Callable[..., Any]]

    @classmethod
    def apply_directly(cls, *args: Any) -> Any:
        """Without the Python part of `apply`, which serves functorch and takes as long as a small op."""
        if torch._C._are_functorch_transforms_active():
            return cls.apply(*args)
        return super(torch.autograd.function._SingleLevelFunction, cls).apply(*args)  # type: ignore[misc]
