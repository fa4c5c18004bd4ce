"""What the fused ops and norms compute, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

Z_LOSS = 1e-4


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5) * weight


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def loss(x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(x, labels) + Z_LOSS * x.logsumexp(1).square().mean()
