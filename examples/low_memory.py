"""One training step of a pretrained model with and without `low_memory`, and what `explain` predicts for each.

    meshfold run examples/low_memory.py [--length 2048] [--checkpoints]

It downloads SmolLM2-135M-Instruct, and needs transformers. Times are CPU seconds, summed over the ranks.
"""

import argparse
import copy
import itertools
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import meshfold

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--length", type=int, default=2048)
parser.add_argument("--checkpoints", action="store_true")
options = parser.parse_args()


def step(model, ids):
    """The loss, the CPU seconds, and the bytes of the weights with the most that the allocator hands out besides."""
    model.zero_grad()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        started = time.process_time()
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        seconds = time.process_time() - started
    events = sorted((x.start_ns(), x.nbytes()) for x in profile.kineto_results.events() if x.name() == "[memory]")
    peak = sum(weight.nbytes for weight in model.parameters()) + max(itertools.accumulate(n for _, n in events))
    return loss.item(), torch.tensor(seconds), peak


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False).train()
if options.checkpoints:
    model.activation_checkpointing_enable()
ids = torch.randint(model.config.vocab_size, (1, options.length), generator=torch.Generator().manual_seed(0))
without_data = copy.deepcopy(model).to("meta")
without_data.tie_weights()

step(meshfold.shard_input(model, mesh), ids[:, :32])  # The first step makes plans and kernels.
for low_memory in (False, True):
    meshfold.shard_input(model, mesh, low_memory=low_memory)
    loss, seconds, peak = step(model, ids)
    dist.all_reduce(seconds)
    if dist.get_rank() == 0:
        print(f"low_memory={low_memory}: loss {loss:.5f}, peak {peak / 1e9:.3f} GB, {seconds:.1f} s", flush=True)

is_first = dist.get_rank() == 0
dist.destroy_process_group()
if is_first:
    with meshfold.imagined_mesh(mesh.shape, "cpu") as imagined:
        for low_memory in (False, True):
            meshfold.shard_input(without_data, imagined, low_memory=low_memory)
            meshfold.explain(without_data, input_ids=ids.to("meta"), labels=ids.to("meta"))
