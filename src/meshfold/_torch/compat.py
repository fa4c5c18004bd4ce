"""Check that this PyTorch has the private parts that meshfold relies on, and tell where its versions differ."""

import inspect
import pkgutil
from typing import Any

import torch
from torch.distributed.launcher.api import LaunchConfig

VIEWS_STRIDED_SHARDS = torch.__version__ >= "2.13"  # Before, DTensor refuses to split a dim that it has flattened.
KEEPS_STRIDED_GRADIENTS = torch.__version__ >= "2.13"  # Before, a move's backward takes strided shards for an order.

_SPEC = "torch.distributed.tensor._dtensor_spec:DTensorSpec"
_NAMES = (
    "torch._C:DisableTorchFunctionSubclass",
    "torch._C:_DisableTorchDispatch",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_disabled_torch_function_impl",
    "torch._C:_is_any_autocast_enabled",
    "torch:Tensor._make_wrapper_subclass",
    "torch:_assert_async",
    "torch._C:_TorchDispatchModeKey",
    "torch._C:_get_dispatch_mode",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_current_autograd_node",
    "torch._C:_is_torch_function_enabled",
    "torch.autograd:_get_sequence_nr",
    "torch._C:_autograd._top_saved_tensors_default_hooks",
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    "torch._C:_nn.cross_entropy_loss",
    "torch._C:_nn.nll_loss_nd",
    "torch._dynamo.eval_frame:set_code_exec_strategy",
    "torch._dynamo.exc:Unsupported",
    "torch._dynamo.types:FrameExecStrategy",
    "torch._dynamo.guards:install_guard",
    "torch._dynamo.source:AttrSource",
    "torch._dynamo.symbolic_convert:tls",
    "torch._dynamo:reset_code_caches",
    "torch.autograd.forward_ad:_current_level",
    "torch.compiler.config:cache_key_tag",
    "torch:ops._c10d_functional.all_gather_into_tensor",
    "torch:ops._c10d_functional.all_to_all_single",
    "torch:ops._c10d_functional.wait_tensor",
    "torch._jit_internal:boolean_dispatched",
    "torch.distributed._functional_collectives:AsyncCollectiveTensor",
    "torch.distributed.distributed_c10d:_get_default_group",
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.distributed.tensor:DTensor._op_dispatcher.redistribute_local_args",
    "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers",
    "torch.distributed.tensor:DTensor._op_dispatcher._propagate_op_sharding_dispatch_slow_path",
    "torch._C:_clear_DTensor_sharding_propagator_cache",
    "torch._C:_set_dtensor_allow_implicit_replication",
    "torch._decomp:core_aten_decompositions",
    "torch.autograd.graph:_engine_run_backward",
    f"{_SPEC}._check_equals",
    "torch.distributed.tensor:DTensor._spec",
    "torch.distributed.tensor:Partial._reduce_value",
    _SPEC,
    f"{_SPEC}.is_default_device_order",
    "torch.distributed.tensor._dtensor_spec:TensorMeta",
    "torch.distributed.tensor.placement_types:_StridedShard",
)
_SPEC_FIELDS = ("mesh", "placements", "tensor_meta", "shard_order", "use_strided_shard_as_shard_order")


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def require() -> None:
    missing = [name for name in _NAMES if not _exists(name)]
    if _SPEC not in missing:
        fields = inspect.signature(pkgutil.resolve_name(_SPEC)).parameters
        missing += [f"{_SPEC}.{field}" for field in _SPEC_FIELDS if field not in fields]
    if missing:
        names = ", ".join(name.replace(":", ".") for name in missing)
        raise RuntimeError(
            f"meshfold cannot run on PyTorch {torch.__version__}, which lacks {names}. "
            "Install a PyTorch version that meshfold's README lists, or a newer meshfold."
        )


def slope_at_clamp_bound(is_number: bool) -> float:
    """The gradient of `clamp` where its input equals a bound, which is a number or a tensor."""
    return 1 if torch.__version__ < (2, 14) else 0 if is_number else 0.5  # type: ignore[operator]


def stopping_after(seconds: int) -> dict[str, Any]:
    """The launcher's option for how long a rank may take to stop. In PyTorch 2.11 that is always 30 seconds."""
    return {"shutdown_timeout": seconds} if "shutdown_timeout" in inspect.signature(LaunchConfig).parameters else {}
