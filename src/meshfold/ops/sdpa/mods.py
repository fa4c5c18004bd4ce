"""Run `flex_attention`'s `score_mod` and `mask_mod` on tiles.

Such a function takes one score, and may read tensors from anywhere: a closure, a module, a global. Its calls into
PyTorch are written down once. That shows those tensors, so that they can be gathered and get gradients. And the
backward repeats the same calls, even if a variable that the function reads has been changed by then.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshfold._torch import dispatch
from meshfold._torch.attention import flex, without_overrides
from meshfold.ops.sdpa.masks.base import Tile


@dataclass(frozen=True)
class _Place:
    """It stands for a tensor: an argument of the function, a captured tensor, or a result of a call."""

    kind: str
    number: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # the positional ones and the keywords, with places for tensors


def _tensors_of(result: Any) -> list[Tensor]:
    return [x for x in dispatch.tree_flatten(result)[0] if isinstance(x, Tensor)]


class _Recorder(TorchFunctionMode):
    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.captured: list[Tensor] = []
        self.used: set[_Place] = set()
        self._results = 0
        # By id, with the tensor itself, which keeps that id from being used again, and with what stands in for it.
        self._known = {id(x): (_Place("argument", n), x, x) for n, x in enumerate(given)}

    def place(self, x: Tensor) -> _Place:
        if id(x) not in self._known:
            with without_overrides():
                stand_in = torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)
            self._known[id(x)] = _Place("captured", len(self.captured)), x, stand_in
            self.captured.append(x)
        self.used.add(place := self._known[id(x)][0])
        return place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = dispatch.tree_map_only(Tensor, self.place, (args, kwargs or {}))
        args, kwargs = dispatch.tree_map_only(Tensor, self._stand_in, (args, kwargs or {}))
        if made := _tensors_of(result := func(*args, **kwargs)):
            self.steps.append(_Step(func, arguments))
        for x in made:
            self._known[id(x)] = _Place("result", self._results), x, x
            self._results += 1
        return result

    def _stand_in(self, x: Tensor) -> Tensor:
        """Only a plain tensor is there whole. Its values keep a division, say, from failing."""
        _, original, stand_in = self._known[id(x)]
        return original if type(original) in (Tensor, torch.nn.Parameter) else stand_in


def _for_each_score(function: Callable[..., Tensor], has_score: bool) -> Callable[..., Tensor]:
    """The result takes the scores of a tile, if `has_score`, and a vector of positions for each of their dims."""
    for dim in reversed(range(4)):
        function = torch.vmap(function, (0,) * has_score + tuple(0 if each == dim else None for each in range(4)))
    return function


@dataclass(frozen=True)
class Mod:
    steps: Sequence[_Step]
    result: _Place
    uses: Sequence[bool]  # the batch, the head, the query and the key
    has_score: bool

    @staticmethod
    def recorded(
        function: Callable[..., Tensor], score: Tensor | None, device: torch.device
    ) -> tuple["Mod", list[Tensor]]:
        """With the tensors that it has captured. `score` is one score, with four dims."""
        has_score, found = score is not None, list[tuple[Mod, list[Tensor]]]()

        def record(*given: Tensor) -> Tensor:
            with flex.indexing_by_positions(), _Recorder(given) as recorder:
                result = function(*given)
            place = recorder.place(result)
            uses = [_Place("argument", has_score + n) in recorder.used for n in range(4)]
            found.append((Mod(recorder.steps, place, uses, has_score), recorder.captured))
            return given[0]

        positions = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(4)]
        with torch.no_grad():
            _for_each_score(record, has_score)(*([score] if has_score else []), *positions)
        return found[0]

    @property
    def is_identity(self) -> bool:
        return self.has_score and self.result == _Place("argument", 0) and not self.steps

    def on_tile(self, tile: Tile, device: torch.device, scores: Tensor | None, captured: Sequence[Tensor]) -> Tensor:
        def replay(*given: Tensor) -> Tensor:
            results: list[Tensor] = []
            values = {"argument": given, "captured": captured, "result": results}

            def value(place: _Place) -> Tensor:
                return values[place.kind][place.number]

            with flex.indexing_by_positions():
                for function, arguments in self.steps:
                    args, kwargs = dispatch.tree_map_only(_Place, value, arguments)
                    results += _tensors_of(function(*args, **kwargs))
            return value(self.result)

        positions = [x.flatten() for x in tile.positions(device)]
        if scores is not None:
            return _for_each_score(replay, True)(scores, *positions)
        return _for_each_score(replay, False)(
            *(x if used else x[:1] for x, used in zip(positions, self.uses, strict=True))
        )
