"""The tensors for the sample call that each op declares. Calls are code, so that a failure can print them."""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import meshfold._switch  # noqa: F401 (it declares the ops)
from meshfold.engine.registry import documented
from meshfold.tools.trial import Trial


def _tensors() -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    square = normal(3, 2, 2) + 2 * torch.eye(2)
    positive = square @ square.mT
    return {
        "x": normal(3, 5),
        "ties": normal(3, 5).sign(),
        "row": normal(5),
        "labels": torch.tensor([4, -100, 0]),
        "index": torch.tensor([[4, 0], [1, 1], [2, 3]]),
        "diagonal": normal(3),
        "image": normal(2, 6, 5),
        "scale": normal(6),
        "running": normal(6).exp(),
        "pairs": normal(3, 6),
        "picture": normal(2, 2, 5, 3),
        "volume": normal(1, 2, 5, 2, 2),
        "filter1": normal(4, 3, 2),
        "spreader": normal(6, 2, 3),
        "draws2": normal(2, 2, 2).sigmoid(),
        "draws3": normal(1, 2, 3).sigmoid(),
        "filter2": normal(2, 2, 2, 2),
        "filter3": normal(2, 1, 2, 1, 1),
        "grid": normal(2, 3, 2, 2),
        "experts": normal(2, 5, 6),
        "tall": normal(9, 2),
        "square": square,
        "positive": positive,
        "rhs": normal(3, 2, 5),
        "tau": normal(3, 2),
        "updates": normal(3, 2),
        "columns": torch.tensor([4, 1]),
        "counted": torch.tensor([4, 1, 1, 0, 4]),
        "chances": normal(3, 5).sigmoid(),
        "certain": torch.eye(3, 5),
        "state": normal(1, 6, 2),
        "pivots": torch.tensor([[1, 2]] * 3, dtype=torch.int32),
    }


CALLS = {each.public_name: each.sample.replace("OP", each.public_name) for each in documented() if each.sample}


def sample(name: str) -> tuple[Trial, str]:
    """A trial of the op, and the code of its function."""
    tensors = _tensors()
    used = list(dict.fromkeys(word for word in re.findall(r"(?<![.\w])\w+", CALLS[name]) if word in tensors))
    code = f"lambda {', '.join(used)}: {CALLS[name]}"
    function: Callable[..., Any] = eval(code, {"torch": torch, "F": F, "meshfold": sys.modules["meshfold"]})
    return Trial(function, [tensors[word] for word in used]), code
