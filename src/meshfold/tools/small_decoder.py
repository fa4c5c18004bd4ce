"""An ordinary causal transformer, for the demo. It knows nothing of ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTH, _HEADS, _LAYERS = 64, 4, 2


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.out = nn.Linear(_WIDTH, _WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return torch.add(x, self.mix(x))


class SmallDecoder(nn.Module):
    def __init__(self, words: int, length: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, _WIDTH), nn.Parameter(torch.zeros(length, _WIDTH))
        self.layers = nn.Sequential(*(_Layer() for _ in range(_LAYERS)), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, words))

    def forward(self, ids: Tensor) -> Tensor:
        """The loss of predicting each next token."""
        logits = self.layers(self.words(ids) + self.positions)
        return F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())
