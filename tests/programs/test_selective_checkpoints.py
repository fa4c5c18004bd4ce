"""Selective activation checkpoints, which keep the results of the ATen ops that a policy picks."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ONE_OF_EACH_MECHANISM, R, S, agree, collectives, exhaustive_except, leaf, may_gather
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from meshfold import fuse, ops
from meshfold.tools import samples

aten = torch.ops.aten
POLICIES = {
    "attention": lambda op: op is aten._scaled_dot_product_flash_attention_for_cpu.default,
    "matmuls": lambda op: op in (aten.mm.default, aten.addmm.default, aten.bmm.default),
    "collectives": lambda op: op.namespace == "_c10d_functional",
    "everything": lambda op: True,
    "nothing": lambda op: False,
}


def checkpointed(function, saves, may_mutate=False, asked=None):
    """One process runs `function` as it is."""

    def policy(context, op, *args, **kwargs):
        if asked is not None:
            asked.add(op)
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy, may_mutate)
    on_mesh = partial(checkpoint, function, use_reentrant=False, context_fn=contexts)
    return lambda *args: (on_mesh if isinstance(args[0], DTensor) else function)(*args)


def block(x, weight, bias):
    query = F.linear(x, weight)[:, None]
    y = F.scaled_dot_product_attention(query, query.cos(), query.sin(), is_causal=True)[:, 0]
    y = F.conv1d(y.mT, weight[..., None].expand(-1, -1, 3), padding=1).mT.cumsum(1)
    labels = y.argmax(-1).flatten()
    return ops.linear_cross_entropy(y.flatten(0, 1), weight, labels, linear_bias=bias) + y[:, 1:].softmax(1).var()


@pytest.mark.parametrize("may_mutate", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_block_under_each_policy(ranks, policy, may_mutate):
    call = checkpointed(block, POLICIES[policy], may_mutate)
    agree(ranks, call, (leaf(1, 24, 4), S(1)), (leaf(4, 4), R), (leaf(4), R), metered=False)


@pytest.mark.parametrize("placement", [S(2), R], ids=["ring", "fold"])
def test_saved_attention_sends_nothing_again(ranks, placement):
    def call(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=True).sin()

    placed = (leaf(1, 1, 24, 4), placement), *((leaf(1, 1, 24, 4), S(2)) for _ in "kv")
    calls = call, *(checkpointed(call, POLICIES[name]) for name in ("attention", "nothing"))
    plain, saved, recomputed = (collectives(agree(ranks, each, *placed), "backward") for each in calls)
    assert plain == saved < recomputed


def test_a_write_to_a_saved_convolution_does_not_reach_the_recomputation(ranks):
    """The policy keeps a local tensor, whose version a write to the DTensor does not change."""
    asked = set()
    saves = checkpointed(
        lambda x, weight: F.conv1d(x, weight).mul_(2).sin(), lambda op: op is aten.convolution.default, asked=asked
    )
    agree(ranks, saves, (leaf(1, 2, 16), S(2)), (leaf(2, 2, 3), R))
    assert aten.convolution.default in asked


def test_a_fused_function(ranks):
    fused = fuse(lambda x, weight: (x @ weight).softmax(1))
    call = checkpointed(lambda x, weight: fused(x, weight).sin(), POLICIES["everything"])
    agree(ranks, call, (leaf(300, 128), S(0)), (leaf(128, 128), R), mesh=(2,), metered=False)


def test_a_window_on_plain_tensors():
    tensors = [leaf(1, 1, 300, 4) for _ in "qkv"]

    def call(*tensors):
        return ops.attention(*tensors, window=9).sin().sum()

    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    found = checkpoint(call, *tensors, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(found, tensors), torch.autograd.grad(call(*tensors), tensors))


# The others write to an argument, which one process refuses too if the policy has saved that.
_READERS = [name for name in samples.CALLS if not name.endswith(("_", "batch_norm", "instance_norm"))]


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(_READERS, *ONE_OF_EACH_MECHANISM))
def test_each_op_where_everything_is_saved(ranks, name):
    trial = samples.sample(name)[0].with_gradients()

    def region(*tensors):
        results = trial.function(*(x * 1 for x in tensors))
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda y: y.sin() if y.requires_grad else y, results)

    first, *others = trial.tensors
    placed = (first, S(first.ndim - 1)), *((x, R) for x in others)
    agree(ranks, checkpointed(region, POLICIES["everything"]), *placed, mesh=(2,), metered=False)
