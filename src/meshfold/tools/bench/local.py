"""Generated kernels in one process, against eager PyTorch and torch.compile."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold import ops
from meshfold.extend.fusing import fuse
from meshfold.tools.bench import formulas
from meshfold.tools.bench.race import Contender, Row, Settings, race, require_agreement, tensors_of

Function = Callable[..., Any]
Contenders = dict[str, Function]


_KERNELS: dict[str, Function] = {
    "var": lambda x, w: x.var(1),
    "var of columns": lambda x, w: x.var(0),
    "logsumexp": lambda x, w: x.logsumexp(1),
    "argmax": lambda x, w: x.argmax(1),
    "softmax": lambda x, w: x.softmax(1),
    "rms norm": formulas.rms_norm,
    "layer norm": formulas.layer_norm,
    "weighted square sum": lambda x, w: (x * x * w).sum(),
}


def _row(name: str, calls: dict[str, Callable[[], Any]], settings: Settings) -> Row:
    require_agreement(name, tensors_of(calls["meshfold"]()), tensors_of(calls["eager"]()))
    took = race({who: Contender(call) for who, call in calls.items()}, settings.rounds, settings.wait)
    row: Row = {"work": name, **{f"{who} seconds": each for who, each in took.items() if who != "read"}}
    row["to the faster peer ratio"] = min(took["eager"], took.get("compile", took["eager"])) / took["meshfold"]
    return row | ({"time of a read ratio": took["meshfold"] / took["read"]} if "read" in took else {})


def kernels(settings: Settings) -> Iterator[Row]:
    for shape in ((1024, 4096), (1024, 32771)):
        x = settings.randn(*shape)
        for name, function in _KERNELS.items():
            ours = fuse(function, target=settings.device)
            contenders: Contenders = {
                "eager": function,
                "compile": torch.compile(function, dynamic=False),
                "meshfold": ours,
            }
            calls: dict[str, Callable[[], Any]] = {who: partial(f, x, x[0]) for who, f in contenders.items()}
            yield _row(f"{name} {list(x.shape)}", calls | {"read": partial(x.sum, 1)}, settings)


def kernel_layouts(settings: Settings) -> Iterator[Row]:
    layouts: dict[str, Callable[[], Tensor]] = {
        "bfloat16": lambda: settings.randn(1024, 8192, dtype=torch.bfloat16),
        "short rows": lambda: settings.randn(1 << 19, 16),
        "one row": lambda: settings.randn(1, 1 << 23),
        "transposed": lambda: settings.randn(8192, 1024).T,
    }
    for layout, make in layouts.items():
        x = make()
        for name in ("var", "logsumexp", "argmax", "softmax", "layer norm"):
            contenders: Contenders = {"eager": _KERNELS[name], "meshfold": fuse(_KERNELS[name], target=settings.device)}
            yield _row(
                f"{name}, {layout}", {who: partial(f, x, x[0].clone()) for who, f in contenders.items()}, settings
            )


def _with_backward(function: Function, args: Sequence[Tensor]) -> Callable[[], Any]:
    seed = torch.randn_like(function(*args), generator=torch.Generator(args[0].device).manual_seed(0))
    return lambda: torch.autograd.grad(function(*args), [x for x in args if x.requires_grad], seed)


def fused_ops(settings: Settings) -> Iterator[Row]:
    """Forward and backward."""

    def leaf(*shape: int) -> Tensor:
        return settings.randn(*shape).requires_grad_()

    x, other, heads, logits = leaf(4096, 4096), leaf(4096, 4096), leaf(2, 2048, 32, 128), leaf(1024, 32000)
    gamma, angles = x.detach()[0].clone().requires_grad_(), heads.detach()[0, :, :1]
    labels = torch.randint(logits.shape[1], logits.shape[:1], device=x.device)
    works: dict[str, tuple[Function, Function, Sequence[Tensor]]] = {
        "rms_norm": (formulas.rms_norm, lambda *args: ops.rms_norm(*args)[0], (x, gamma)),
        "add_rms_norm": (
            lambda a, b, g: formulas.rms_norm(a + b, g),
            lambda *args: ops.add_rms_norm(*args)[0],
            (x, other, gamma),
        ),
        "rotary_mul": (formulas.rotary, ops.rotary_mul, (heads, angles.cos(), angles.sin())),
        "swiglu": (formulas.swiglu, ops.swiglu, (leaf(2048, 22016),)),
        "cross_entropy": (formulas.loss, partial(ops.cross_entropy, z_loss=formulas.Z_LOSS), (logits, labels)),
    }
    for name, (formula, ours, args) in works.items():
        contenders = {"eager": formula, "compile": torch.compile(formula, dynamic=False), "meshfold": ours}
        calls = {who: _with_backward(function, args) for who, function in contenders.items()}
        yield _row(f"{name} {list(args[0].shape)}", calls, settings)


_FIRST_CALL = """
import sys, time, torch, meshfold
x = torch.randn(64, 4096, device=sys.argv[1])
started = time.perf_counter()
meshfold.fuse(lambda x: x.{}(1), target=sys.argv[1])(x)
print(time.perf_counter() - started)
"""


def first_calls(settings: Settings) -> Iterator[Row]:
    """In a new process, after another one has filled the disk cache."""
    for name in ("var", "softmax"):
        command = [sys.executable, "-c", _FIRST_CALL.format(name), settings.device]
        *_, seconds = (float(subprocess.check_output(command, text=True, timeout=600)) for _ in range(2))
        yield {"first call of": name, "time seconds": seconds}


SUITES = {"kernels": kernels, "kernel-layouts": kernel_layouts, "fused": fused_ops, "first-call": first_calls}
