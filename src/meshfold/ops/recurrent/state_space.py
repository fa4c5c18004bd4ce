"""State space models: Mamba's selective scan, and Mamba-2's, whose decay is one number for each head."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold.engine.op import Operand, Tensors
from meshfold.engine.registry import op
from meshfold.ops.recurrent import linear
from meshfold.ops.recurrent.chunks import (
    chunked,
    chunks_in_block,
    decay_between,
    forgetting,
    in_blocks,
    sums_after,
    unchunked,
)
from meshfold.ops.recurrent.linear import Kernel, LinearRecurrence, Pieces

_INSTANT = 2.0**-40  # a step in which nothing decays that float32 could show


class _StateSpace(LinearRecurrence):
    chunk: int

    def __init__(self, *args: Operand | Any) -> None:
        super().__init__(args[:5], *args[5:])  # type: ignore[arg-type]

    def _in_blocks(self, maps: Any, outputs: Any, elements_in_step: int, *tensors: Any) -> Pieces:
        x, dt, A, B, C, starts = tensors
        size = max(1, min(x.shape[1], self.chunk))
        count = chunks_in_block(len(x) * size * elements_in_step, x.device)
        shared = (x, count * size), (dt, count * size), (A, None), (B, count * size), (starts, count * size)

        def read(before: Tensor) -> Tensor:
            return in_blocks(partial(outputs, size), *shared, (C, count * size), (before, count))[0]

        transitions, increments = in_blocks(partial(maps, size), *shared)
        return Pieces(transitions, increments, read)


class Mamba2Scan(_StateSpace):
    name, chunk = "mamba2_scan", 64
    pattern = (
        "batch time head value, batch time head, head, batch time group key, batch time group key"
        "-> batch time head value, batch head value key"
    )

    def _log_decay(self, dt: Tensor, A: Tensor, starts: Tensor | None) -> Tensor:
        return forgetting(dt.to(self.dtype) * A, starts)

    @staticmethod
    def _from_states(C: Tensor, before: Tensor) -> Tensor:
        """What the state before each chunk would add to its outputs, if it did not decay."""
        return torch.einsum("bctgn,bcgrpn->bctgrp", C, before.unflatten(2, (C.shape[3], -1))).flatten(3, 4)

    def _maps(self, size: int, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, starts: Tensor | None) -> Tensors:
        x, log_decay, dt, B = (chunked(each, size, self.dtype) for each in (x, self._log_decay(dt, A, starts), dt, B))
        added = (x * (dt * sums_after(log_decay, 2).exp())[..., None]).unflatten(3, (B.shape[3], -1))
        return log_decay.sum(2).exp()[..., None, None], torch.einsum("bctgrp,bctgn->bcgrpn", added, B).flatten(2, 3)

    def _outputs(
        self, size: int, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, starts: Any, C: Tensor, before: Tensor
    ) -> Tensors:
        length, dtype, log_decay = x.shape[1], x.dtype, self._log_decay(dt, A, starts)
        x, log_decay, dt, B, C = (chunked(each, size, self.dtype) for each in (x, log_decay, dt, B, C))
        scores = torch.einsum("bcign,bcjgn->bcgij", C, B).tril()
        between = decay_between(log_decay.mT.contiguous(), 3).unflatten(2, (B.shape[3], -1))
        own = (between * scores.unsqueeze(3)).flatten(2, 3) @ (x * dt[..., None]).transpose(2, 3)
        outputs = torch.addcmul(own.transpose(2, 3), log_decay.cumsum(2).exp()[..., None], self._from_states(C, before))
        return [unchunked(outputs, length, dtype)]

    def in_chunks(self, *tensors: Any) -> Pieces:
        heads, values = tensors[0].shape[2:]
        return self._in_blocks(self._maps, self._outputs, heads * max(values, self.chunk), *tensors)

    def by_kernel(self, kernel: Kernel, from_zero: bool, *tensors: Any) -> Pieces:
        _, dt, A, _, C, starts = tensors
        outputs, final = kernel(*tensors)
        from_start = self._log_decay(dt, A, starts).cumsum(1).exp()[..., None]

        def read(before: Tensor) -> Tensor:
            if from_zero:
                return outputs  # type: ignore[no-any-return]
            added = self._from_states(C[:, None], before.to(C.dtype))[:, 0]
            return torch.addcmul(outputs, from_start, added).to(outputs.dtype)

        return Pieces(from_start[:, -1:, ..., None], final[:, None].to(self.dtype), read)


class SelectiveScan(_StateSpace):
    name, chunk = "selective_scan", 32
    pattern = (
        "batch time channel, batch time channel, channel key, batch time key, batch time key"
        "-> batch time channel, batch channel key"
    )

    def _maps(self, size: int, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, starts: Tensor | None) -> Tensors:
        x, dt, B = (chunked(each, size, self.dtype) for each in (x, dt, B))
        added, log_decay = x * dt, dt.sum(2)[..., None] * A
        if starts is not None:
            starts = chunked(starts, size, torch.int32)
            added = added.masked_fill(sums_after(starts, 2)[..., None] > 0, 0)
            log_decay = forgetting(log_decay, starts.any(2))
        left = (sums_after(dt, 2)[..., None] * A).exp()
        return log_decay.exp(), (left * added[..., None] * B.unsqueeze(3)).sum(2)

    def _outputs(
        self, size: int, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, starts: Any, C: Tensor, state: Tensor
    ) -> Tensors:
        length, dtype, states = x.shape[1], x.dtype, []
        x, dt, B, C = (chunked(each, size, self.dtype) for each in (x, dt, B, C))
        decay = forgetting(dt[..., None] * A, None if starts is None else chunked(starts, size, torch.bool)).exp()
        for kept, added in zip(decay.unbind(2), ((x * dt)[..., None] * B.unsqueeze(3)).unbind(2), strict=True):
            states.append(state := torch.addcmul(added, kept, state))
        return [unchunked((torch.stack(states, 2) @ C[..., None]).squeeze(4), length, dtype)]

    def in_chunks(self, *tensors: Any) -> Pieces:
        return self._in_blocks(self._maps, self._outputs, tensors[2].numel(), *tensors)

    def by_kernel(self, kernel: Kernel, from_zero: bool, *tensors: Any) -> Pieces:
        """The kernel takes no state, and gives none that has a gradient. Extra steps write and read one, by columns."""
        x, dt, A = tensors[:3]
        columns = torch.eye(A.shape[1], dtype=self.dtype, device=x.device).expand(len(x), -1, -1)
        before, after = (0, 0, A.shape[1], 0), (0, 0, 0, A.shape[1])

        def final(*tensors: Tensor) -> Tensors:
            x, dt, A, B = (each.to(self.dtype) for each in tensors)
            x, dt, B = (F.pad(each, after) for each in (x, dt, B))
            return [kernel(x, dt, A, B, F.pad(columns, (0, 0, x.shape[1] - A.shape[1], 0)))[:, None, -A.shape[1] :].mT]

        def outputs(*tensors: Tensor) -> Tensors:
            x, dt, A, B, C, state = (each.to(self.dtype) for each in tensors)
            x, B = torch.cat([state[:, 0].mT / _INSTANT, x], 1), torch.cat([columns, B], 1)
            found = kernel(x, F.pad(dt, before, value=_INSTANT), A, B, F.pad(C, before))
            return [found[:, A.shape[1] :].to(tensors[0].dtype)]

        whole = [(each, None) for each in tensors[:5]]
        transition = (dt.sum(1, keepdim=True, dtype=self.dtype)[..., None] * A).exp()
        increment = (
            torch.zeros_like(transition) if from_zero and not self.gives_final else in_blocks(final, *whole[:4])[0]
        )
        return Pieces(transition, increment, lambda state: in_blocks(outputs, *whole, (state, None))[0])


op(
    "ops.mamba2_scan",
    sends=linear.SENDS,
    sample="meshfold.OP(picture.transpose(1, 2), picture.sum(3).mT.exp(), -row[:2].exp(), "
    "picture.transpose(1, 2).cos(), picture.transpose(1, 2).sin())",
    dry_run=Mamba2Scan.dry_run(),
)(Mamba2Scan)
op(
    "ops.selective_scan",
    sends=linear.SENDS,
    sample="meshfold.OP(image, image.exp(), -chances.T, image[..., :3].cos(), image[..., 2:].sin())",
    dry_run=SelectiveScan.dry_run(),
)(SelectiveScan)


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    initial_state: Tensor | None = None,
    document_ids: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """Mamba-2's scan of `x`, which is `[batch, length, heads, features]`.

    At each step, `S = exp(dt * A) * S + dt * outer(x, B)`, and the output is `S @ C`. `dt` is `[batch, length, heads]`,
    `A` is `[heads]`, and `B` and `C` are `[batch, length, groups, state size]`, where heads share a group evenly.
    `S` is `[batch, heads, features, state size]`. The options are those of `gated_delta_rule`.
    """
    given = {
        "x": (x, "batch length heads features"),
        "dt": (dt, "batch length heads"),
        "A": (A, "heads"),
        "B": (B, "batch length groups state_size"),
        "C": (C, "batch length groups state_size"),
    }
    linear.check_arguments(Mamba2Scan.name, given, (initial_state, "batch heads features state_size"), document_ids)
    tensors = x, dt, A, *linear.beside_sharded_heads((B, C), x)
    return Mamba2Scan.call(tensors, initial_state, document_ids, return_state)


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    initial_state: Tensor | None = None,
    document_ids: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """Mamba's selective scan of `x`, which like `dt` is `[batch, length, channels]`.

    At each step and in each channel, `S = exp(dt * A) * S + dt * x * B`, and the output is `S @ C`. `A` is
    `[channels, state size]`, and `B` and `C` are `[batch, length, state size]`. `S` is `[batch, channels, state size]`.
    The options are those of `gated_delta_rule`.
    """
    given = {
        "x": (x, "batch length channels"),
        "dt": (dt, "batch length channels"),
        "A": (A, "channels state_size"),
        "B": (B, "batch length state_size"),
        "C": (C, "batch length state_size"),
    }
    linear.check_arguments(SelectiveScan.name, given, (initial_state, "batch channels state_size"), document_ids)
    return SelectiveScan.call((x, dt, A, B, C), initial_state, document_ids, return_state)
