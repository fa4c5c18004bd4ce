"""Fine-tune an unchanged language model on one long sequence, sharded by position, and check it against one process.

    meshfold run --ranks 3 --strict examples/long_context.py

Each rank has a seed of its own, and only the first one logs. With 4 ranks or more, FSDP2 shards the weights too.
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import all_ranks, check, parser, whole
from smollm import model_and_tokens
from torch.distributed.fsdp import fully_shard

import meshfold


def fine_tune(model, ids, steps):
    """Nothing here knows of ranks. Gives the last gradients, and on the first rank each loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), {}
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0:
            losses[f"loss {step}"] = torch.tensor(loss.item())
    return losses | {name: whole(each.grad) for name, each in model.named_parameters()}


def precise_loss(logits, labels, **_):
    """For the check. PyTorch's float32 sum over the vocabulary is far less exact than meshfold's."""
    return F.cross_entropy(logits[0, :-1].double(), labels[0, 1:])


def main(mesh, options):
    torch.manual_seed(options.seed)  # for the weights of --tiny, which FSDP2 would take from all ranks
    model, ids = model_and_tokens(options)
    alone = copy.deepcopy(model) if dist.get_rank() == 0 else None
    if mesh.size() >= 4:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)

    meshfold.shard_input(model, mesh)  # the one line that this takes

    torch.manual_seed(options.seed + dist.get_rank())
    found = fine_tune(model, ids, options.steps)
    if alone:
        alone.loss_function = precise_loss
        # One process's float32 norm of the gradients is off, and so would be its clipped step.
        check(found, fine_tune(alone.double(), ids, options.steps), tolerance=5e-4)
        losses = ", ".join(f"{found[f'loss {step}']:.4f}" for step in range(options.steps))
        where = f"On {ids.numel()} tokens over {mesh.size()} ranks"
        print(f"{where}, the losses, {losses}, and all gradients match one process.")
    dist.barrier(mesh.get_group())


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--length", type=int, default=2048, help="of the sequence, in tokens (default: 2048)")
    arguments.add_argument("--steps", type=int, default=2, help="of training (default: 2)")
    arguments.add_argument("--seed", type=int, default=0, help="to which each rank adds its number (default: 0)")
    options = arguments.parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
