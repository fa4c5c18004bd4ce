"""A traced function."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from meshfold.kernel.frontend.traced import widened, window
from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.nodes import Node, Shape, node, register_dtype


class Input(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype


Refusal = tuple[type[Exception], str]


class CurrentNumbers(threading.local):
    """The numbers that this thread's call has in place of a graph's first ones. All graphs made from it share them."""

    values: tuple[float, ...] = ()


@dataclass
class Graph:
    inputs: list[Input] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    outputs: list[tuple[Node, torch.dtype]] = field(default_factory=list)
    errors: list[Refusal] = field(default_factory=list)  # each is raised if its flag, at the end of `outputs`, is set
    current: CurrentNumbers = field(default_factory=CurrentNumbers)

    def add_input(self, layout: Input) -> Node:
        self.inputs.append(layout)
        return window(node(Kind.INPUT, register_dtype(layout.dtype), attr=len(self.inputs) - 1), *layout[:2])

    def add_number(self, value: float, dtype: torch.dtype) -> Node:
        self.numbers.append(value)
        passed_as = torch.float64 if isinstance(value, float) else torch.int64
        return widened(node(Kind.SCALAR, passed_as, attr=len(self.numbers) - 1), dtype)

    def continued(self) -> "Graph":
        """A graph without outputs, in which this one's nodes are valid too."""
        return Graph(list(self.inputs), list(self.numbers), current=self.current)
