"""An accelerator whose memory is the CPU's. It computes real values, and notes what a GPU would object to.

Importing this registers PyTorch's PrivateUse1 backend for good, so it belongs in a process of its own.
"""

import sys
import threading
import traceback
from contextlib import contextmanager

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from meshfold.engine.arguments import replaced, tensors_in

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]

DEVICE, CPU = torch.device("pretend", 0), torch.device("cpu")

# The host must see values to finish these: the result itself, or its shape.
_WAITING = {"_local_scalar_dense", "equal", "is_nonzero", "_linalg_check_errors", "nonzero", "masked_select"}
_WAITING |= {"bincount", "_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}

_thread = threading.local()


@contextmanager
def noting():
    """Gives a set of ("wait" or "mix-up", what, where), for this thread."""
    _thread.notes = notes = set()
    try:
        yield notes
    finally:
        del _thread.notes


def _note(kind, what):
    if hasattr(_thread, "notes"):
        places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        file, line = next((place for place in places if "/meshfold/" in place[0]), (None, None))
        if file and "/tools/" not in file:
            _thread.notes.add((kind, what, f"{file.rpartition('/meshfold/')[2]}:{line}"))


def _inspect(name, args, kwargs):
    on_host = [x for x in tensors_in(args, *kwargs.values()) if type(x) is torch.Tensor and x.is_cpu]
    counts_on_device = name == "repeat_interleave" and kwargs.get("output_size") is None
    if (
        name in _WAITING
        or counts_on_device
        or kwargs.get("device") == CPU
        or (name == "copy_" and on_host)
        or (name in _INDEXING and any(x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1]))
    ):
        _note("wait", name)
    elif any(x.ndim for x in on_host):
        _note("mix-up", name)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        size = values.untyped_storage().nbytes()
        made = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE, storage_size=size)
        made.values_on_host = values
        return made

    def __repr__(self):
        return f"OnDevice({self.values_on_host})"

    def data_ptr(self):
        return self.values_on_host.data_ptr()

    def tolist(self):
        _note("wait", "tolist")
        return self.values_on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented
        name, kwargs = op._schema.name.partition("::")[2], kwargs or {}
        _inspect(name, args, kwargs)
        op = torch.ops.aten.conj_physical.default if name == "_conj" else op  # the wrapper has no lazy bit
        leaves = kwargs.get("device") is not None and kwargs["device"].type != DEVICE.type
        tensors = tensors_in(args, *kwargs.values())
        plain = [x.values_on_host if isinstance(x, cls) else x for x in tensors]
        plain_args, plain_kwargs = replaced(args, kwargs, plain)
        result = op(*plain_args, **plain_kwargs | ({"device": CPU} if "device" in kwargs and not leaves else {}))
        given = dict(zip(map(id, plain), tensors, strict=True))

        def on_device(values):
            if id(values) not in given or not (op._schema.is_mutable or name == "wait_tensor"):
                return cls(values)
            if ((written := given[id(values)]).shape, written.stride()) != (values.shape, values.stride()):
                written.data = cls(values)
            return written

        if leaves:
            return result
        return on_device(result) if torch.is_tensor(result) else tree_map_only(torch.Tensor, on_device, result)


def _upload(source, target, non_blocking=False):
    _note("wait", "upload")
    target.values_on_host.copy_(getattr(source, "values_on_host", source))
    return target


def _factory(op):
    return lambda *args, **options: OnDevice(op(*args, **options | {"device": CPU}))


def _lstm_cell(given, recalled, cell, *biases):
    admit, forget, new, show = sum((x for x in biases if x is not None), given + recalled).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(given, recalled, state, given_bias=None, recalled_bias=None):
    if given_bias is not None:
        given, recalled = given + given_bias, recalled + recalled_bias
    (reset, keep, _), width = (given + recalled).sigmoid().chunk(3, 1), state.shape[1]
    new = (given[:, -width:] + reset * recalled[:, -width:]).tanh()
    return new + keep * (state - new), state.new_empty(0)


_library = torch.library.Library("aten", "IMPL")
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")  # the CPU has no such kernels
_library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
_library.impl("_copy_from", _upload, "PrivateUse1")
for _name in (
    *("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m"),
    *("linspace", "randint", "randint.generator"),
):
    _packet, _, _overload = _name.partition(".")
    _library.impl(_name, _factory(getattr(getattr(torch.ops.aten, _packet), _overload or "default")), "PrivateUse1")
