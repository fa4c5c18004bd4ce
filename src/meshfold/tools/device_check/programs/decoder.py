"""A checkpointed decoder in plain PyTorch, with grouped heads and rotary positions, on a padded batch."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from meshfold.tools.device_check import training
from meshfold.tools.device_check.workers import Record


class Sizes(NamedTuple):
    words: int
    length: int
    layers: int
    head_size: int


_SIZES = {"cuda": Sizes(16384, 8190, 4, 128), "cpu": Sizes(50, 70, 2, 8)}
_HEADS, _KEY_HEADS = 8, 2


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


class Layer(nn.Module):
    def __init__(self, head_size: int) -> None:
        super().__init__()
        width, self.counts = _HEADS * head_size, [_HEADS, _KEY_HEADS, _KEY_HEADS]
        self.qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, sum(self.counts) * head_size, bias=False))
        self.out = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, angles: Tensor, seen: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (sum(self.counts), -1)).transpose(1, 2).split(self.counts, 1)
        key, value = (each.repeat_interleave(_HEADS // _KEY_HEADS, 1) for each in (_rotated(key, angles), value))
        attended = F.scaled_dot_product_attention(_rotated(query, angles), key, value, seen)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mix(x))


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes, is_reentrant: bool) -> None:
        super().__init__()
        width, self.head_size, self.is_reentrant = _HEADS * sizes.head_size, sizes.head_size, is_reentrant
        self.words = nn.Embedding(sizes.words, width)
        self.layers = nn.ModuleList(Layer(sizes.head_size) for _ in range(sizes.layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, sizes.words, bias=False))

    def forward(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        """The loss of predicting each next real token."""
        places = torch.arange(tokens.shape[1], device=is_real.device)
        angles = places[:, None] * torch.logspace(0, -4, self.head_size // 2, device=is_real.device).repeat(2)
        x, seen = self.words(tokens), (places[:, None] >= places) & is_real[:, None, None]
        for layer in self.layers:
            x = checkpoint(layer, x, angles, seen, use_reentrant=self.is_reentrant)
        labels = F.pad(tokens.masked_fill(~is_real, -100)[:, 1:], (0, 1), value=-100)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), labels.flatten())


def _train(mesh: DeviceMesh, is_reentrant: bool, dtype: torch.dtype) -> Record:
    sizes = _SIZES[mesh.device_type]
    with torch.device(mesh.device_type):
        model = Decoder(sizes, is_reentrant)
    tokens, is_real = training.padded_batch(sizes.words, sizes.length, mesh.device_type)
    return training.compare(mesh, model, lambda model, tokens: model(tokens, is_real), tokens, dtype)


check_bfloat16 = partial(_train, is_reentrant=False, dtype=torch.bfloat16)
check_bfloat16_reentrant = partial(_train, is_reentrant=True, dtype=torch.bfloat16)
check_float32 = partial(_train, is_reentrant=False, dtype=torch.float32)
check_float32_reentrant = partial(_train, is_reentrant=True, dtype=torch.float32)
