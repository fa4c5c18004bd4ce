"""Make an `Op` a `torch.library` op, so that one forward and one backward serve plain tensors and meshes."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch, spellings
from meshfold.engine.autograd import own_gradients
from meshfold.engine.dry_run import DryRun, at_real_size
from meshfold.engine.op import Gradients, Op, Operand, Tensors
from meshfold.engine.run import PlannedOp
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Plan

Result = tuple[Sequence[int], torch.dtype]


class FusedOp(Op):
    """Its operands are all the tensors of the call, in order. Its constructor refuses bad arguments."""

    compiles_whole = True  # off a mesh, the whole forward and the whole backward go to the compiler

    @abstractmethod
    def results(self) -> Sequence[Result]:
        """The shape and dtype of each output."""


def _described(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    tensors = [x for x in args if isinstance(x, Tensor)]
    operands = (Operand(n, tuple(x.shape), x.dtype, False) for n, x in enumerate(tensors))
    return tuple(next(operands) if isinstance(x, Tensor) else x for x in args), tensors


def _layouts(op: FusedOp) -> tuple[tuple[Layout, ...], list[torch.dtype]]:
    return tuple(Layout.alone(x.shape, x.dtype) for x in op.operands), [dtype for _, dtype in op.results()]


@lru_cache(maxsize=256, typed=True)
def _alone(parse: Callable[..., FusedOp], *described: Any) -> PlannedOp:
    op = parse(*described)
    return PlannedOp("", op, *_layouts(op), Communicator())


def _forward(parse: Callable[..., FusedOp], described: Sequence[Any], *inputs: Tensor) -> Tensors:
    return _alone(parse, *described).run(inputs)


def _backward(
    parse: Callable[..., FusedOp], described: Sequence[Any], wanted: Sequence[bool], *tensors: Any
) -> Gradients:
    op = parse(*described)  # not cached, since torch.compile may keep its sizes symbolic
    sources, dtypes = _layouts(op)
    plan = Plan(op.rule(dtypes[0]).bind([x.shape for x in sources]), sources, roles=())
    kept = sum(map(len, op.saves))
    found = own_gradients(op, RankContext(plan, Communicator(), dtypes), tensors[:kept], tensors[kept:], wanted)
    return [
        g.to(x.dtype) if g is not None and each else None for g, x, each in zip(found, op.operands, wanted, strict=True)
    ]


_forward_kernel, _backward_kernel = local_kernel(_forward), local_kernel(_backward)


def define(name: str, schema: str, parse: Callable[..., FusedOp]) -> DryRun:
    """Register the op with PyTorch, and tell how to try a call of it."""

    def packed(outputs: Sequence[Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def with_defaults(args: Sequence[Any]) -> list[Any]:
        return [*args, *defaults[len(args) :]]

    def run(*args: Any) -> Any:
        described, inputs = _described(with_defaults(args))
        outputs = (_forward_kernel if parse(*described).compiles_whole else _forward)(parse, described, *inputs)
        return packed([x.contiguous() for x in outputs])

    def fake(*args: Any) -> Any:
        described, inputs = _described(with_defaults(args))
        return packed([inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in parse(*described).results()])

    def rehearsal(*args: Any, **kwargs: Any) -> Any:
        described, inputs = _described(
            [*args, *(kwargs.get(n, d) for n, d in zip(names[len(args) :], defaults[len(args) :], strict=True))]
        )
        recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        return packed([torch.empty(0, dtype=dtype, requires_grad=recorded) for _, dtype in parse(*described).results()])

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.described, tensors = _described(inputs)
        op, outputs = parse(*ctx.described), [output] if isinstance(output, Tensor) else output
        ctx.kernel = _backward_kernel if op.compiles_whole else _backward
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensors[n] for n in op.saves.inputs), *(outputs[n] for n in op.saves.outputs))

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        places = [n for n, x in enumerate(ctx.described) if isinstance(x, Operand)]
        wanted = tuple(ctx.needs_input_grad[n] for n in places)
        found = dict(zip(places, ctx.kernel(parse, ctx.described, wanted, *ctx.saved_tensors, *gradients), strict=True))
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))

    definition = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    definition.register_fake(fake)
    definition.register_autograd(backward, setup_context=remember)
    parameters = dispatch.parameters(spellings.overload_of(name))
    names, defaults = zip(*((each.name, each.default) for each in parameters), strict=True)
    return at_real_size(rehearsal)
