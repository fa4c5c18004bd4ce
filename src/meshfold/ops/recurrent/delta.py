"""The gated delta rule, with a gate for each head (Gated DeltaNet) or for each channel of a key (Kimi's)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold.engine.op import Operand, Tensors
from meshfold.engine.registry import op
from meshfold.ops.recurrent import linear
from meshfold.ops.recurrent.chunks import chunked, chunks_in_block, decay_between, forgetting, in_blocks, unchunked
from meshfold.ops.recurrent.linear import Kernel, LinearRecurrence, Pieces

_CHUNK, _CHUNK_BY_CHANNEL = 64, 32  # A gate for each channel needs a decay for each pair of steps and each channel.
_NORM_EPSILON = 1e-6
_FORGETS_ALL = -110.0  # Kernels subtract running sums of gates, so they need a finite one. Its exp is 0 in float32.


class GatedDeltaRule(LinearRecurrence):
    name, is_dense, like = "gated_delta_rule", True, 2
    pattern = (
        "batch time group key, batch time group key, batch time head value, batch time head key, batch time head"
        "-> batch time head value, batch head key value"
    )

    def __init__(self, *args: Operand | Any) -> None:
        given: Any = args
        *tensors, state, starts, final, self.scale, self.normalizes = given
        super().__init__(tensors, state, starts, final)

    def terms(self) -> tuple[list[Sequence[str]], list[Sequence[str]]]:
        inputs, outputs = super().terms()
        inputs[3] = inputs[3][: self.tensors[3].ndim]
        return inputs, outputs

    def _maps(
        self, size: int, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor, starts: Any
    ) -> Tensors:
        """For each chunk, its final state and its outputs, both as affine maps of the state before it."""
        gate = forgetting(gate if gate.ndim == 4 else gate[..., None], starts)
        q, k, v, gate, beta = (
            chunked(x, size, self.dtype).transpose(2, 3).contiguous()
            for x in (query, key, value, gate, beta[..., None])
        )
        if self.normalizes:
            q, k = (x * (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt() for x in (q, k))
        q, k = (linear.for_each_head(x, v.shape[2], 2) for x in (q * self.scale, k))
        between, from_start = decay_between(gate, 3), gate.cumsum(3).exp()
        if gate.shape[-1] == 1:
            scores, overlaps = ((x @ k.mT) * between.squeeze(-1) for x in (q, k))
        else:
            scores, overlaps = (torch.stack([q, k], 4) @ (between * k.unsqueeze(3)).mT).unbind(4)
        # A step writes its value, less what the state then holds for its key. That depends on the writes before it.
        identity = torch.eye(size, dtype=self.dtype, device=v.device)
        mixing = torch.linalg.solve_triangular(overlaps * beta, identity, upper=False, unitriangular=True) * beta.mT
        erased, written = mixing @ (k * from_start), mixing @ v
        scores, to_end = scores.tril(), (k * between[:, :, :, -1]).mT
        kept = from_start[:, :, :, -1].expand(-1, -1, -1, k.shape[-1]).diag_embed()
        return kept - to_end @ erased, to_end @ written, q * from_start - scores @ erased, scores @ written

    def in_chunks(self, *tensors: Any) -> Pieces:
        (batch, length, heads, values), keys, dtype = tensors[2].shape, tensors[1].shape[3], tensors[2].dtype
        is_by_channel = tensors[3].ndim == 4
        size = max(1, min(length, _CHUNK_BY_CHANNEL if is_by_channel else _CHUNK))
        widest = max(size * size * (keys if is_by_channel else 1), keys * max(keys, values))
        step = size * chunks_in_block(batch * heads * widest, tensors[2].device)
        transitions, increments, readers, own = in_blocks(partial(self._maps, size), *((x, step) for x in tensors))
        return Pieces(
            transitions, increments, lambda before: unchunked((readers @ before + own).transpose(2, 3), length, dtype)
        )

    def by_kernel(self, kernel: Kernel, from_zero: bool, *tensors: Any) -> Pieces:
        query, key, value, gate, beta, starts = tensors
        (batch, _, heads, values), keys = value.shape, key.shape[3]
        gate = forgetting(gate, starts).clamp(min=_FORGETS_ALL)
        identity = torch.eye(keys, dtype=self.dtype, device=value.device).expand(batch, heads, keys, keys)
        run = partial(kernel, query, key, gate=gate, beta=beta, scale=self.scale, normalize=self.normalizes)
        if from_zero:
            outputs, final = run(value, initial_state=None)
            return Pieces(identity[:, None], final[:, None], lambda before: outputs)
        # The columns of a state do not mix. Extra ones that start as the identity and get no values give the maps.
        outputs, final = run(F.pad(value, (keys, 0)), initial_state=F.pad(identity, (0, values)))

        def read(before: Tensor) -> Tensor:
            readers, own = outputs.split([keys, values], 3)
            return torch.add(own, torch.einsum("blhk,bhkv->blhv", readers, before[:, 0].to(readers.dtype)))

        return Pieces(final[:, None, ..., :keys], final[:, None, ..., keys:], read)


op(
    "ops.gated_delta_rule",
    sends=linear.SENDS,
    sample="meshfold.OP(picture.transpose(1, 2), *[picture.transpose(1, 2).cos() / 2] * 2, "
    "-picture.sum(3).mT.exp(), picture.mean(3).mT.sigmoid())",
    dry_run=GatedDeltaRule.dry_run(),
)(GatedDeltaRule)


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: Tensor | None = None,
    document_ids: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """Linear attention by the gated delta rule, on `[batch, length, heads, features]`.

    At each step, `S = exp(log_decay) * S`, then `S += beta * outer(key, value - key @ S)`, and the output is
    `scale * query @ S`. Queries and keys may have fewer heads than values.

    log_decay: `[batch, length, heads]`, or with a last dim for the features of a key. It is at most 0.
    beta: `[batch, length, heads]`.
    scale: by default, one over the root of a key's features.
    normalize: whether to divide queries and keys by their lengths first.
    initial_state: `S` before the first step, as `[batch, heads, key features, value features]`. By default, zeros.
    document_ids: integers of shape `[batch, length]`. `S` starts from zero wherever the id changes.
    return_state: whether to return `S` after the last step too, in at least float32.
    """
    by_channel = " key_features" if getattr(log_decay, "ndim", 3) == 4 else ""
    given = {
        "value": (value, "batch length heads value_features"),
        "query": (query, "batch length groups key_features"),
        "key": (key, "batch length groups key_features"),
        "log_decay": (log_decay, f"batch length heads{by_channel}"),
        "beta": (beta, "batch length heads"),
    }
    state = initial_state, "batch heads key_features value_features"
    linear.check_arguments(GatedDeltaRule.name, given, state, document_ids)
    tensors = *linear.beside_sharded_heads((query, key), value), value, log_decay, beta
    scale = max(key.shape[3], 1) ** -0.5 if scale is None else float(scale)
    return GatedDeltaRule.call(tensors, initial_state, document_ids, return_state, scale, bool(normalize))
