"""Rows that are picked by a sharded index stay where they are for as long as nothing needs their order."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import R, S, Strided, fail_alike, leaf, may_gather, mostly_exhaustive, on
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.dtensor.deferred import permuted
from meshfold.ops.index import picked_rows
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute
from meshfold.tools.trial import Trial


@pytest.fixture
def ranks(_threads, monkeypatch):
    monkeypatch.setattr(picked_rows, "NOTABLE_BYTES", 0)
    monkeypatch.setattr(picked_rows, "_ROW_BYTES_FOR_EACH_RANK", 0)
    with meshfold.enabled(replicate_plain=True):
        yield _threads


def written(rows, w):
    hidden = rows @ w
    kept = hidden.sin()
    copied = rows * 2
    copied[1:4] += 1
    return kept, hidden.cumsum(0), copied.mul_(kept), copied[2:]


@torch.no_grad()
def written_to_a_piece(rows, w):
    first, second = rows.chunk(2, -1)
    first.clamp_(min=0)
    rows[0] = 5
    return rows * 1, first * 1, second * 2


def gradient_of_the_rows(rows, w):
    if not rows.requires_grad:
        return rows
    return torch.autograd.grad((rows @ w).sin().sum(), rows, create_graph=True)[0]


def by_place(rows):
    return torch.arange(len(rows), dtype=rows.dtype)[:, None]


ENDS = torch.tensor([5, 14], dtype=torch.int32)
USES = {
    "returned": lambda rows, w: rows,
    "row by row": lambda rows, w: F.silu(F.linear(rows, w, w[0])).float().double() * (rows @ w) + w[:1],
    "a narrow operand": lambda rows, w: rows * by_place(rows),
    "a wide operand": lambda rows, w: by_place(rows).expand_as(rows) - rows,
    "more dims": lambda rows, w: rows + w[:2, None, :],
    "a bias with rows": lambda rows, w: F.linear(rows, w, by_place(rows).expand_as(rows)),
    "pieces": lambda rows, w: [torch.mul(*rows.chunk(2, 1)), *rows.split(1, dim=-1), *rows.chunk(2)],
    "order matters": lambda rows, w: (rows.exp().cumsum(0), rows.T, rows.max(0).values, rows[3], rows.flatten()),
    "picked back": lambda rows, w: rows.tanh()[torch.arange(len(rows)).flip(0) - 2],
    "added back": lambda rows, w: torch.zeros_like(rows).index_add_(0, torch.arange(len(rows)) // 3, rows, alpha=2),
    "copied back": lambda rows, w: torch.empty_like(rows).index_copy_(0, torch.arange(len(rows)).roll(5), rows),
    "copied over": lambda rows, w: torch.zeros_like(rows).index_copy(0, torch.arange(len(rows)) // 3, rows.detach()),
    "added to itself": lambda rows, w: (other := rows * 2).index_add(0, torch.arange(len(rows)) // 3, other),
    "grouped": lambda rows, w: torch._grouped_mm(rows.float(), torch.stack([w, -w]).float(), ENDS).detach(),
    "written": written,
    "written to a piece": written_to_a_piece,
    "a gradient of its own": gradient_of_the_rows,
    "checkpointed": lambda rows, w: checkpoint(lambda rows: (rows @ w).sin(), rows, use_reentrant=False),
}


@may_gather
@pytest.mark.parametrize("use", mostly_exhaustive(USES, 3))
def test_any_use_sees_the_rows_in_their_places(ranks, use):
    def function(x, index, w):
        rows = x[index]
        assert permuted.shuffle_of(rows) or type(x) is torch.Tensor
        return USES[use](rows, w)

    trial = Trial(function, [leaf(12, 4), torch.randint(-12, 12, (14,)), leaf(4, 4)], order=2)
    assert not isinstance(trial.expected, Exception), trial.expected
    trial.check(ranks, (3,), [[S(0)], [S(0)], None])
    trial.check(ranks, (4,), [[Strided(0, 2)], [Strided(0, 2)], None])
    trial.check(ranks, (8,), [[S(0)], [S(0)], [S(1)]])
    trial.check(ranks, (2, 2), [[R, Strided(0, 2)], [S(0), S(0)], [S(0), R]])


def test_a_gradient_that_comes_replicated(ranks):
    x, index, gradient = leaf(12, 4), torch.randperm(12), leaf(12, 4).detach()

    def job(mesh):
        rows = (own := distribute(x, mesh, [S(0)]).detach().requires_grad_())[distribute(index, mesh, [S(0)])]
        of_rows, of_own = torch.autograd.grad(rows * 2, [rows, own], distribute(gradient, mesh, [R]))
        return of_rows.full_tensor(), of_own.full_tensor()[index]

    torch.testing.assert_close(on(ranks, (3,), job), [(gradient * 2, gradient * 2)] * 3)


def test_a_bad_index_raises_on_every_rank(ranks):
    fail_alike(ranks, IndexError, lambda x, index: x[index], (leaf(8, 4), S(0)), (torch.arange(9), S(0)))


@pytest.mark.parametrize("later", ["inference", "disabled", "local"])
def test_rows_are_sent_whatever_state_they_are_read_in(ranks, later):
    x, index = leaf(12, 4), torch.randperm(12)

    def pick(mesh):
        with torch.inference_mode(later == "inference"):
            return (own := distribute(x, mesh, [S(0)]).detach().requires_grad_())[distribute(index, mesh, [S(0)])], own

    def read(mesh):
        rows, own = made[mesh.get_local_rank()]
        if later == "disabled":
            (rows * by_place_on[mesh.get_local_rank()]).sum().backward()
            torch.testing.assert_close(own.grad.full_tensor(), index.argsort()[:, None].expand(12, 4).double())
        return rows.to_local() if later == "local" else (rows * 1).to_local()

    made, by_place_on = on(ranks, (3,), pick), on(ranks, (3,), lambda mesh: distribute(by_place(x), mesh, [S(0)]))
    if later == "disabled":
        meshfold.disable()
    torch.testing.assert_close(torch.cat(on(ranks, (3,), read)), x[index])


def test_a_compiled_function_gets_the_rows_in_their_places(gloo):
    x, index = torch.randn(600, 512), torch.randperm(600)

    def job(mesh):
        meshfold.enable(replicate_plain=True)
        doubled = torch.compile(lambda rows: rows + rows, backend="aot_eager")
        picks = [distribute(x, mesh, [S(0)])[distribute(index, mesh, [S(0)])] for _ in range(2)]
        assert all(map(permuted.shuffle_of, picks))
        return [doubled(rows).full_tensor() for rows in picks]

    torch.testing.assert_close(on(gloo, (2,), job), [[x[index] * 2] * 2] * 2)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("way", ["grouped_mm", "eager"])
def test_tokens_stay_on_their_rank_when_the_experts_are_replicated(ranks, way, batch):
    sizes = {"hidden_size": 256, "intermediate_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=4, num_hidden_layers=1, num_local_experts=2, **sizes)
    block = transformers.AutoModel.from_config(config, experts_implementation=way).layers[0].mlp
    x = torch.randn(batch, 2404 // batch, 256)

    def step(block, x):
        with Meter() as meter:
            (y := block(x.requires_grad_())).backward(x.detach())
            with torch.no_grad():
                again = block(x)
        return [y, again, x.grad, *(each.grad for each in block.parameters())], meter.sent

    def job(mesh):
        found, bytes_sent = step(copy.deepcopy(block), distribute(x, mesh, [S(1)]))
        return [each.full_tensor() if hasattr(each, "placements") else each for each in found], bytes_sent

    outcomes, (wanted, _) = on(ranks, (3,), job), step(block, x.clone())
    torch.testing.assert_close([found for found, _ in outcomes], [wanted] * 3, rtol=1e-3, atol=1e-4)
    shard_bytes = x.nbytes / 3  # sending each token to its place and back would take eight of these
    assert max(bytes_sent for _, bytes_sent in outcomes) < shard_bytes / 2
