"""The kernels of other libraries that models call. Importing this imports none of those libraries, and patches nothing.

`shard_input` declares the kernels of the libraries that its model has loaded by then. That changes only calls with a
DTensor among their arguments, and only while meshfold is on.
"""

import importlib
import sys
import threading

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from meshfold.adapters.kernels import flash, hybrids, quantized, row_wise, scans
from meshfold.extend import interception
from meshfold.model import wrap
from meshfold.ops.recurrent import linear

_declaring = threading.Lock()


def _declare(module: nn.Module, mesh: DeviceMesh, low_memory: bool) -> None:
    # A model's own file has the functions for its recurrences. A layer may have them from the file of a base class.
    files = {base.__module__ for each in module.modules() for base in type(each).__mro__}
    handlers = {name: hybrids.FUNCTIONS for name in files if name.startswith("transformers.models.")}
    with _declaring:
        importlib.import_module("torch.nn.attention.varlen")  # A model may import it only when it runs.
        interception.BY_NAME.update(flash.CLASSES | row_wise.CLASSES)
        for owner, functions in (handlers | flash.FUNCTIONS | quantized.FUNCTIONS).items():
            for name, handler in functions.items():
                function = getattr(sys.modules.get(owner), "__dict__", {}).get(name)
                if callable(function) and not interception.is_intercepted(function):
                    interception.intercept(function, handler, name)


wrap.PREPARATIONS.extend([_declare, quantized.take_scales_from_first_rank])
linear.KERNELS.update(scans.KERNELS)
