"""multinomial: one draw, on which all ranks agree however they were seeded."""

import math
from typing import Any

import torch
from torch import Tensor

from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Best, Extreme, Fold, State, TopK
from meshfold.kernel.frontend.folding import fold_state
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse
from meshfold.ops.reduce.base import local_state

_LARGEST, _SMALLEST = Extreme(torch.float64, True), Extreme(torch.float64, False)


def _rehearse(input: Tensor, num_samples: int, replacement: bool = False, **options: Any) -> Tensor:
    return torch.multinomial(
        torch.ones_like(input), min(num_samples, 1), replacement, generator=torch.Generator(input.device)
    )


@op(
    "multinomial",
    sends="one seed, and a number and an index for each sample",
    sample="torch.OP(certain, 2, replacement=True)",
    dry_run=on_miniatures(_rehearse),
)
class Multinomial(Op):
    """A race: an entrant of weight w finishes after `Exponential(1) / w`, and so wins with odds of w."""

    runs, may_fail = Runs.ALWAYS, True

    def __init__(
        self, input: Operand, num_samples: int, replacement: bool = False, generator: torch.Generator | None = None
    ) -> None:
        if not replacement and num_samples > input.shape[-1]:
            raise RuntimeError(f"multinomial cannot draw {num_samples} of {input.shape[-1]} without replacement")
        self.operands, self.count, self.generator = (input,), num_samples, generator
        self.independent = replacement or num_samples == 1

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule(*parse("... c -> ... n"), frozenset("c"), sizes={"n": self.count}, state_bytes=16 * self.count)

    def _own_generator(self, context: RankContext, device: torch.device) -> torch.Generator:
        """Seeded by the first rank. Ranks that hold the same elements get the same numbers, and all others do not."""
        source = "cpu" if self.generator is None else self.generator.device
        drawn = torch.randint(2**62, (), generator=self.generator, device=source).to(device)
        everyone = context.group()._replace(mesh_dims=tuple(range(len(context.comm.shape))))
        seeds, splitting = everyone.gather(drawn), everyone._replace(mesh_dims=tuple(context.plan.splits))
        return torch.Generator(device).manual_seed(int(seeds[0]) + splitting.rank)

    def _ranks_race(self, x: Tensor, generator: torch.Generator) -> State:
        """For each sample, every rank draws one of its own elements, and enters with the weight of them all."""
        ends = x.cumsum(-1, dtype=torch.float64)
        total, shape = ends[..., -1:], (*x.shape[:-1], self.count)
        marks = (1 - torch.rand(shape, generator=generator, dtype=ends.dtype, device=x.device)) * total
        chosen = torch.searchsorted(ends, marks).clamp(max=x.shape[-1] - 1)
        return _speeds(total.expand(shape), generator), chosen

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, last = inputs[0].detach(), (inputs[0].ndim - 1,)
        generator, held = self._own_generator(context, x.device), context.held(last[0])
        fold: Fold = Best(torch.float64, True) if self.independent else TopK(torch.float64, True, self.count)
        if not x.numel():
            state = fold.empty((*x.shape[:-1], self.count), x.device)
        elif self.independent:
            speeds, chosen = self._ranks_race(x, generator)
            state = speeds, held.to_global(chosen)
        else:
            state = fold_state(fold, last, _speeds(x.double(), generator), held.indices(x.device))
        extremes = [(each, local_state(x, each, last)) for each in (_SMALLEST, _LARGEST)]
        (_, drawn), (smallest,), (largest,) = context.merge_all([(fold, state), *extremes])
        if not ((smallest >= 0) & (largest > 0) & (largest < math.inf)).all():
            raise RuntimeError("multinomial needs weights that are finite and not negative, with a positive sum")
        return [drawn]


def _speeds(weights: Tensor, generator: torch.Generator) -> Tensor:
    times = weights.new_empty(weights.shape).exponential_(generator=generator)
    return weights / times.clamp(min=torch.finfo(times.dtype).tiny)
