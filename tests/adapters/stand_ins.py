"""Stand-ins for kernels that need a GPU. They have the real names and signatures, and refuse DTensors as those do."""

import torch
import torch.nn.functional as F

CALLS = []  # the name of each kernel that has run


def kernel(package, name):
    """An `autograd.Function` of that package, with the decorated formula for its forward."""

    def made(formula):
        def forward(ctx, *args):
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            assert all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.numel() for x in tensors)
            CALLS.append(name)
            ctx.args = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
            with torch.enable_grad():
                ctx.results = formula(None, *ctx.args)
            results = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, ctx.results)
            if isinstance(results, tuple):
                pairs = zip(results, ctx.results, strict=True)
                ctx.mark_non_differentiable(*(x for x, own in pairs if x is not None and not own.requires_grad))
            return results

        def backward(ctx, *gradients):
            results = ctx.results if isinstance(ctx.results, tuple) else [ctx.results]
            live = [(x, g) for x, g in zip(results, gradients, strict=True) if x is not None and x.requires_grad]
            torch.autograd.backward(*zip(*live, strict=True))
            return tuple(getattr(x, "grad", None) for x in ctx.args)

        forward.__wrapped__ = formula
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "__module__": package}
        return type(name, (torch.autograd.Function,), methods).apply

    return made


def _attended(q, k, v, scale, causal, window, softcap, slopes):
    """On `[batch, length, heads, features]`. Masks start from the last key."""
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    behind = torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - torch.arange(k.shape[2])
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if slopes is None else scores - slopes[..., None, None] * behind.abs()
    left, right = window[0], 0 if causal else window[1]
    scores = scores.masked_fill((behind > left) & (left >= 0) | (-behind > right) & (right >= 0), -torch.inf)
    return (scores.softmax(3) @ v).transpose(1, 2), scores.logsumexp(3).detach()


def attended_by_document(q, k, v, ends_q, ends_k, *options):
    pieces = (x[None].split(ends.diff().tolist(), 1) for x, ends in ((q, ends_q), (k, ends_k), (v, ends_k)))
    return torch.cat([_attended(*each, *options)[0][0] for each in zip(*pieces, strict=True)])


@kernel("flash_attn.flash_attn_interface", "FlashAttnFunc")
def flash(
    ctx, q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_softmax,
    is_grad_enabled,
):  # fmt: skip
    output, lse = _attended(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes)
    output = F.dropout(output, dropout_p)
    return (output, lse, None) if return_softmax else output


@kernel("flash_attn.flash_attn_interface", "FlashAttnQKVPackedFunc")
def flash_packed(
    ctx, qkv, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_softmax,
    is_grad_enabled,
):  # fmt: skip
    return _attended(*qkv.unbind(2), softmax_scale, causal, window_size, softcap, alibi_slopes)[0]


@kernel("flash_attn.flash_attn_interface", "FlashAttnVarlenFunc")
def flash_varlen(
    ctx, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, window_size,
    softcap, alibi_slopes, deterministic, return_softmax, block_table, is_grad_enabled,
):  # fmt: skip
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    return attended_by_document(q, k, v, cu_seqlens_q, cu_seqlens_k, *options)


@kernel("liger_kernel.ops.rms_norm", "LigerRMSNormFunction")
def rms_norm(ctx, X, W, eps, offset=0.0, casting_mode="llama", in_place=True, row_mode=None):
    return F.rms_norm(X, X.shape[-1:], None if W is None else W + offset, eps)


@kernel("liger_kernel.ops.swiglu", "LigerSiLUMulFunction")
def swiglu(ctx, a, b, gate_multiplier=1.0, down_multiplier=1.0):
    return F.silu(a * gate_multiplier) * b * down_multiplier


@kernel("liger_kernel.ops.rope", "LigerRopeFunction")
def rope(ctx, q, k, cos, sin, position_ids=None, unsqueeze_dim=1, rotary_dim=None):
    return tuple(x * cos[:, None] + x.flip(3) * sin[:, None] for x in (q, k))


def _losses(logits, target, weight, ignored, z_scale, smoothing, reduction, wants_z, wants_accuracy, wants_tokens):
    """As in Liger, a mean of no tokens is 0, but their accuracy is not a number."""
    counts = target != ignored
    loss = F.cross_entropy(logits, target, weight, ignore_index=ignored, reduction="none", label_smoothing=smoothing)
    z_term, is_right = z_scale * logits.logsumexp(1).square() * counts, (logits.argmax(1) == target).float()
    if reduction == "mean" and counts.any():
        loss = loss / (counts.sum() if weight is None else weight[target[counts]].sum())
        z_term = z_term / counts.sum()
    if reduction != "none":
        loss, z_term, is_right = loss.sum(), z_term.sum(), is_right.sum() / counts.sum()
    extras = zip((z_term.detach(), is_right, logits.argmax(1)), (wants_z, wants_accuracy, wants_tokens), strict=True)
    return loss + z_term, *(x if is_wanted else None for x, is_wanted in extras)


@kernel("liger_kernel.ops.cross_entropy", "LigerCrossEntropyFunction")
def cross_entropy(
    ctx, _input, target, weight, ignore_index=-100, lse_square_scale=0.0, label_smoothing=0.0, reduction="mean",
    softcap=None, return_z_loss=False, return_token_accuracy=False, return_predicted_tokens=False,
):  # fmt: skip
    wanted = return_z_loss, return_token_accuracy, return_predicted_tokens
    return _losses(_input, target, weight, ignore_index, lse_square_scale, label_smoothing, reduction, *wanted)


@kernel("liger_kernel.ops.fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction")
def linear_cross_entropy(
    ctx, _input, weight, target, bias=None, ce_weight=None, ignore_index=-100, lse_square_scale=0, label_smoothing=0,
    reduction="mean", softcap=None, return_z_loss=False, accum_dtype=None, use_token_scaling=False,
    return_token_accuracy=False, return_predicted_tokens=False,
):  # fmt: skip
    logits, wanted = F.linear(_input, weight, bias), (return_z_loss, return_token_accuracy, return_predicted_tokens)
    return _losses(logits, target, ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, *wanted)
