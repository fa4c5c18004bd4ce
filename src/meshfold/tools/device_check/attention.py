"""Compare bfloat16 attention at real head sizes with one process, for each plan, fused kernel and form of mask."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshfold import ops
from meshfold._torch import dispatch
from meshfold._torch.comm import groups
from meshfold.mesh.comm.communicator import running_mechanism
from meshfold.tools.device_check.checks import relative_error
from meshfold.tools.device_check.paths import counting_only_bytes
from meshfold.tools.device_check.ranks import mesh_at
from meshfold.tools.device_check.workers import Record, Seat
from meshfold.tools.meter import Listener
from meshfold.tools.shards import distribute

OP, RANKS = "scaled_dot_product_attention", 3

_KERNELS = {
    "any": None,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_UNMASKED = ("causal", "plain", "dropout")
_MASKED = ("boolean", "padding", "bias", "finfo.min", "finfo.min with blind rows", "boolean with dropout")
_SPARSE = {"window": (100, None), "documents": (None, 70), "windows in documents": (30, 70)}  # the two lengths

# The counts of heads, for queries and for keys, that lead 3 ranks to each plan.
_HEADS = {"ring": ((2, 1), (2, 2)), "heads": ((6, 3), (6, 6)), "keys": ((4, 2), (2, 2))}
_MECHANISMS = {"ring": "ring", "heads": "reshard", "keys": "fold", "teams": "heads"}
_SHORT, _FEW_QUERIES = 1001, 40
_LONG = 9001  # for masks of several tiles, and for idle ranks that help
_DROPOUT, _LARGEST_ERROR = 0.25, 2e-2


class Sizes(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    features: int


class Case(NamedTuple):
    plan: str
    kernel: str
    form: str
    sizes: Sizes


def cases(device: str, shrink: int) -> Iterator[Case]:
    """Grouped heads have 128 features, and the others 64."""
    kernels, short = (list(_KERNELS), _SHORT) if device == "cuda" else (["any"], _SHORT // 4)
    for kernel, form, plan in itertools.product(kernels, _UNMASKED + _MASKED, _HEADS):
        for (heads, key_heads), features in zip(_HEADS[plan], (128, 64), strict=True):
            is_refused = form in _MASKED if kernel == "flash" else kernel == "efficient" and heads > key_heads
            keys = max(short // shrink, 4 * _FEW_QUERIES)
            queries = _FEW_QUERIES if plan == "keys" else keys
            if not is_refused:
                yield Case(plan, kernel, form, Sizes(2, heads, key_heads, queries, keys, features))
            if device == "cuda" and plan == "ring" and form in ("causal", "finfo.min") and not is_refused:
                length = max(_LONG // shrink, keys)
                yield Case(plan, kernel, form, Sizes(1, heads, key_heads, length, length, features))
    length = max(short // shrink, 4 * _FEW_QUERIES)
    yield from (Case("ring", "any", form, Sizes(1, 2, 1, length, length, 128)) for form in _SPARSE)
    if device == "cuda":  # Only an accelerator's prices lead to this plan.
        yield from (Case("teams", kernel, "causal", Sizes(1, 6, 2, _SHORT, _SHORT, 128)) for kernel in ("any", "flash"))


def _sparse(form: str, length: int, device: str) -> tuple[Callable[..., Tensor], Tensor]:
    """A call of `ops.attention`, and the mask that it stands for."""
    (window, document), places = _SPARSE[form], torch.arange(length, device=device)
    ids, behind = places // (document or length), places[:, None] - places
    attend = partial(ops.attention, causal=True, window=window, document_ids=ids[None] if document else None)
    return attend, (behind >= 0) & (behind < (window or length)) & (ids[:, None] == ids)


def _mask(form: str, sizes: Sizes, device: str) -> Tensor | None:
    """In the last row of the batch, half of the keys are padding: more than a rank's share."""
    if form in _UNMASKED or form in _SPARSE:
        return None
    if form == "bias":
        return torch.randn(1, sizes.heads, sizes.queries, sizes.keys, device=device).bfloat16().requires_grad_()
    seen = torch.ones(sizes.batch, 1, 1, sizes.keys, dtype=torch.bool, device=device)
    seen[-1, ..., sizes.keys // 2 :] = False
    if form == "padding":
        return seen
    seen = seen.flip(-1) if "blind" in form else seen
    seen = seen.expand(-1, -1, sizes.queries, -1).tril(sizes.keys - sizes.queries)
    if form.startswith("boolean"):
        return seen
    return torch.zeros_like(seen, dtype=torch.bfloat16).masked_fill(~seen, torch.finfo(torch.bfloat16).min)


def _formula(is_causal: bool, kept: Tensor | None, query: Tensor, key: Tensor, value: Tensor, *mask: Tensor) -> Tensor:
    """Attention in float32. `kept` marks the weights that dropout has left."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.float() @ key.float().mT / math.sqrt(query.shape[3])
    for each in [torch.ones_like(scores[0, 0], dtype=torch.bool).tril()] if is_causal else mask:
        scores = scores.where(each, -math.inf) if each.dtype == torch.bool else scores + each
    weights = scores.softmax(3)
    return (weights if kept is None else weights * kept / (1 - _DROPOUT)) @ value.float()


def _whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def _step(attend: Callable[..., Tensor], tensors: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    """The output and the gradients. Dropout draws the same numbers each time."""
    torch.manual_seed(1)
    output = attend(*tensors)
    gradients = torch.autograd.grad(output, [x for x in tensors if x.requires_grad], cotangent.to(output.dtype))
    return [_whole(x.detach()) for x in (output, *gradients)]


def _kept(attend: Callable[..., Tensor], placed: Sequence[DTensor]) -> Tensor:
    """The weights that dropout leaves. Values that are columns of the identity show a few at a time."""
    query, key, value, *mask = placed
    keys, features = value.shape[2:]
    identity, weights = torch.eye(keys, keys + -keys % features, dtype=value.dtype, device=value.device), []
    for columns in identity.split(features, 1):
        probe = distribute(columns.expand(value.shape).contiguous(), value.device_mesh, value.placements)
        torch.manual_seed(1)
        weights.append(_whole(attend(query, key, probe.requires_grad_(), *mask).detach()))
    return torch.cat(weights, 3)[..., :keys] != 0


class _Witness(Listener):
    """Notes the mechanisms that communicate, and the fused kernels that run on more than a miniature."""

    def __init__(self) -> None:
        super().__init__()
        self.mechanisms, self.kernels = set[str](), set[str]()

    def heard(self, transfer: groups.Transfer | None) -> None:
        if transfer:
            self.mechanisms.add((running_mechanism.get() or "collective").partition(" ")[0])

    def run(self, func: dispatch.Overload, args: Any, kwargs: Any) -> Any:
        if "attention" in (name := dispatch.op_name(func)):
            self.kernels.add(name.rpartition("product_")[2].partition("_")[0])
        return func(*args, **kwargs)


def _largest_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    errors = [relative_error(a, b) for a, b in zip(got, want, strict=True)]
    return max(errors) if all(x.isfinite().all() for x in (*got, *want)) else math.inf


def _allowing(kernel: str) -> AbstractContextManager[Any]:
    backend = _KERNELS[kernel]
    return nullcontext() if backend is None else sdpa_kernel(backend)


def compare(case: Case, mesh: DeviceMesh) -> Record:
    """The ranks must agree with the formula, or with PyTorch's kernel, which treats blind rows in its own way."""
    torch.manual_seed(0)
    (batch, heads, key_heads, queries, keys, features), device = case.sizes, mesh.device_type
    shapes = (heads, queries), (key_heads, keys), (key_heads, keys), (heads, queries)
    *tensors, cotangent = (torch.randn(batch, *shape, features, device=device).bfloat16() for shape in shapes)
    mask = _mask(case.form, case.sizes, device)
    tensors = [*(x.requires_grad_() for x in tensors), *([] if mask is None else [mask])]
    is_causal, dropout = case.form in ("causal", "dropout"), _DROPOUT * ("dropout" in case.form)
    attend: Callable[..., Tensor] = partial(
        F.scaled_dot_product_attention, dropout_p=dropout, is_causal=is_causal, enable_gqa=heads > key_heads
    )
    spelled_out = tensors
    if case.form in _SPARSE:
        attend, seen = _sparse(case.form, keys, device)
        spelled_out = [*tensors, seen]
    of_queries = Replicate() if case.plan == "keys" else Shard(2)
    placements = zip(tensors, (of_queries, Shard(2), Shard(2), Replicate()), strict=False)
    placed: list[Any] = [distribute(x, mesh, [each]).requires_grad_(x.requires_grad) for x, each in placements]

    with _allowing(case.kernel), counting_only_bytes() if case.plan == "heads" else nullcontext():
        try:
            alone = _step(attend, tensors, cotangent)
        except RuntimeError as refusal:
            if case.kernel == "any" or "No available kernel" not in str(refusal):
                raise
            return {"verdict": "skipped", "message": f"one process raises {refusal!r}"}
        got = _step(attend, placed, distribute(cotangent, mesh, [of_queries]))
        kept = _kept(attend, placed) if dropout else None
        with _Witness() as witness:
            attend(*placed)
    exact = _step(partial(_formula, is_causal, kept), spelled_out, cotangent)

    error = _largest_error(got, exact)
    record: Record = {"error": error, "kernels": sorted(witness.kernels), "mechanisms": sorted(witness.mechanisms)}
    if kept is None:
        record["error_of_one_process"] = _largest_error(alone, exact)
        error = min(error, _largest_error(got, alone)) if "blind" in case.form else error
    else:
        seen = torch.ones_like(kept).tril() if mask is None else mask.expand_as(kept)
        record["dropped"] = 1 - float(kept.sum() / seen.sum())
        if abs(record["dropped"] - dropout) > 5 * math.sqrt(dropout / int(seen.sum())):
            return record | {"verdict": "failed", "message": f"dropout took {record['dropped']:.3f} of the weights"}
    if not error <= _LARGEST_ERROR:
        each = ", ".join(f"{relative_error(a, b):.2g}" for a, b in zip(got, exact, strict=True))
        return record | {"verdict": "failed", "message": f"the errors of the output and the gradients are {each}"}
    if _MECHANISMS[case.plan] not in witness.mechanisms:
        return record | {"verdict": "failed", "message": f"the planner chose {record['mechanisms']}"}
    return record


def run(device: str, case: Case, seat: Seat) -> Record:
    return compare(case, mesh_at(seat, device))
