"""Run a layer of experts on the pretend device as transformers does, and print as JSON where the host waited."""

import json
import os
import sys
import warnings
from functools import partial

import pretend_device
import torch
import torch.nn.functional as F
from host_waits import on_device
from torch.distributed.tensor import Replicate, Shard

import meshfold
from meshfold.tools.simulation import simulated_ranks

EXPERTS, PICKS, WIDTH = 8, 2, 256


class Notes(list):
    add = list.append


def layer(x, router, up, down, bias):
    x = x.flatten(0, 1)
    weights, picked = (x @ router).softmax(1).topk(PICKS)
    experts, order = picked.flatten().sort(stable=True)
    rows = x[order // PICKS]
    ends = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    rows = F.grouped_mm(F.silu(F.grouped_mm(rows, up, offs=ends)), down, offs=ends) + bias[experts]
    if rows.requires_grad:
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
    else:
        back = torch.empty_like(order)
        back[order] = torch.arange(len(order), device=order.device)
        rows = rows[back]
    return (rows.view(len(x), PICKS, WIDTH) * weights[..., None]).sum(1)


def step(tensors):
    output = layer(*tensors)
    return [output, *(torch.autograd.grad(output, tensors, output.detach()) if output.requires_grad else ())]


def noted(tensors, mesh):
    placed = [on_device(x, mesh, Replicate() if n else Shard(1)) for n, x in enumerate(tensors)]
    step(placed)  # A first call may wait, to make its constants.
    pretend_device._thread.notes = notes = Notes()
    found = step(placed)
    del pretend_device._thread.notes
    found = [x.detach().redistribute(placements=[Replicate()]).to_local().cpu() for x in found]
    torch.testing.assert_close(found, step(tensors), rtol=1e-3, atol=1e-3)
    return notes


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    found = {}
    with meshfold.enabled(replicate_plain=True), simulated_ranks([(2,)]) as ranks:
        for name, batch, trains in ("training", 1, True), ("a batch", 2, True), ("inference", 1, False):
            shapes = (WIDTH, EXPERTS), (EXPERTS, WIDTH, 16), (EXPERTS, 16, WIDTH), (EXPERTS, WIDTH)
            tensors = [torch.randn(batch, 601, WIDTH), *(torch.randn(shape) / 16 for shape in shapes)]
            outcomes = ranks.run((2,), partial(noted, [x.requires_grad_(trains) for x in tensors]))
            if error := next((each for each in outcomes if isinstance(each, BaseException)), None):
                raise error
            found[name] = [" ".join(note) for note in max(outcomes, key=len)]
    print(json.dumps(found, indent=1))
    sys.stdout.flush()
    os._exit(0)  # PyTorch's threads for this backend would abort at exit


if __name__ == "__main__":
    main()
