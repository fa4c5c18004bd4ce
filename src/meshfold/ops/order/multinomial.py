"""multinomial: one draw, on which all ranks agree however they were seeded."""

import math
from typing import Any

import torch
from torch import Tensor

from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Best, Extreme, State, TopK, TypedFold
from meshfold.kernel.frontend.folding import fold_state
from meshfold.local.noise import uniform
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse
from meshfold.ops.reduce.base import local_state

_BAD_WEIGHTS = "multinomial needs weights that are finite and not negative, with a positive sum"


def _rehearse(input: Tensor, num_samples: int, replacement: bool = False, **options: Any) -> Tensor:
    weights = torch.ones_like(input, device="cpu")
    return torch.multinomial(weights, min(num_samples, 1), replacement, generator=torch.Generator())


@op(
    "multinomial",
    sends="one seed, and a number and an index for each sample",
    sample="torch.OP(certain, 2, replacement=True)",
    dry_run=on_miniatures(_rehearse),
)
class Multinomial(Op):
    """A race: an entrant of weight w finishes after `Exponential(1) / w`, and so wins with odds of w."""

    runs, traceable = Runs.ALWAYS, False

    def __init__(
        self, input: Operand, num_samples: int, replacement: bool = False, generator: torch.Generator | None = None
    ) -> None:
        if not replacement and num_samples > input.shape[-1]:
            raise RuntimeError(f"multinomial cannot draw {num_samples} of {input.shape[-1]} without replacement")
        self.operands, self.count, self.generator = (input,), num_samples, generator
        self.independent = replacement or num_samples == 1

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule(*parse("... c -> ... n"), frozenset("c"), sizes={"n": self.count}, state_bytes=16 * self.count)

    def _own_seed(self, context: RankContext, device: torch.device) -> Tensor:
        """From the first rank's. Ranks that hold the same elements get the same one, and all others do not."""
        source = device if self.generator is None else self.generator.device
        drawn = torch.randint(2**62, (), generator=self.generator, device=source).to(device)
        everyone = context.group()._replace(mesh_dims=tuple(range(len(context.comm.shape))))
        return everyone.gather(drawn)[0] + (everyone._replace(mesh_dims=tuple(context.plan.splits)).rank << 44)

    def _ranks_race(self, x: Tensor, seed: Tensor) -> State:
        """For each sample, every rank draws one of its own elements, and enters with the weight of them all."""
        ends = x.cumsum(-1, dtype=torch.float64)
        total, (marks, luck) = ends[..., -1:], uniform(seed, (2, *x.shape[:-1], self.count))
        return _speeds(total, luck), torch.searchsorted(ends, marks * total).clamp(max=x.shape[-1] - 1)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, last = inputs[0].detach(), (inputs[0].ndim - 1,)
        seed, held = self._own_seed(context, x.device), context.held(last[0])
        fold: TypedFold = Best(torch.float64, True) if self.independent else TopK(torch.float64, True, self.count)
        if not x.numel():
            state = fold.empty((*x.shape[:-1], self.count), x.device)
        elif self.independent:
            speeds, chosen = self._ranks_race(x, seed)
            state = speeds, held.to_global(chosen)
        else:
            state = fold_state(fold, last, _speeds(x, uniform(seed, x.shape)), held.indices(x.device))
        extremes = [(each, local_state(x, each, last)) for each in (Extreme(x.dtype, False), Extreme(x.dtype, True))]
        (_, drawn), (smallest,), (largest,) = context.merge_all([(fold, state), *extremes])
        is_bad = ~((smallest >= 0) & (largest > 0) & (largest < math.inf))
        context.note_faults(is_bad, is_bad, context.output_layout(), lambda _: RuntimeError(_BAD_WEIGHTS))
        return [drawn]


def _speeds(weights: Tensor, luck: Tensor) -> Tensor:
    return weights / -luck.log()
