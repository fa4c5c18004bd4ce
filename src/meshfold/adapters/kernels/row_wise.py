"""Liger's and TRL's kernels, which treat each token by itself. Each rank runs them on its own tokens."""

from typing import Any

import torch
from torch import Tensor

from meshfold.extend.interception import Handler, Stock
from meshfold.extend.rules import ruled

_GATED = "a: ... feature, b: ... feature -> ... feature", "feature"
_ROTATED = (
    "q: batch head time feature, k: batch group time feature, {} -> batch head time feature, batch group time feature"
)

# By package and class: the pattern, and the dims that must be whole.
_PATTERNS = {
    "liger_kernel": {
        "LigerRMSNormFunction": ("X: ... feature, W: feature -> ... feature", "feature"),
        "LigerLayerNormFunction": ("X: ... feature, W: feature, B: feature -> ... feature", "feature"),
        "LigerFusedAddRMSNormFunction": (
            "X: ... feature, R: ... feature, W: feature -> ... feature, ... feature",
            "feature",
        ),
        "LigerDyTFunction": ("x: ... feature, alpha: 1, gamma: feature, beta: feature -> ... feature", "feature"),
        "LigerSiLUMulFunction": _GATED,
        "LigerGELUMulFunction": _GATED,
        "LigerFusedGateUpSiLUMulFunction": ("y: ... pair -> ... feature", "pair"),
        "LigerReLUSquaredFunction": ("X: ... feature -> ... feature", "feature"),
        "LigerSoftmaxFunction": ("input_: ... feature -> ... feature", "feature"),
        "LigerMLPFunction": (
            "input: ... feature, gate_weight: wide feature, up_weight: wide feature, down_weight: out wide -> ... out",
            "feature wide out",
        ),
        "LigerFusedMoEFunction": (
            "x: token feature, gate_up_proj: expert pair feature, down_proj: expert feature wide, "
            "top_k_index: token pick, top_k_weights: token pick -> token feature",
            "feature expert pair wide pick",
        ),
        "LigerQwen2VLMRopeFunction": (
            _ROTATED.format("cos: axis batch time angle, sin: axis batch time angle"),
            "head group feature axis angle",
        ),
    },
    "trl": {
        "ChunkedLogProbFunction": (
            "hidden: token feature, weight: word feature, bias: word, targets: token, support_ids: token support, "
            "score_ids: token score -> token, token, token, token, token, token score",
            "feature word support score",
        ),
        "ChunkedDivergenceFunction": (
            "student_hidden: token s, student_weight: s_word s, student_bias: s_word, "
            "teacher_hidden: token t, teacher_weight: t_word t, teacher_bias: t_word -> token, token",
            "s t s_word t_word",
        ),
        "_LogProbEntropyFunction": ("logits: ... word, index: ..., row_mask: ... -> ..., ...", "word"),
    },
}

_ROTARY = {
    ndim: ruled(
        "LigerRopeFunction",
        _ROTATED.format(f"cos: {angles}, sin: {angles}, position_ids: batch time"),
        whole="head group feature angle",
    )
    for ndim, angles in {2: "time angle", 3: "batch time angle", 4: "batch 1 time angle"}.items()
}


def _rotary(stock: Stock, q: Tensor, k: Tensor, cos: Tensor, *others: Any) -> Any:
    return _ROTARY[cos.ndim](stock, q, k, cos, *others)


_LOSS_OPERANDS = "_input: token feature, head: word feature, target: token, bias: word, weights: word"
_EACH_LOSS = ruled("Liger's cross entropy", f"{_LOSS_OPERANDS} -> token, token, token, token", whole="feature word")
# The loss, its z term, the accuracy, the predicted tokens, and the denominators of the loss and of the accuracy.
_TOTAL_LOSS = ruled(
    "Liger's cross entropy", f"{_LOSS_OPERANDS} -> , , , token, , ", whole="feature word", folded="token"
)


def _counts(target: Tensor, weights: Tensor | None, ignored: int) -> tuple[Tensor, Tensor]:
    """What a mean of the loss is divided by, and the number of tokens that count."""
    counts = target != ignored
    total = counts.sum(dtype=torch.float32)
    return total if weights is None else (weights[target * counts].float() * counts).sum(), total


def _cross_entropy(stock: Stock, *args: Any) -> Any:
    """With or without the head. The kernel takes means over a rank's own tokens, which are weighed by their numbers."""
    given = stock.arguments(args, {})
    is_fused, is_mean, ignored = "ce_weight" in given, given["reduction"] == "mean", given["ignore_index"]
    names = {"head": "weight", "bias": "bias", "weights": "ce_weight"} if is_fused else {"weights": "weight"}
    names = {"_input": "_input", "target": "target"} | names
    operands = {ours: given[theirs] for ours, theirs in names.items()}

    def kernel(changed: Any = None, **own: Any) -> Any:
        return stock(*(given | {names[name]: x for name, x in own.items()} | (changed or {})).values())

    if given["reduction"] == "none":
        return _EACH_LOSS.run(kernel, **operands)
    # A mean divides the z term by the number of tokens, and the rest by their weights.
    is_mixed = is_mean and operands["weights"] is not None and given["lse_square_scale"]
    mean_weight = float(torch.div(*_counts(operands["target"], operands["weights"], ignored))) if is_mixed else 1.0
    forms: list[torch.dtype | None] = []

    def totals(**own: Any) -> Any:
        weight, count = _counts(own["target"], own["weights"], ignored)
        scale = given["lse_square_scale"] * (mean_weight * float(count / weight) if is_mixed and weight else 1)
        results = kernel({"lse_square_scale": scale}, **own)
        forms[:] = [None if x is None else x.dtype for x in results]
        loss, z_term, accuracy, tokens = [*results, None, None][:4]
        share = weight if is_mean else count.clamp(max=1)
        pairs = (loss, share), (z_term, share), (accuracy, count)
        return *(x if x is None else torch.where(by > 0, x.float() * by, 0) for x, by in pairs), tokens, weight, count

    *sums, tokens, weight, count = _TOTAL_LOSS.run(totals, **operands)
    by_weight = torch.where(weight > 0, weight, 1) if is_mean else 1
    pairs = zip(sums, (by_weight, by_weight, count.clamp(min=1)), forms, strict=False)
    return (*(x if x is None else (x / by).to(dtype) for x, by, dtype in pairs), tokens)[: len(forms)]


CLASSES: dict[tuple[str, str], Handler] = {
    **{
        (package, name): ruled(name, pattern, whole=whole)
        for package, classes in _PATTERNS.items()
        for name, (pattern, whole) in classes.items()
    },
    ("liger_kernel", "LigerRopeFunction"): _rotary,
    ("liger_kernel", "LigerCrossEntropyFunction"): _cross_entropy,
    ("liger_kernel", "LigerFusedLinearCrossEntropyFunction"): _cross_entropy,
}
