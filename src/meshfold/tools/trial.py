"""Run one call on one process and on a mesh, and compare all that a user could see."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshfold._torch import dispatch
from meshfold.dtensor.boundary import layout_of
from meshfold.tools.meter import Meter
from meshfold.tools.shards import Mismatch, Piece, assemble, distribute, piece_of
from meshfold.tools.simulation import HangError, MeshShape, Ranks

Placements = Sequence[Placement] | None  # None leaves a tensor plain


@dataclass
class Observation:
    """What one rank saw. Tensors are `Piece`s on a mesh."""

    values: dict[str, Any] = field(default_factory=dict)
    traffic: dict[str, list[Any]] = field(default_factory=dict)  # the transfers of "forward" and "backward"
    peak_bytes: int = 0


def _is_inexact(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _cotangent(x: Tensor, number: int) -> Tensor:
    generator = torch.Generator().manual_seed(number)
    drawn = torch.randn(x.shape, dtype=torch.complex128 if x.is_complex() else torch.float64, generator=generator)
    whole = drawn.to(x.device, x.dtype)
    if not isinstance(x, DTensor):
        return whole
    return distribute(whole, x.device_mesh, layout_of(x).settled().placements)


def _tolerance(dtype: torch.dtype) -> float:
    return {8: 1e-9, 4: 2e-4}.get(dtype.to_real().itemsize, 3e-2)


def _compare(got: Any, want: Any, slack: float, coarsest: float) -> None:
    if isinstance(want, float | complex) and type(got) is type(want):
        got, want = torch.tensor(got), torch.tensor(want)
    if not isinstance(want, Tensor) or not isinstance(got, Tensor):
        if type(got) is not type(want) or got != want:
            raise Mismatch(f"is {got!r}, not {want!r}")
        return
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise Mismatch(f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
    got = got.to(want.device)
    if _is_inexact(want):
        sizes = want.abs().double().nan_to_num(0, 0, 0)
        scale = float(sizes.max()) if want.numel() else 0.0
        floor = torch.finfo(want.dtype).eps * 16  # a result that cancels to zero keeps the rounding of its terms
        tolerance = max(_tolerance(want.dtype), coarsest) * slack
        agree = torch.isclose(got, want, tolerance, tolerance * scale + floor * slack, equal_nan=True)
    else:
        agree = got == want
    if not agree.all():
        place = tuple((~agree).nonzero()[0].tolist())
        raise Mismatch(f"is {got[place].item()}, not {want[place].item()}" + (f", at {list(place)}" if place else ""))


class Trial:
    """Tensors that require grad get gradients up to `order`. With none, arguments are checked for writes."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None, order: int = 1
    ) -> None:
        self.function, self.order = function, order
        self.leaves, self.tree = dispatch.tree_flatten((tuple(args), kwargs or {}))
        self.tensors: list[Tensor] = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.expected: Observation | Exception
        try:
            self.expected = self._observe(
                [x.detach().clone() for x in self.tensors], lambda x: x.detach().clone(), False
            )
        except Exception as error:
            self.expected = error

    def arguments(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        args, kwargs = dispatch.tree_unflatten(leaves, self.tree)
        return args, kwargs

    def with_gradients(self) -> "Trial":
        """With as many of the first floats requiring grad as the call allows: running statistics, say, refuse."""
        floats = [n for n, x in enumerate(self.tensors) if _is_inexact(x)]
        for count in range(len(floats), 0, -1):
            tensors = [x.detach().requires_grad_(n in floats[:count]) for n, x in enumerate(self.tensors)]
            trial = Trial(self.function, *self.arguments(tensors), order=self.order)
            if not isinstance(trial.expected, Exception):
                return trial
        return self

    def to(self, device: str, dtype: torch.dtype | None = None) -> "Trial":
        """The same call with its tensors on `device`, and its floats as `dtype`."""
        tensors = [
            x.detach().to(device, dtype if x.is_floating_point() else None).requires_grad_(x.requires_grad)
            for x in self.tensors
        ]
        return Trial(self.function, *self.arguments(tensors), order=self.order)

    def _observe(self, tensors: Sequence[Tensor], snapshot: Callable[[Tensor], Any], metered: bool) -> Observation:
        seen, meter = Observation(), Meter()

        def measured(phase: str, work: Callable[[], Any]) -> Any:
            with meter if metered else contextlib.nullcontext():
                result = work()
            seen.traffic[phase], meter.transfers, seen.peak_bytes = meter.transfers, [], meter.peak_bytes
            return result

        def record(name: str, values: Sequence[Any]) -> None:
            seen.values.update(
                {f"{name} {n}": snapshot(x) if isinstance(x, Tensor) else x for n, x in enumerate(values)}
            )

        inputs = [x.requires_grad_() for x, example in zip(tensors, self.tensors, strict=True) if example.requires_grad]
        args, kwargs = self.arguments(tensors)
        result = measured("forward", lambda: self.function(*args, **kwargs))
        outputs, tree = dispatch.tree_flatten(result)
        seen.values["the structure of the result"] = str(tree)
        record("result", outputs)
        record("tensor argument", tensors)
        record("requires_grad of result", [x.requires_grad for x in outputs if isinstance(x, Tensor)])
        for order in range(1, self.order + 1):
            live = [(n, x) for n, x in enumerate(outputs) if isinstance(x, Tensor) and x.requires_grad]
            if not live or not inputs:
                break
            differentiate = partial(
                torch.autograd.grad,
                [x for _, x in live],
                inputs,
                [_cotangent(x, n) for n, x in live],
                allow_unused=True,
            )
            outputs = measured("backward", partial(differentiate, create_graph=order < self.order))
            record("gradient" if order == 1 else f"gradient of order {order}:", outputs)
        return seen

    def _on_rank(self, placements: Sequence[Placements], metered: bool, mesh: DeviceMesh) -> Observation:
        pairs = zip((x.to(mesh.device_type) for x in self.tensors), placements, strict=True)
        tensors = [x.detach().clone() if placed is None else distribute(x, mesh, placed) for x, placed in pairs]
        return self._observe(tensors, partial(piece_of, mesh=mesh), metered)

    def check(
        self,
        ranks: Ranks,
        mesh_shape: MeshShape,
        placements: Sequence[Placements],
        metered: bool = False,
        slack: float = 1,
    ) -> list[Observation]:
        """Raise `Mismatch` unless the ranks give what one process gives, or all raise what it raises."""
        outcomes = ranks.run(mesh_shape, partial(self._on_rank, placements, metered))
        errors = [(rank, each) for rank, each in enumerate(outcomes) if isinstance(each, BaseException)]
        if isinstance(self.expected, Exception):
            for rank, outcome in enumerate(outcomes):
                if not isinstance(outcome, type(self.expected)):
                    did = f"raises {outcome!r}" if isinstance(outcome, BaseException) else "returns"
                    raise Mismatch(f"rank {rank} {did}, where one process raises {self.expected!r}")
            return []
        if errors:
            rank, error = min(errors, key=lambda found: isinstance(found[1], HangError))
            raise Mismatch(f"rank {rank} raises {error!r}") from error
        coarsest = max((_tolerance(x.dtype) for x in self.expected.values.values() if _is_inexact(x)), default=0)
        for name, want in self.expected.values.items():
            got = [outcome.values.get(name) for outcome in outcomes]
            if name.startswith("gradient") and (want is None or all(each is None for each in got)):
                # No gradient at all is as good as one of zeros.
                other = assemble(got) if isinstance(got[0], Piece) else want
                if other is None or not other.any():
                    continue
            try:
                for each in [assemble(got)] if isinstance(got[0], Piece) else got:
                    _compare(each, want, slack, coarsest if name.startswith("gradient") else 0)
            except Mismatch as mismatch:
                raise Mismatch(f"{name} {mismatch}") from None
        return outcomes
