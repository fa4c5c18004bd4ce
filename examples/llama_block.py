"""Train one step of a Llama-style block with tensor and sequence parallelism, and check it against one process.

    meshfold run --ranks 3 --strict examples/llama_block.py

With an even number of 4 or more ranks, the block is also sharded by FSDP2, on a 2-D mesh.
"""

import copy

import torch
import torch.nn.functional as F
from common import all_ranks, check, parser, say, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from meshfold import ops

HEADS, KV_HEADS, EXPERTS, CHOSEN = 12, 2, 12, 2


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 10)

    def forward(self, x, residual=None):
        if residual is None:
            return ops.rms_norm(x, self.weight)[0]
        y, _, total = ops.add_rms_norm(x, residual, self.weight)
        return y, total


def attend(q, k, v):
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, head_width):
        super().__init__()
        self.head_width = head_width
        width, kv_width, hidden = HEADS * head_width, KV_HEADS * head_width, EXPERTS * 2 * head_width
        self.first_norm, self.second_norm, self.q_norm, self.k_norm = map(Norm, (width, width, width, kv_width))
        self.q, self.k, self.v, self.o = (nn.Linear(width, n, bias=False) for n in (width, kv_width, kv_width, width))
        self.router, self.gate_up = (nn.Linear(width, n, bias=False) for n in (EXPERTS, 2 * hidden))
        self.down = nn.Linear(hidden, width, bias=False)

    def heads(self, x):
        """There may be fewer key and value heads than ranks."""
        return x.unflatten(2, (-1, self.head_width))

    def attention(self, x):
        angles = torch.arange(x.shape[1])[:, None, None] * torch.logspace(0, -4, self.head_width // 2).repeat(2)
        q, k = self.q_norm(self.q(x)), self.k_norm(self.k(x))  # over all heads, which are sharded
        q, k = (ops.rotary_mul(self.heads(each), angles.cos(), angles.sin()) for each in (q, k))
        return self.o(attend(q, k, self.heads(self.v(x))))

    def experts(self, x):
        """Each expert is a slice of the hidden layer, which its gate scales."""
        chances = self.router(x).softmax(-1)
        best, chosen = chances.topk(CHOSEN)
        gates = torch.zeros_like(chances).scatter(-1, chosen, best / best.sum(-1, keepdim=True))
        load = chosen.flatten().bincount(minlength=EXPERTS) / chosen.numel()
        hidden = ops.swiglu(self.gate_up(x))
        y = self.down(hidden * gates.repeat_interleave(hidden.shape[-1] // EXPERTS, -1))
        return y, EXPERTS * (load * chances.mean((0, 1))).sum()

    def forward(self, x):
        normed, x = self.second_norm(self.attention(whole_sequence(self.first_norm(x))), residual=x)
        y, imbalance = self.experts(whole_sequence(normed))
        return (x + y).square().mean() + 0.01 * imbalance


def whole_sequence(x):
    """The all-gather with which sequence parallelism enters a tensor-parallel layer."""
    return x.redistribute(placements=[Replicate()]) if isinstance(x, DTensor) else x


def parallelize(block, mesh):
    plan = {name: ColwiseParallel(use_local_output=False) for name in ("q", "k", "v", "router", "gate_up")}
    plan |= {name: RowwiseParallel(output_layouts=Shard(1), use_local_output=False) for name in ("o", "down")}
    plan |= {name: SequenceParallel() for name in ("first_norm", "second_norm")}
    plan |= {name: SequenceParallel(sequence_dim=2) for name in ("q_norm", "k_norm")}
    return parallelize_module(block, mesh, plan)


def gradients(block):
    return {name: parameter.grad for name, parameter in block.named_parameters()}


def main(everyone, options):
    ranks = everyone.size()
    replicas = 2 if ranks >= 4 and ranks % 2 == 0 else 1
    mesh = init_device_mesh("cpu", (replicas, ranks // replicas), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    head_width, length = (12, 24) if options.tiny else (48, 384)
    alone, batches = Block(head_width), torch.randn(replicas, 2, length, HEADS * head_width)
    block = parallelize(copy.deepcopy(alone), mesh["tp"])
    if replicas > 1:
        fully_shard(block, mesh=mesh["dp"])

    own = mesh.get_local_rank("dp")
    loss = block(distribute_tensor(batches[own], mesh["tp"], [Shard(1)]))
    loss.backward()
    expected = torch.stack([alone(batch) for batch in batches])
    expected.mean().backward()
    check({"loss": loss, **gradients(block)}, {"loss": expected[own], **gradients(alone)})
    say(f"The loss, {whole(loss):.4f}, and all gradients on a mesh of {mesh.shape} match one process.")


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
