"""Ranks compile graphs of their own, which must hold the same collectives although a rank may send or get nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, leaf, on
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from meshfold import ops
from meshfold.tools.shards import distribute


def causal(*tensors):
    return F.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)


def qkv(length, heads=2, shared=1, placement=S(2)):  # noqa: B008
    return [(leaf(1, count, length, 8, dtype=torch.float32), placement) for count in (heads, shared, shared)]


def two_shifts(x):
    """The last rank sends nothing in the backward of either, and the first nothing in the forward."""
    return torch.slice_copy(x, 1, 4).sin() * torch.slice_copy(x.cos(), 1, 4)


CASES = {
    "ring": lambda: (causal, *qkv(24)),
    "ring with an empty shard": lambda: (causal, *qkv(2, heads=1)),
    "heads": lambda: (causal, *qkv(4, 3, 3, S(1))),
    "window": lambda: (lambda *tensors: ops.attention(*tensors, causal=True, window=3), *qkv(24, heads=1)),
    "one-sided halo": lambda: (lambda x, w: F.conv1d(F.pad(x, (2, 0)), w), (leaf(1, 2, 9), S(2)), (leaf(2, 2, 3), R)),
    "shifts": lambda: (two_shifts, (leaf(2, 9), S(1))),
    "folds with an empty shard": lambda: (lambda x: x.cumsum(1).softmax(1), (leaf(2, 2), S(1))),
}
QUICK = {
    "aot_eager": {("ring", False), ("shifts", False), ("window", True)},
    "inductor": {("folds with an empty shard", False)},
}


def compiled(function, backend, is_checkpointed=False, fullgraph=True):
    """One process runs `function` as it is."""

    def region(*tensors):
        return function(*(x * 2 for x in tensors)).sin()

    def step(*tensors):
        return checkpoint(region, *tensors, use_reentrant=False) if is_checkpointed else region(*tensors)

    def call(*tensors):
        is_on_mesh = isinstance(tensors[0], DTensor)
        return (torch.compile(step, backend=backend, fullgraph=fullgraph) if is_on_mesh else region)(*tensors)

    return call


def each_case():
    for backend in ("aot_eager", "inductor"):
        for name in CASES:
            for is_checkpointed in (False, True):
                is_quick = (name, is_checkpointed) in QUICK[backend]
                yield pytest.param(name, backend, is_checkpointed, marks=[] if is_quick else [pytest.mark.exhaustive])


@pytest.mark.parametrize(("name", "backend", "is_checkpointed"), list(each_case()))
def test_ranks_that_send_or_get_nothing(gloo, name, backend, is_checkpointed):
    function, *placed = CASES[name]()
    agree(gloo, compiled(function, backend, is_checkpointed), *placed, mesh=(3,), metered=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_compiled_ring_does_not_keep_the_keys_of_other_ranks(gloo, is_checkpointed):
    tensors = [x.detach() for x, _ in qkv(400, heads=1)]

    def job(mesh):
        placed, sizes = [distribute(x, mesh, [S(2)]).requires_grad_() for x in tensors], {}

        def counted(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        call = compiled(causal, "aot_eager", is_checkpointed)
        call(*placed)
        with torch.autograd.graph.saved_tensors_hooks(counted, lambda x: x):
            call(*placed)
        return sum(sizes.values()) / placed[0].to_local().nbytes

    assert all(shards == 3 if is_checkpointed else 3 < shards < 8 for shards in on(gloo, (4,), job))


@pytest.mark.exhaustive
def test_ops_outside_the_hook_break_the_graph(gloo):
    documents = torch.arange(6)[None] // 4

    def call(x):
        return ops.attention(x, x, x, document_ids=documents).sum(-1) * ops.sample(x, top_k=1)

    agree(gloo, compiled(call, "aot_eager", fullgraph=False), (leaf(1, 1, 6, 4), S(2)), mesh=(2,), metered=False)
