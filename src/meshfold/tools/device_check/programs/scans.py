"""The linear recurrences on packed documents. On a GPU they run on fla and mamba_ssm where those are installed."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshfold import ops
from meshfold.tools.device_check import training
from meshfold.tools.device_check.workers import Record

_WORDS, _HEADS, _STATE_OF_MAMBA = 50, 3, 16


class Scan(nn.Module):
    def __init__(self, kind: str, features: int) -> None:
        super().__init__()
        self.kind, self.words = kind, nn.Embedding(_WORDS, 4 * _HEADS * features)
        self.rates = nn.Parameter(torch.rand(_HEADS * features, _STATE_OF_MAMBA))

    def forward(self, tokens: Tensor, documents: Tensor) -> Tensor:
        a, b, c, d = self.words(tokens).unflatten(2, (4, _HEADS, -1)).unbind(2)
        steps = F.softplus(d.float()) / 256  # They are short, so that a state reaches the next ranks.
        if self.kind == "mamba":
            B, C = (x.flatten(2)[..., :_STATE_OF_MAMBA] for x in (b, c))
            found = ops.selective_scan(a.flatten(2), steps.flatten(2), -self.rates.float(), B, C)
        elif self.kind == "mamba2":
            found = ops.mamba2_scan(a, steps[..., 0], -self.rates[:_HEADS, 0].float(), b, c, document_ids=documents)
        else:
            decay, beta = -steps[..., 0] if self.kind == "delta" else -steps, d[..., 1].sigmoid()
            found = ops.gated_delta_rule(a, b, c, decay, beta, normalize=True, document_ids=documents)
        loss: Tensor = (found.float() - 1).square().mean()
        return loss


def _train(mesh: DeviceMesh, kind: str) -> Record:
    features, length = (128, 8190) if mesh.device_type == "cuda" else (8, 300)
    with torch.device(mesh.device_type):
        model, tokens = Scan(kind, features), torch.randint(_WORDS, (2, length))
        documents = torch.arange(length) // torch.tensor([[length], [length * 2 // 5]])
    return training.compare(mesh, model, lambda model, tokens: model(tokens, documents), tokens, torch.bfloat16)


check_delta_rule = partial(_train, kind="delta")
check_delta_rule_by_channel = partial(_train, kind="delta by channel")
check_mamba2 = partial(_train, kind="mamba2")
check_mamba = partial(_train, kind="mamba")
