"""Recurrent layers. Each rank runs PyTorch's own kernel on whole sequences, which its steps one by one cannot match."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold.engine.arguments import tensors_in
from meshfold.engine.dry_run import at_real_size
from meshfold.engine.empty_shards import NativeOnNonempty
from meshfold.engine.op import Op, Operand, Saves
from meshfold.engine.registry import op
from meshfold.mesh.plan.rule import Rule


class Recurrent(NativeOnNonempty):
    def __init__(
        self, input: Operand, states: Sequence[Operand], weights: Sequence[Operand], directions: int, batch_first: bool
    ) -> None:
        self.states, self.weights, self.operands = states, weights, (input, *states, *weights)
        self.leading = ["batch", "time"] if batch_first else ["time", "batch"]
        self.width, self.saves = directions * states[0].shape[2], Saves(inputs=range(len(self.operands)))
        self.guards = Saves(inputs=range(1 + len(states), len(self.operands)))  # only some kernels save the rest

    def rule(self, dtype: torch.dtype) -> Rule:
        states = [["layer", "batch", f"state{n}"] for n in range(len(self.states))]
        weights = [[f"weight{n}_{dim}" for dim in range(x.ndim)] for n, x in enumerate(self.weights)]
        inputs, outputs = [[*self.leading, "feature"], *states, *weights], [[*self.leading, "out"], *states]
        whole = frozenset(word for each in (*inputs, *outputs) for word in each) - {"batch"}
        return Rule(inputs, outputs, whole=whole, sizes={"out": self.width})


def _recurrent(
    input: Operand,
    hx: Operand | Sequence[Operand],
    params: Sequence[Operand],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Op | None:
    """The kernel would give all shards the same noise, and cannot use sharded weights."""
    if (train and dropout and num_layers > 1) or any(each.sharded for each in params):
        return None
    return Recurrent(input, [hx] if isinstance(hx, Operand) else hx, params, 1 + bidirectional, batch_first)


def _is_padded(*args: Any, **kwargs: Any) -> bool:
    """Not a packed sequence, whose rows are steps of all sequences."""
    return len(args) == 9 and isinstance(args[0], Tensor) and args[0].ndim == 3


def _one_step(function: Callable[..., Any], x: Tensor, hx: Any, params: Sequence[Tensor], *options: Any) -> Any:
    states, batch = tensors_in(hx), x.shape[0 if options[-1] else 1]
    if any(each.ndim != 3 or each.shape[1] != batch for each in states):
        raise RuntimeError(f"Expected hidden states for a batch of {batch}, got {[list(h.shape) for h in states]}")
    first = [each[:, :1].contiguous() for each in states]
    hidden = first[0] if isinstance(hx, Tensor) else first
    # Without dropout, the trial leaves the generator alone.
    return function(x[:1, :1], hidden, [each.contiguous() for each in params], *options[:2], 0.0, *options[3:])


for _name, _rows in {"lstm": 8, "gru": 6, "rnn_tanh": 2, "rnn_relu": 2}.items():
    _hidden = "(state, state)" if _name == "lstm" else "state"
    _weights = ", ".join(f"torch.eye({_rows}, {n}, dtype=image.dtype, device=image.device)" for n in (5, 2))
    op(
        _name,
        sends="a sharded batch costs nothing; sharded steps take an all-to-all to shard the batch, or are gathered",
        sample=f"torch.OP(image, {_hidden}, [{_weights}], False, 1, 0.0, True, False, False)",
        dry_run=at_real_size(partial(_one_step, getattr(torch, _name))),
        when=_is_padded,
    )(_recurrent)
