"""A call at a new length gives what it gives with empty caches, and does not wait for DTensor to find a sharding."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import R, S, Strided, agree, fail_alike, leaf, may_gather, on
from torch.distributed.tensor import DTensor

import meshfold
from meshfold._torch import propagation
from meshfold.dtensor import keys
from meshfold.dtensor.dispatch import table
from meshfold.tools.shards import assemble, distribute, piece_of

# Each takes `x` as [2, length, 4], and a whole [length, 4].
CALLS = {
    "broadcast": lambda x, w: x * w + x[:1, :, :1],
    "promotion": lambda x, w: torch.where(x > 0, (x > 1).long(), w.float()) * 2.5,
    "permuted": lambda x, w: (x.permute(2, 0, 1).neg() + 1).clone(),
    "gaps": lambda x, w: x[..., ::2].exp() - x[..., 1:3],
    "expanded": lambda x, w: x[:, :, :1].expand(3, -1, -1, 5) / 2,
    "in place": lambda x, w: x.clone().mul_(w).add_(1),
    "squeezed": lambda x, w: x[:1].unsqueeze(-1).squeeze() * 2,
    "pieces": lambda x, w: x.split(2, -1)[1] * x.unbind(0)[1][:, :2],
    "stacked": lambda x, w: torch.stack([torch.stack([x, x.sin()]), torch.stack([x, x], 0)], -2),
    "heads": lambda x, w: x.view(2, -1, 2, 2).transpose(1, 2).contiguous(),
    "flattened": lambda x, w: x.reshape(-1, 4).sin().view(x.shape),
    "product": lambda x, w: torch.addmm(w[0], x[0], w[:2].repeat(2, 1)),
    "contraction": lambda x, w: x[0].T @ x[1],
    "batched": lambda x, w: torch.bmm(x, x.transpose(1, 2)),
    "mean": lambda x, w: x * x.pow(2).mean(-1, keepdim=True),
    "total": lambda x, w: x.sum((0, 1)),
    "shifted": lambda x, w: F.pad(x, (0, 0, 0, 1))[:, 1:],
    "attention": lambda x, w: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
}
LAYOUTS = [((2,), [S(1)]), ((3,), [S(1)]), ((4,), [S(1)]), ((2,), [Strided(1, 2)]), ((2,), [S(2)])]
LAYOUTS += [((2, 2), [S(0), S(1)]), ((2, 2), [S(1), S(1)]), ((2, 2), [R, S(1)])]


def arguments(length):
    x = torch.arange(8 * length, dtype=torch.float64).sin().view(2, length, 4)
    return x, x[0].cos()


def forget():
    keys.clear_caches()
    propagation.forget_shapes()


def observed(mesh, call, placements, length):
    x, w = arguments(length)
    x = distribute(x, mesh, placements).requires_grad_()
    result = call(x, distribute(w, mesh, [R] * mesh.ndim))
    gradients = torch.autograd.grad(result.square().sum(), x) if result.requires_grad else ()
    return [(piece_of(each, mesh), each.stride()) for each in (result, *gradients)]


def expected(call, length):
    x, w = arguments(length)
    result = call(x.requires_grad_(), w)
    return result, *(torch.autograd.grad(result.square().sum(), x) if result.requires_grad else ())


def check(call, length, with_history, with_none):
    """Both have what each rank has observed."""
    for n, whole in enumerate(expected(call, length)):
        torch.testing.assert_close(assemble([each[n][0] for each in with_history]), whole)
        for used, fresh in zip(with_history, with_none, strict=True):
            assert (used[n][0].layout, used[n][1]) == (fresh[n][0].layout, fresh[n][1])
            assert torch.equal(used[n][0].local, fresh[n][0].local)


@may_gather
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 8))])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_does_not_depend_on_the_lengths_before_it(ranks, name, seed):
    chance, call = random.Random(f"{name} {seed}"), CALLS[name]
    mesh, placements = chance.choice(LAYOUTS)
    # The short ones equal other sizes, or leave shards empty or of one element.
    lengths = chance.sample([*chance.sample(range(2, 10), 2), *chance.sample(range(10, 40), 2)], 4)
    found = on(ranks, mesh, lambda mesh: [observed(mesh, call, placements, length) for length in lengths])
    for n in 2, 3:
        on(ranks, mesh, lambda _: forget())
        fresh = on(ranks, mesh, lambda mesh, n=n: observed(mesh, call, placements, lengths[n]))
        check(call, lengths[n], [each[n] for each in found], fresh)


def layer(x, w):
    h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    h = F.linear(h * w, torch.eye(4, dtype=h.dtype)).view(2, -1, 2, 2).transpose(1, 2)
    turned = torch.cat([-h[..., 1:], h[..., :1]], -1), torch.stack(h.unbind(-1)[::-1], -1)
    h = F.scaled_dot_product_attention(h, *turned, is_causal=True)
    return x + F.silu(h.transpose(1, 2).flatten(2))


def test_ranks_agree_whatever_each_has_cached(gloo):
    lengths = [12, 13, 12, 16, 13]

    def job(mesh):
        found = []
        with meshfold.enabled(replicate_plain=True):
            for n, length in enumerate(lengths):
                if n % 2 == dist.get_rank():
                    forget()
                found.append(observed(mesh, layer, [S(1)], length))
        return found

    found = on(gloo, (2,), job)
    for n, length in enumerate(lengths):
        check(layer, length, [each[n] for each in found], [each[lengths.index(length)] for each in found])


def test_a_layer_never_asks_dtensor_about_a_new_length(ranks, monkeypatch):
    def steps(lengths):
        with meshfold.enabled(replicate_plain=True):
            on(ranks, (2,), lambda mesh: [observed(mesh, layer, [S(1)], length) for length in lengths])

    steps([20, 21])
    asked, rules = [], type(DTensor._op_dispatcher.sharding_propagator)
    stock = rules._propagate_tensor_meta_non_cached
    monkeypatch.setattr(rules, "_propagate_tensor_meta_non_cached", lambda *both: asked.append(both[1]) or stock(*both))
    steps([1022, 1023])
    assert not asked
    on(ranks, (2,), table.bypassed()(lambda mesh: distribute(torch.ones(1021, 2), mesh, [S(0)]).neg()))
    assert asked


@pytest.mark.parametrize("name", ["permuted", "gaps", "expanded", "stacked", "heads", "product", "mean"])
def test_results_have_the_strides_of_one_process(ranks, name):
    found = on(ranks, (2,), lambda mesh: observed(mesh, CALLS[name], [S(1)], 11))
    assert found[0][0][1] == expected(CALLS[name], 11)[0].stride()


def test_sizes_that_fitted_at_other_lengths_are_checked_again(ranks):
    agree(ranks, torch.add, (leaf(8, 3), S(0)), (leaf(8, 3), R))
    fail_alike(ranks, RuntimeError, torch.add, (leaf(8, 3), S(0)), (leaf(7, 3), R))
    agree(ranks, lambda x: x.view(-1, 2, 3), (leaf(8, 3), S(0)))
    fail_alike(ranks, RuntimeError, lambda x: x.view(-1, 2, 3), (leaf(9, 3), S(0)))
    agree(ranks, F.scaled_dot_product_attention, *[(leaf(1, 2, 8, 4), S(2))] * 3, (leaf(8, 8), R))
    fail_alike(ranks, RuntimeError, F.scaled_dot_product_attention, *[(leaf(1, 2, 8, 4), S(2))] * 3, (leaf(8, 9), R))


@pytest.mark.parametrize("length", [12, 13])
def test_a_flattened_shard_has_its_gradient_after_meshfold_is_off(_threads, length):
    def forward(mesh):
        x = distribute(torch.ones(2, length, 4), mesh, [S(1)]).requires_grad_()
        x.view(-1, 4)
        return x, (y := x.view(-1, 4)), torch.ones_like(y)

    with meshfold.enabled():
        made = on(_threads, (4,), forward)

    def backward(mesh):
        x, y, gradient = made[mesh.get_local_rank()]
        return piece_of(torch.autograd.grad(y, x, gradient)[0], mesh)

    torch.testing.assert_close(assemble(on(_threads, (4,), backward)), torch.ones(2, length, 4))
