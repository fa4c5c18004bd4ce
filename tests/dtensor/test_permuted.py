"""Rows that are picked by a sharded index stay where they are for as long as nothing needs their order."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import R, S, Strided, exhaustive_except, fail_alike, leaf, may_gather, on
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.dtensor.deferred import permuted
from meshfold.ops.index import picked_rows
from meshfold.tools import samples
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


def each_expert_by_itself(rows, w):
    pieces = rows.split([5, 0, 1, len(rows) - 6])
    return torch.cat([F.linear(piece, w * n).tanh() * 2 for n, piece in enumerate(pieces, 1)])


def written_through_views(rows, w):
    hidden = rows @ w
    early, left = hidden[2:9], hidden[:, :2]
    before = early * 2
    left.mul_(3)
    after = early * 2
    early[1:].add_(1)
    return before, after, hidden * 1, left * 1, early


def written_to_a_run(rows, w):
    hidden = rows @ w
    run = hidden[3:11]
    inner = run[1:5, 1:]
    run.mul_(2)
    return inner * 1, hidden * 1


def written_in_place(rows, w):
    hidden = (rows @ w).add_(rows).mul_(by_place(rows) * w[0, 0]).masked_fill_(by_place(rows) == 3, 0)
    hidden[:, 1:].sub_(w[0, 1:])
    return F.relu(hidden, inplace=True)


def put_back(rows, w):
    target = torch.zeros_like(rows)
    target[torch.arange(len(rows)).roll(5)] = rows
    return target, target.index_put((torch.arange(len(rows)) // 3,), rows, accumulate=True)


def computed_after_a_checkpoint(rows, w):
    return checkpoint(lambda rows: (rows @ w).sin(), rows, use_reentrant=False), rows.cumsum(0)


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
    "computed after a checkpoint": computed_after_a_checkpoint,
    "each expert by itself": each_expert_by_itself,
    "joined to others": lambda rows, w: torch.cat([rows[9:], w, rows, rows.chunk(2)[1].exp()]).sin(),
    "written through views": written_through_views,
    "written to a run": written_to_a_run,
    "written in place": written_in_place,
    "put back": put_back,
    "a few picked back": lambda rows, w: (rows[torch.tensor([3, -1])], rows.index_select(0, torch.tensor([2]))),
    "summed": lambda rows, w: (rows.sum(), rows.mean(0), rows - rows.mean(0, keepdim=True), rows.T @ rows),
    "views": lambda rows, w: (rows.view(-1, 2, 2).mT.flatten(1), rows[:, None].expand(-1, 3, -1) * 2, rows[:, 1]),
    "as many columns as rows": lambda rows, w: (lambda s: (s @ s, s * s[:, 0], s + s.T, s.tril()))(rows[:4]),
    "complex": lambda rows, w: (torch.fft.ihfft(rows), torch.fft.ifft(rows).conj().imag),
    "along the rows": lambda rows, w: [
        *(rows.flip(0), rows.roll(1, 0), rows.triu(), rows.diff(dim=0), F.pad(rows, (0, 0, 1, 0)), rows[::2]),
        *(rows.softmax(0), rows.sort(0).values, rows.argmax(0), rows.repeat(2, 1), rows.view(7, 8), rows.diagonal()),
        *(
            F.batch_norm(rows, None, None, training=True),
            F.scaled_dot_product_attention(rows, rows, rows, None, 0, True),
        ),
    ],
}
# `make test` runs what experts do, and one case for each way in which rows could be seen out of place.
MAIN_USES = {"row by row", "picked back", "added back", "copied back", "grouped", "each expert by itself"}
MAIN_USES |= {"order matters", "written in place", "written through views", "computed after a checkpoint"}


LAYOUTS = {
    "uneven": ((3,), [[S(0)], [S(0)], None]),
    "strided": ((4,), [[Strided(0, 2)], [Strided(0, 2)], None]),
    "empty shards": ((8,), [[S(0)], [S(0)], [S(1)]]),
    "two mesh dims": ((2, 2), [[R, Strided(0, 2)], [S(0), S(0)], [S(0), R]]),
}


@may_gather
@pytest.mark.parametrize("layout", exhaustive_except(LAYOUTS, "uneven", "strided"))
@pytest.mark.parametrize("use", exhaustive_except(USES, *MAIN_USES))
def test_any_use_sees_the_rows_in_their_places(ranks, use, layout):
    def function(x, index, w):
        rows = x[index]
        assert permuted.shuffle_of(rows) or type(x) is torch.Tensor
        return USES[use](rows, w)

    trial = Trial(function, [leaf(12, 4), torch.randint(-12, 12, (14,)), leaf(4, 4)], order=2)
    assert not isinstance(trial.expected, Exception), trial.expected
    trial.check(ranks, *LAYOUTS[layout])


def unsent_columns(x, index):
    """`x[index].T`, in memory of its own."""
    columns = torch.einsum("cr,r->rc", x[index], torch.ones(x.shape[1], dtype=x.dtype)).contiguous()
    assert permuted.shuffle_of(columns, 1) or type(x) is torch.Tensor
    return columns


@may_gather
@pytest.mark.parametrize("layout", exhaustive_except(LAYOUTS, "uneven"))
@pytest.mark.parametrize("use", exhaustive_except(USES, "written in place", "written through views"))
def test_any_use_sees_unsent_columns_in_their_places(ranks, use, layout):
    def function(x, index, w):
        return USES[use](unsent_columns(x, index), w)

    trial = Trial(function, [leaf(12, 14), torch.randint(-12, 12, (4,)), leaf(4, 4)], order=2)
    assert not isinstance(trial.expected, Exception), trial.expected
    trial.check(ranks, *LAYOUTS[layout])


@may_gather
@pytest.mark.parametrize("use", exhaustive_except(USES, "each expert by itself", "written through views"))
def test_any_use_in_inference_mode(ranks, use):
    @torch.inference_mode()
    def function(x, index, w):
        return USES[use](x[index], w)

    trial = Trial(function, [leaf(12, 4).detach(), torch.randint(-12, 12, (14,)), leaf(4, 4).detach()])
    assert not isinstance(trial.expected, Exception), trial.expected
    trial.check(ranks, *LAYOUTS["uneven"])


def with_bias(rows, bias, expert):
    return (rows * 2).add_(bias[expert]) * bias.index_select(0, expert) + F.embedding(expert, bias)


def by_experts(rows, w):
    return torch.cat([F.gelu(n * piece @ w) for n, piece in enumerate(rows.split([1500, 1, 0, 2595]), 1)])


ROW_WISE = {
    "reflected": lambda t, i, w, e: 1 - t[i],
    "a full slice": lambda t, i, w, e: t[i, :],
    "index_select": lambda t, i, w, e: t.index_select(0, i),
    "rms_norm": lambda t, i, w, e: F.rms_norm(t[i], (128,)),
    "layer_norm": lambda t, i, w, e: F.layer_norm(t[i, ...], (128,), w[0], w[1]),
    "einsum": lambda t, i, w, e: torch.einsum("ni,oi->no", t[i], w),
    "products": lambda t, i, w, e: torch.addmm(w[0], t[i].mm(w), w) / 128,
    "softmax": lambda t, i, w, e: t[i].softmax(-1).cumsum(1).flip(1),
    "normalize": lambda t, i, w, e: F.normalize(t[i]),
    "by hand": lambda t, i, w, e: (x := t[i]) * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt() - x.amax(1)[:, None],
    "where": lambda t, i, w, e: torch.where((x := t[i]) > 0, x, x**2).clamp(max=2).to("cpu", torch.float32),
    "chunk and cat": lambda t, i, w, e: torch.cat(t[i].chunk(2, -1)[::-1], -1),
    "interleaved": lambda t, i, w, e: torch.stack([(x := t[i])[:, ::2], x[..., 1::2].sigmoid()], -1).flatten(1),
    "heads": lambda t, i, w, e: t[i].view(-1, 4, 32).transpose(1, 2).softmax(1).reshape(-1, 128),
    "glu and pad": lambda t, i, w, e: F.pad(F.glu(t[i]), (0, 64)),
    "topk": lambda t, i, w, e: (x := t[i]).gather(1, x.topk(64).indices) + x.sort().values[:, :64],
    "columns": lambda t, i, w, e: t[i][:, torch.arange(128).flip(0)],
    "fused": lambda t, i, w, e: meshfold.ops.swiglu(meshfold.ops.rms_norm(t[i], w[0])[0]),
    "in place": lambda t, i, w, e: F.silu(t[i].mul_(2), inplace=True),
    "two picks": lambda t, i, w, e: t[i] + t.cos()[i],
    "a bias for each row": lambda t, i, w, e: with_bias(t[i], w[:4], e),
    "split and cat": lambda t, i, w, e: by_experts(t[i], w),
}
MAIN_ROW_WISE = {"reflected", "a full slice", "index_select", "rms_norm", "einsum", "interleaved"}
MAIN_ROW_WISE |= {"a bias for each row", "split and cat"}


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", exhaustive_except(ROW_WISE, *MAIN_ROW_WISE))
def test_rows_stay_on_their_rank_through_row_wise_calls(_threads, name, count):
    def function(t, i, inverse, w, expert):
        rows = ROW_WISE[name](t, i, w, expert)
        return rows.index_select(0, inverse) if name == "index_select" else rows[inverse]

    i, w = torch.randperm(4096), (torch.randn(128, 128) / 11).requires_grad_()
    trial = Trial(function, [leaf(4096, 128, dtype=torch.float32), i, i.argsort(), w, torch.randint(4, (4096,))])
    assert not isinstance(trial.expected, Exception), trial.expected
    with meshfold.enabled(replicate_plain=True, strict=True):
        seen = trial.check(_threads, (count,), [[S(0)], [S(0)], [S(0)], [R], [S(0)]], metered=True, slack=30)
    # Sending the rows once takes over 400 kB. The backward also sums the gradient of `w`, which has 66 kB.
    forward, backward = (
        max(sum(x.sent for x in each.traffic[phase]) for each in seen) for phase in ("forward", "backward")
    )
    assert forward < (100_000 if name == "split and cat" else 10_000 * count)
    assert backward < 250_000


def test_dropout_keeps_the_rows_and_drops_the_same_gradients(ranks):
    x, index = leaf(12, 4), torch.randperm(12)

    def job(mesh):
        own = distribute(x, mesh, [S(0)]).detach().requires_grad_()
        dropped = F.dropout(own[distribute(index, mesh, [S(0)])], 0.5)
        assert permuted.shuffle_of(dropped)
        dropped.sum().backward()
        return dropped.full_tensor(), own.grad.full_tensor()

    for dropped, gradient in on(ranks, (3,), job):
        assert set(gradient.flatten().tolist()) == {0, 2}
        torch.testing.assert_close(dropped, (x * gradient)[index])


@may_gather
@pytest.mark.parametrize("later", ["nothing", "the table", "the index", "the bias"])
def test_a_bias_keeps_the_values_that_it_was_picked_with(ranks, later):
    def function(x, index, table, expert):
        table, expert = table * 1, expert * 1
        rows, bias = x[index], table[expert]
        if later == "the index" and not table.requires_grad:
            expert.zero_()
        {"the table": table, "the bias": bias}.get(later, x * 1).mul_(2)
        return (rows * bias).sin(), bias.cumsum(0)

    table = leaf(3, 4).requires_grad_(later != "the index")
    trial = Trial(function, [leaf(12, 4), torch.randint(12, (14,)), table, torch.randint(-3, 3, (14,))], order=2)
    assert not isinstance(trial.expected, Exception), trial.expected
    trial.check(ranks, (3,), [[S(0)], [S(0)], None, [S(0)]])
    trial.check(ranks, (2, 2), [[R, Strided(0, 2)], [S(0), S(0)], [R, R], [S(0), R]])


def test_computing_is_reported_once_it_costs_more_than_the_pick_saved(_threads):
    x, index = torch.randn(2048, 128), torch.randperm(2048)

    def job(use, mesh):
        rows = distribute(x, mesh, [S(0)])[distribute(index, mesh, [S(0)])]
        return use(rows).full_tensor()

    def wide(rows):
        return torch.cat([rows, rows], 1)

    def asked_for(rows):
        return (rows := wide(rows)).redistribute(placements=rows.placements).flip(0)

    with meshfold.enabled(replicate_plain=True, strict=True):
        torch.testing.assert_close(on(_threads, (2,), partial(job, lambda rows: rows.flip(0)))[0], x[index].flip(0))
        torch.testing.assert_close(on(_threads, (2,), partial(job, asked_for))[0], wide(x[index]).flip(0))
        for error in _threads.run((2,), partial(job, lambda rows: wide(rows).flip(0))):
            assert isinstance(error, meshfold.GatherError)
            assert "flip needs the values of a deferred float32[2048, 256]" in str(error)
    with meshfold.enabled(replicate_plain=True), pytest.warns(meshfold.GatherWarning, match="cumsum needs the values"):
        found = on(_threads, (2,), partial(job, lambda rows: wide(rows).cumsum(0)))[0]
    torch.testing.assert_close(found, wide(x[index]).cumsum(0), rtol=1e-3, atol=1e-3)


def test_one_rank_may_print_unsent_rows_alone(ranks):
    x, index = torch.randn(12, 5), torch.randperm(12)

    def job(mesh):
        rows = distribute(x, mesh, [S(0)])[distribute(index, mesh, [S(0)])]
        return [repr(rows), str(rows), f"{rows}"] if mesh.get_rank() == 0 else [], rows.full_tensor()

    (texts, rows), _ = on(ranks, (2,), job)
    assert all("deferred float32[12, 5]" in text for text in texts) and torch.equal(rows, x[index])


@may_gather
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", samples.CALLS)
def test_the_sample_of_each_op_is_right_on_unsent_rows(ranks, name):
    """This shows an op that goes by the positions along a dim which its rule leaves free."""
    plain, _ = samples.sample(name)
    x, *others = plain.tensors
    trial = Trial(
        lambda x, index, *others: plain.function(x[index], *others), [x, torch.arange(len(x)).flip(0), *others]
    )
    trial.with_gradients().check(ranks, (2,), [[S(0)], [S(0)], *[None] * len(others)])


def test_a_leaf_gets_its_gradient_in_place(ranks):
    x, index = leaf(12, 4), torch.randperm(12)

    def job(mesh):
        rows = distribute(x, mesh, [S(0)])[distribute(index, mesh, [S(0)])].detach().requires_grad_()
        rows.square().sum().backward()
        assert not permuted.shuffle_of(rows.grad)
        return rows.grad.full_tensor()

    torch.testing.assert_close(on(ranks, (3,), job), [2 * x[index]] * 3)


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


@pytest.mark.parametrize("batch", exhaustive_except([1, 2], 2))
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
