"""Fine-tune distilgpt2 with its 50,257-word head sharded, and check every loss against one process.

    meshfold run --ranks 3 --strict examples/train_lm.py

The script is ordinary PyTorch; `meshfold run` enables meshfold. It needs the extra `examples`.
"""

import argparse
import codecs
import contextlib
import io

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

MODEL = "distilbert/distilgpt2"
LENGTH = 32


def load(tiny):
    """The transformer, its head as a layer of its own, and rows of tokens to train on."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    text = codecs.decode(this.s, "rot13")
    torch.manual_seed(0)
    if tiny:
        config = transformers.GPT2Config(
            vocab_size=1009, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    model.eval()  # no dropout, so that runs can be compared
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())  # untie it from the embedding
    return model.transformer, model.lm_head, torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH)[:4]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def train(body, head, rows, steps):
    """Yields the loss and top-5 accuracy of each step. It is the same code with the head sharded or not."""
    optimizer = torch.optim.AdamW([{"params": body.parameters()}, {"params": head.parameters()}], lr=5e-5)
    inputs, labels = rows[:, :-1], rows[:, 1:].flatten()
    for _ in range(steps):
        logits = head(body(inputs).last_hidden_state.flatten(0, 1))
        z_loss = logits.logsumexp(-1).square().mean()
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1) + 1e-4 * z_loss
        top5 = whole(logits.detach().topk(5).indices)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item(), (top5 == labels[:, None]).any(-1).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tiny", action="store_true", help="use a small random model, with no download")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    body, head, rows = load(options.tiny)
    parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
    sharded = []
    for step, (loss, accuracy) in enumerate(train(body, head, rows, options.steps), 1):
        sharded.append((loss, accuracy))
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}, top-5 accuracy {accuracy:.1%}")

    if dist.get_rank() == 0:
        alone = list(train(*load(options.tiny), options.steps))
        torch.testing.assert_close(torch.tensor(sharded), torch.tensor(alone), rtol=1e-4, atol=1e-4)
        print(f"All {options.steps} losses and accuracies on {mesh.size()} ranks match one process.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
