"""Run each op's sample call on the pretend device, and print as JSON what went wrong or made the host wait."""

import json
import os
import re
import sys
import threading
import warnings
from collections import defaultdict
from functools import partial

import torch
from pretend_device import DEVICE, OnDevice, noting
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves

import meshfold
from meshfold._torch.dtensor import make_shard
from meshfold.tools import samples
from meshfold.tools.device_check.paths import never_resharding
from meshfold.tools.shards import distribute
from meshfold.tools.simulation import simulated_ranks

MORE_CALLS = {
    "a slice": "x[:, 1:4]",
    "the last column": "x[:, -1]",
    "an index tensor": "x[:, columns]",
    "a smoothed loss": "F.cross_entropy(x, labels, row.abs().detach(), label_smoothing=0.1)",
    "a soft loss": "F.cross_entropy(x, chances)",
    "a long topk": "torch.topk(x.repeat(1, 200) * 1, 2).values.detach()",
    "distinct samples": "torch.multinomial(certain + certain.roll(1, 1), 2).sort().values",
}
# These run the same code as another op, on more dims or with another formula.
VARIANTS = re.compile(r"fft\.\w+[2n]|.*3d|(adaptive_|conv_transpose|avg_pool|max_pool).*1d|[hvd]s(tack|plit)|rnn_relu")
_own = threading.local()


def pretend_mesh(mesh):
    """With the groups of a CPU mesh. A backend that is written in Python cannot have any of its own."""
    if not hasattr(_own, "mesh"):
        _own.mesh = DeviceMesh.from_group(mesh.get_group(), "cpu")
        _own.mesh._device_type, _own.mesh._hash = DEVICE.type, None
    return _own.mesh


def on_device(x, mesh, placement):
    spread = distribute(x, mesh, [placement])
    local = OnDevice(spread.to_local().clone())
    made = DTensor.from_local(local, pretend_mesh(mesh), [placement], shape=x.shape, stride=x.stride())
    return made.requires_grad_(x.requires_grad)


def noted(trial, placement, mesh):
    """The notes and the results of one call."""
    inputs = [on_device(x, mesh, Replicate() if n else placement) for n, x in enumerate(trial.tensors)]
    with noting() as notes:
        outputs = [x for x in tree_leaves(trial.function(*inputs)) if torch.is_tensor(x)]
        if live := [x for x in outputs if x.requires_grad]:
            wanted = [x for x in inputs if x.requires_grad]
            torch.autograd.grad(live, wanted, [*map(torch.ones_like, live)], allow_unused=True)
    if any(x.to_local().device != DEVICE for x in outputs):
        notes.add(("mix-up", "a result", ""))
    return notes, [x.detach().redistribute(placements=[Replicate()]).to_local().cpu() for x in outputs]


def findings(ranks, name, is_thorough):
    trial = samples.sample(name)[0].with_gradients()
    expected = [x for key, x in trial.expected.values.items() if key.startswith("result") and torch.is_tensor(x)]
    ndim = trial.tensors[0].ndim
    for placement in [*map(Shard, range(min(ndim, 3))), *([make_shard(ndim - 1, 2)] if is_thorough else [])]:
        outcomes = ranks.run((2,), partial(noted, trial, placement))
        if is_thorough or any(isinstance(outcome, tuple) and outcome[0] for outcome in outcomes):
            # A first call may wait, since a CUDA graph is captured after a warm-up.
            outcomes = ranks.run((2,), partial(noted, trial, placement))
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                yield "error", f"{placement}: {outcome!r}"[:300]
                continue
            yield from ((kind, f"{what} at {where}") for kind, what, where in outcome[0])
            pairs = zip(outcome[1], expected, strict=True)
            if not all(a.shape == b.shape and torch.allclose(a, b, equal_nan=True) for a, b in pairs):
                yield "wrong", str(placement)


def main(names, is_thorough):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    samples.CALLS.update(MORE_CALLS)
    found = defaultdict(lambda: defaultdict(set))
    with meshfold.enabled(), never_resharding(), simulated_ranks([(2,)]) as ranks:
        for name in names or [each for each in samples.CALLS if is_thorough or not VARIANTS.fullmatch(each)]:
            for kind, detail in findings(ranks, name, is_thorough):
                found[kind][name].add(detail)
    print(json.dumps(found, default=sorted, indent=1), flush=True)
    os._exit(0)  # PyTorch's threads for this backend would abort at exit


if __name__ == "__main__":
    main([each for each in sys.argv[1:] if each != "--thorough"], "--thorough" in sys.argv)
