"""Make an `Op` a `torch.library` op, so that one forward and one backward serve plain tensors and meshes."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, hook
from meshfold.dtensor import calls, view_copies
from meshfold.engine.autograd import own_gradients
from meshfold.engine.dry_run import real_shapes
from meshfold.engine.op import Declaration, Gradients, Op, Operand, Tensors
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import Alone

Result = tuple[Sequence[int], torch.dtype]

HANDLERS: dict[hook.Function, hook.Handler] = {}


class FusedOp(Op):
    """Its operands are all the tensors of the call, in order. Its constructor refuses bad arguments."""

    is_traceable = True  # off a mesh, the whole forward and the whole backward go to the compiler

    @abstractmethod
    def results(self) -> Sequence[Result]:
        """The shape and dtype of each output."""


def require(holds: bool, op: str, wanted: str, got: object, error: type[Exception] = ValueError) -> None:
    if not holds:
        raise error(f"{op} needs {wanted}, got {got}")


def require_floats(op: str, **operands: Operand) -> None:
    for name, x in operands.items():
        require(x.dtype.is_floating_point, op, f"{name} to be floating point", x.dtype, TypeError)


def _described(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    tensors = [x for x in args if isinstance(x, Tensor)]
    operands = (Operand(n, tuple(x.shape), x.dtype, False) for n, x in enumerate(tensors))
    return tuple(next(operands) if isinstance(x, Tensor) else x for x in args), tensors


def _alone(op: FusedOp) -> Alone:
    return Alone([x.shape for x in op.operands], [dtype for _, dtype in op.results()])


def _forward(parse: Callable[..., FusedOp], described: Sequence[Any], *inputs: Tensor) -> Tensors:
    op = parse(*described)
    context = _alone(op)
    op.validate(context, [(x, Layout.of(x, ())) for x in inputs])
    outputs = op.forward(context, *inputs)
    context.raise_faults()
    return [x.to(dtype).reshape(shape) for x, (shape, dtype) in zip(outputs, op.results(), strict=True)]


def _backward(
    parse: Callable[..., FusedOp], described: Sequence[Any], wanted: Sequence[bool], *tensors: Any
) -> Gradients:
    op = parse(*described)
    kept = len(op.reads_inputs) + len(op.reads_outputs)
    found = own_gradients(op, _alone(op), tensors[:kept], tensors[kept:], wanted)
    return [
        g.to(x.dtype) if g is not None and each else None for g, x, each in zip(found, op.operands, wanted, strict=True)
    ]


_forward_kernel, _backward_kernel = local_kernel(_forward), local_kernel(_backward)


def define(
    name: str, schema: str, parse: Callable[..., FusedOp], on_mesh: Callable[..., Op] | None = None
) -> Callable[..., Any]:
    """Register `meshfold::name`, and give a function that calls it, also on DTensors while meshfold is off."""

    def packed(outputs: Sequence[Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def with_defaults(args: Sequence[Any]) -> list[Any]:
        return [*args, *defaults[len(args) :]]

    def run(*args: Any) -> Any:
        described, inputs = _described(with_defaults(args))
        outputs = (_forward_kernel if parse(*described).is_traceable else _forward)(parse, described, *inputs)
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
        ctx.kernel = _backward_kernel if op.is_traceable else _backward
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensors[n] for n in op.reads_inputs), *(outputs[n] for n in op.reads_outputs))

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        places = [n for n, x in enumerate(ctx.described) if isinstance(x, Operand)]
        wanted = tuple(ctx.needs_input_grad[n] for n in places)
        found = dict(zip(places, ctx.kernel(parse, ctx.described, wanted, *ctx.saved_tensors, *gradients), strict=True))
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))

    definition = torch.library.custom_op(f"meshfold::{name}", run, mutates_args=(), schema=schema)
    definition.register_fake(fake)
    definition.register_autograd(backward, setup_context=remember)
    packet = getattr(torch.ops.meshfold, name)
    names, defaults = zip(*((each.name, each.default) for each in dispatch.parameters(packet.default)), strict=True)
    declaration = Declaration(name, on_mesh or parse, __name__, shapes=real_shapes, rehearsal=rehearsal, aliases=False)
    HANDLERS.update(dict.fromkeys([packet, packet.default], partial(calls.call, declaration)))
    return partial(call_anywhere, declaration, packet.default)


def call_anywhere(declaration: Declaration, function: hook.Function, *args: Any) -> Any:
    if hook.is_installed() or not any(isinstance(x, DTensor) for x in args):
        return function(*args)
    return call_on_mesh(declaration, function, *args)


def call_on_mesh(declaration: Declaration, function: hook.Function, *args: Any) -> Any:
    result = view_copies.watch(function, args, {}, partial(calls.call, declaration, function, args, {}))
    if result is NotImplemented:
        raise RuntimeError(f"{declaration.name} was called on a rank that is not in the mesh of its arguments")
    return result


def require_tensors(op: str, **arguments: object) -> None:
    for name, x in arguments.items():
        require(isinstance(x, Tensor), op, f"{name} to be a tensor", type(x).__name__, TypeError)
