"""Fine-tune distilgpt2 with its 50,257-word head sharded, and check every step against one process.

    meshfold run --ranks 3 --strict examples/train_lm.py

The script is ordinary PyTorch; `meshfold run` enables meshfold. It needs the extra `examples`.
"""

import codecs
import contextlib
import io

import gpt2
import torch
import torch.nn.functional as F
from common import all_ranks, check, parser, say, whole
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

LENGTH = 32


def text():
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return codecs.decode(this.s, "rot13")


def train(body, head, tokens, steps):
    """Yields the figures of each step. It is the same code with the head sharded or not."""
    optimizer = torch.optim.AdamW([{"params": body.parameters()}, {"params": head.parameters()}], lr=5e-5)
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)[:4]
    labels = rows[:, 1:].flatten()

    def predict():
        return head(body(rows).last_hidden_state)[:, :-1].flatten(0, 1)

    with torch.no_grad():
        teacher = (predict() / 2).softmax(-1)  # the model before training, softened
    for _ in range(steps):
        logits = predict()
        log_probs = logits.log_softmax(-1)
        distillation = F.kl_div(log_probs, teacher, reduction="batchmean")
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
        z_loss = logits.logsumexp(-1).square().mean()
        loss = (
            F.cross_entropy(logits, labels, label_smoothing=0.1) + 0.1 * distillation - 0.01 * entropy + 1e-4 * z_loss
        )
        optimizer.zero_grad()
        loss.backward()
        norms = [torch.nn.utils.clip_grad_norm_(part.parameters(), 1.0) for part in (body, head)]
        optimizer.step()
        yield {
            "loss": whole(loss),
            "accuracy": (whole(logits.topk(5).indices) == labels[:, None]).any(-1).float().mean(),
            "token log-probabilities": whole(log_probs.gather(-1, labels[:, None])),
            "gradient norms": torch.stack([whole(each) for each in norms]),
        }


def main(mesh, options):
    body, head, encode, _ = gpt2.load(options.tiny)
    parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
    steps = []
    for step in train(body, head, encode(text()), options.steps):
        steps.append(step)
        say(f"step {len(steps)}: loss {step['loss']:.4f}, top-5 accuracy {step['accuracy']:.1%}")

    if mesh.get_rank() == 0:
        body, head, encode, _ = gpt2.load(options.tiny)
        # In float32, one process's own gradient norms can be off by more than the tolerance.
        exact = train(body.double(), head.double(), encode(text()), options.steps)
        for sharded, alone in zip(steps, exact, strict=True):
            check(sharded, alone, tolerance=1e-3)
        say(f"All {options.steps} steps on {mesh.size()} ranks match one process.")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, default=4)
    options = arguments.parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
