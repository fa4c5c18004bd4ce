"""Refuse bad arguments of the fused ops."""

from torch import Tensor

from meshfold.engine.op import Operand


def require(holds: bool, op: str, wanted: str, got: object, error: type[Exception] = ValueError) -> None:
    if not holds:
        raise error(f"{op} needs {wanted}, got {got}")


def require_floats(op: str, **operands: Operand) -> None:
    for name, x in operands.items():
        require(x.dtype.is_floating_point, op, f"{name} to be floating point", x.dtype, TypeError)


def require_tensors(op: str, **arguments: object) -> None:
    for name, x in arguments.items():
        require(isinstance(x, Tensor), op, f"{name} to be a tensor", type(x).__name__, TypeError)
