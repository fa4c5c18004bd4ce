"""Fine-tune an unchanged language model on one long sequence, sharded by position, and check it against one process.

    meshfold run --ranks 3 --strict examples/long_context.py

Each rank has a seed of its own, and only the first one logs. With 4 ranks or more, FSDP2 shards the weights too.
"""

import copy
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from common import all_ranks, check, parser, whole
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import meshfold

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 3}


def model_and_tokens(options):
    """The text is that of Python's built-in help."""
    text = "\n".join(topics.values())
    if options.tiny:
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)), torch.tensor(
            [list(text.encode()[:201])]
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    tokenize = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    return model, tokenize(text, return_tensors="pt", truncation=True, max_length=options.length).input_ids


def fine_tune(model, ids, steps):
    """Nothing here knows whether `ids` is sharded. Gives the last gradients, and on the first rank each loss."""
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
    torch.manual_seed(options.seed)  # for the weights of --tiny
    model, ids = model_and_tokens(options)
    alone = copy.deepcopy(model) if dist.get_rank() == 0 else None
    if mesh.size() >= 4:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)

    torch.manual_seed(options.seed + dist.get_rank())
    with meshfold.enabled(strict=True, replicate_plain=True):
        found = fine_tune(model, distribute_tensor(ids, mesh, [Shard(1)]), options.steps)
    if alone:
        alone.loss_function = precise_loss
        check(found, fine_tune(alone, ids, options.steps), tolerance=5e-4)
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
