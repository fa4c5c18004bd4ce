"""Fine-tune a tensor-parallel transformers model and generate with it, with and without `shard_logits`.

    meshfold run --ranks 3 examples/shard_logits.py

Both runs are checked against one process. It needs the extra `examples`, and 3 ranks, since transformers gives each
rank one of the model's 3 key heads.
"""

import tempfile

import torch
import torch.distributed as dist
import transformers
from common import all_ranks, check, parser, say

import meshfold

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A library is a quiet place, where anyone may borrow a book and bring it back. " * 4


def tiny_checkpoint(folder):
    """In the first rank's folder, since only that rank saves."""
    dist.broadcast_object_list(folders := [folder])
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_attention_heads": 12, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1200, **sizes)).save_pretrained(folder)
    dist.barrier()
    return folders[0]


def work(model, ids, steps):
    """What it gives, and the bytes that this rank sends for each part."""
    losses, optimizer = [], torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    with meshfold.traffic() as training:
        for _ in range(steps):
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    with meshfold.traffic() as generating:
        tokens = model.generate(ids[:, :6], max_new_tokens=12, do_sample=False, repetition_penalty=1.2)
    return torch.stack(losses), tokens, training.sent, generating.sent


def main(mesh, options):
    with tempfile.TemporaryDirectory() as folder:
        name = tiny_checkpoint(folder) if options.tiny else CHECKPOINT
        tokenizer = None if options.tiny else transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(TEXT, return_tensors="pt").input_ids if tokenizer else torch.randint(1200, (1, 16))

        def load(**parallel):
            return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **parallel)

        wanted_losses, wanted_tokens, *_ = work(load(), ids, options.steps)
        for label, prepare in ("without shard_logits", lambda model: model), ("with it", meshfold.hf.shard_logits):
            model = prepare(load(distributed_config=transformers.DistributedConfig(tp_plan="auto")))
            losses, tokens, training, generating = work(model, ids, options.steps)
            check({"losses": losses}, {"losses": wanted_losses})
            assert torch.equal(tokens, wanted_tokens)
            say(f"{label:21} a rank sends {training:>12,} bytes to train, and {generating:>11,} to generate")
    say(tokenizer.decode(tokens[0]) if tokenizer else tokens[0].tolist())
    say(f"The losses and greedy tokens on {dist.get_world_size()} ranks match one process.")


if __name__ == "__main__":
    made = parser(__doc__)
    made.add_argument("--steps", type=int, default=2)
    transformers.logging.disable_progress_bar()
    with all_ranks() as mesh:
        main(mesh, made.parse_args())
