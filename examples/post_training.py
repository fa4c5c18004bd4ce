"""DPO, GRPO and distillation losses on a sharded vocabulary, as ordinary PyTorch under `meshfold.fuse`.

    meshfold run --ranks 3 --strict examples/post_training.py

No rank holds its logits. Each loss and its gradients are checked against one process.
"""

import os

import torch
import torch.nn.functional as F
from common import all_ranks, check, parser, say
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.profiler import profile

import meshfold


def dpo(hidden, head, tokens, reference):
    """The first half of the batch was preferred to the second. `reference` has each answer's log-probability."""
    log_p = F.linear(hidden, head).log_softmax(-1).gather(-1, tokens[..., None]).sum((1, 2))
    chosen, rejected = (log_p - reference).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def grpo(hidden, head, tokens, old_log_p, advantages):
    log_p = (F.linear(hidden, head) / 0.7).log_softmax(-1)
    ratio = (log_p.gather(-1, tokens[..., None])[..., 0] - old_log_p).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    entropy = -(log_p.exp() * log_p).sum(-1)
    return -(gain + 0.01 * entropy).mean()


def distillation(hidden, head, teacher_hidden, teacher_head):
    student = (F.linear(hidden, head) / 2).log_softmax(-1)
    teacher = (F.linear(teacher_hidden, teacher_head) / 2).log_softmax(-1)
    return F.kl_div(student, teacher, log_target=True, reduction="none").sum(-1).mean()


def step(loss, hidden, head, *others):
    """The loss and its gradients, and the most memory that they took at once."""
    hidden, head = hidden.detach().requires_grad_(), head.detach().requires_grad_()
    with profile(profile_memory=True) as profiled:
        (value := loss(hidden, head, *others)).backward()
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    return {"loss": value, "hidden": hidden.grad, "head": head.grad}, peak.item()


def main(mesh, options):
    torch.manual_seed(0)
    answers, length, features, words = (4, 16, 16, 2000) if options.tiny else (4, 512, 128, 32000)
    hidden, teacher_hidden = torch.randn(2, answers, length, features)
    head, teacher_head = torch.randn(2, words, features) / features**0.5
    tokens = torch.randint(words, (answers, length))
    old_log_p = F.linear(hidden, head).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    jobs = {
        dpo: (tokens, old_log_p.sum(1) + torch.randn(answers)),
        grpo: (tokens, old_log_p, torch.randn(answers, 1)),
        distillation: (teacher_hidden, teacher_head),
    }

    def placed(x):
        return distribute_tensor(x, mesh, [Shard(0) if x.shape == head.shape else Replicate()], src_data_rank=None)

    say(f"A rank's share of the logits would be {answers * length * words * 4 / mesh.size() / 1e6:.1f} MB.")
    for loss, others in jobs.items():
        sharded, peak = step(meshfold.fuse(loss), *map(placed, (hidden, head, *others)))
        alone, peak_alone = step(loss, hidden, head, *others)
        check(sharded, alone, tolerance=1e-3)
        memory = f"peak {peak / 1e6:6.1f} MB on a rank, {peak_alone / 1e6:6.1f} MB unfused in one process"
        say(f"{loss.__name__:13} loss {alone['loss'].item():7.4f}   {memory}")
    say(f"The losses and gradients on {mesh.size()} ranks match one process.")


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    options = parser(__doc__).parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
