"""Masks and scores inside `shard_input` give one process's values, and are not stored."""

import copy
import math
import random
import warnings

import formula_cases as cases
import pytest
import torch
import torch.nn.functional as F
from formula_cases import Running, documents
from support import S, exhaustive_except, on
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.dtensor.deferred import base
from meshfold.dtensor.deferred.formulas import bounds, storing, views
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.model import constants
from meshfold.ops.formulas.masks import FormulaMask
from meshfold.ops.sdpa import tiles
from meshfold.ops.sdpa.masks import survey
from meshfold.ops.sdpa.masks.base import Kind
from meshfold.tools.meter import Meter

LENGTH = 37


@pytest.fixture
def small(monkeypatch):
    """Tiny masks count as large, and are stored in several blocks."""
    monkeypatch.setattr(views, "LONG", 16)
    monkeypatch.setattr(constants, "SMALL_BYTES", 1000)
    monkeypatch.setattr(storing, "BLOCK", 500)


@pytest.fixture
def never_stored(monkeypatch, small):
    monkeypatch.setattr(base, "NOTABLE_BYTES", 0)
    with meshfold.enabled(strict=True):
        yield


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def sharded(ranks, function, args, dims, mesh=(3,), finish=lambda result, args: whole(result)):
    def job(mesh):
        own = [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
        return finish(meshfold.shard_input(Running(function), mesh, dims)(*own), own)

    return on(ranks, mesh, job)


def with_gradients(result, args):
    result = whole(result)
    learned = [x for x in args if x.requires_grad]
    result.sin().sum().backward()
    return result, [torch.zeros_like(x) if x.grad is None else x.grad for x in learned]


def attention_inputs(length=LENGTH, dtype=torch.float64):
    q, k, v = (torch.randn(2, heads, length, 4, dtype=dtype, requires_grad=True) for heads in (4, 2, 2))
    return q, k, v, documents(length), torch.randn(9, 4, dtype=dtype, requires_grad=True)


def agree(ranks, function, args, dims=None, mesh=(3,), **tolerance):
    wanted = with_gradients(function(*args), args)
    for found in sharded(ranks, function, args, dims or {0: 2, 1: 2, 2: 2}, mesh, with_gradients):
        torch.testing.assert_close(found, wanted, **tolerance)


def check_bounds(mask, wanted, size):
    found = bounds.of_squares(Formula.of(mask).expression.viewed(views.widened(mask.shape, 4)), size)
    wanted = wanted[(None,) * (4 - wanted.ndim)]
    low, high = (x.repeat_interleave(size, 2).repeat_interleave(size, 3) for x in _on_grid(found, wanted, size))
    height, width = wanted.shape[2:]
    assert not ((low[..., :height, :width] > wanted) | (high[..., :height, :width] < wanted)).any()


def _on_grid(found, like, size):
    return (x.expand(-1, -1, *(math.ceil(n / size) for n in like.shape[2:])) for x in found)


@pytest.mark.parametrize("dims", [{}, {0: 1}], ids=["plain", "sharded"])
@pytest.mark.parametrize("make", cases.MASKS)
def test_a_mask_is_recorded_exactly(ranks, never_stored, make, dims):
    wanted = make(ids := documents(LENGTH))
    dims = {} if make is cases.mapped else dims  # Its own index would gather the ids, which `strict` refuses here.

    def model(ids):
        mask = make(ids)
        assert Formula.of(mask)
        check_bounds(mask, wanted, 5)
        return mask

    for found in sharded(ranks, model, [ids], dims):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def _random_steps(seed, ids):
    """Steps, views and writes on a few masks. Every tensor is returned, so that a write must show in its aliases."""
    chance, (rows, columns) = random.Random(seed), cases.grid(ids)
    made = [rows - columns, ids[:, None, :, None] * ids[:, None, None, :], (rows + 2 * columns).double() / 7]

    def box(x):
        return (..., *(slice(start := chance.randrange(9), start + 20) for _ in range(2)))

    steps = [
        lambda x, y: x + y,
        lambda x, y: x * y % 5,
        lambda x, y: (x == y).long() - (x > 3).long(),
        lambda x, y: torch.where(x < y, x, y.abs()),
        lambda x, y: (x * 9).long().to(torch.int8).long() // 3,
        lambda x, y: x.clamp(-3, 5).maximum(y).double().log().nan_to_num(1, 2, 3),
        lambda x, y: torch.logical_xor(x, y).long(),
        lambda x, y: x.mT,
        lambda x, y: x.flip(-1).tril(2),
        lambda x, y: F.pad(x[..., 3:, :-2], (2, 0, 0, 3), value=4),
        lambda x, y: torch.cat([x[..., 20:, :], x[..., :20, :]], -2),
        lambda x, y: x[-1:].repeat(2, 1, 1, 1),
        lambda x, y: x[0, 0][None, None],
        lambda x, y: x.flatten(2).roll(1, -1).view(x.shape),
        lambda x, y: x.cumsum(-1),
        lambda x, y: x.neg_(),
        lambda x, y: (x[box(x)].fill_(3), x)[1],
        lambda x, y: (x[0].mT[box(x)].copy_(y[0][box(y)].clone()), x)[1],
        lambda x, y: (x[..., ::2].zero_(), x)[1],
        lambda x, y: (x.diagonal(0, -2, -1).fill_(1), x)[1],
    ]
    for _ in range(8):
        made.append(chance.choice(steps)(chance.choice(made), chance.choice(made)))
    return made


@pytest.mark.parametrize("seed", exhaustive_except(range(150), *range(12)))
def test_random_steps_views_and_writes(ranks, small, seed):
    wanted = _random_steps(seed, ids := documents(LENGTH))

    def model(ids):
        made = _random_steps(seed, ids)
        for x, values in zip(made, wanted, strict=True):
            if Formula.of(x):
                check_bounds(x, values, 4)
        return made

    for found in sharded(ranks, model, [ids], {0: 1} if seed % 2 else {}, (2,), lambda made, _: [*map(whole, made)]):
        torch.testing.assert_close(found, wanted)


def test_a_later_write_to_a_leaf_does_not_show(ranks, never_stored):
    def model(ids):
        mask = ids[:, :, None] == ids[:, None, :]
        ids.zero_()
        return mask

    ids = documents(LENGTH)
    assert torch.equal(sharded(ranks, model, [ids], {})[0], model(ids.clone()))


def test_reductions_store_nothing(ranks, never_stored):
    def model(ids):
        mask, bias = cases.packed(ids).repeat(1, 3, 1, 1), cases.alibi(ids).clamp(min=-9)
        counts = mask.sum(), mask.sum(-2), mask.count_nonzero((0, 3)), bias.mean(-1), bias.sum((1, 2), keepdim=True)
        tests = mask.all(), mask.any(-1), (~mask).all(2, keepdim=True), bias.amin(-1), bias.max(), mask[0, 0, -1] + 0
        return *counts, *tests, mask.int().argmax(-1), torch.tensor(torch.equal(mask, mask.mT))

    ids = documents(150)
    for found in sharded(ranks, model, [ids], {}, finish=lambda made, _: tuple(map(whole, made))):
        torch.testing.assert_close(found, model(ids))


@pytest.mark.parametrize("make", exhaustive_except([cases.padded, cases.packed, cases.windowed], cases.packed))
def test_few_squares_of_a_million_tokens_are_mixed(ranks, make):
    def model(ids):
        mask = cases.as_floats(make(ids))
        return FormulaMask(Formula.of(mask).expression, mask.shape, mask.device).classify(2048)

    kinds = sharded(ranks, model, [documents(1 << 20)], {}, (1,))[0]
    assert kinds.shape[1:] == (512, 512)
    assert (kinds == Kind.MIXED).sum((1, 2)).max() < 5 * 512


@pytest.mark.parametrize("make", exhaustive_except(cases.MASKS, cases.packed, cases.alibi, cases.expanded))
def test_fused_attention_reads_a_mask(ranks, make):
    def model(q, k, v, ids, table):
        return F.scaled_dot_product_attention(q, cases.repeated(k), cases.repeated(v), make(ids))

    with meshfold.enabled(strict=True):
        agree(ranks, model, attention_inputs(400))


@pytest.mark.parametrize("attend", cases.ATTENTIONS)
def test_eager_attention_stores_nothing(ranks, never_stored, attend):
    agree(ranks, attend, attention_inputs())


@pytest.mark.parametrize("attend", exhaustive_except(cases.ATTENTIONS, cases.plain))
def test_eager_attention_skips_tiles(ranks, attend):
    with meshfold.enabled(strict=True):
        agree(ranks, attend, attention_inputs(400), {0: 2, 1: 2, 2: 2, 3: 1}, (2,))


@pytest.mark.parametrize("length", [LENGTH, 300])
def test_a_query_that_sees_no_key_gets_nan_from_an_eager_softmax(ranks, never_stored, length):
    def attend(q, k, v, ids, table):
        scores, hidden = q @ cases.repeated(k).mT, ~cases.padded(ids)
        filled, added = scores.masked_fill(hidden, -math.inf), scores + torch.where(hidden, -math.inf, 0)
        return torch.cat([x.softmax(-1) @ cases.repeated(v) for x in (filled, added)], -1)

    wanted = attend(*(args := attention_inputs(length)))
    assert 0 < wanted.isnan().sum() < wanted.numel()
    for found in sharded(ranks, attend, args, {0: 2, 1: 2, 2: 2}):
        torch.testing.assert_close(found, wanted, equal_nan=True)


def test_memory_grows_with_the_length(ranks, monkeypatch):
    for module in (survey, tiles):  # Otherwise the tiles themselves would still grow at these lengths.
        monkeypatch.setattr(module, "_ELEMENTS", (1 << 16, 1 << 16))

    def peak(length):
        def job(mesh):
            own = [x.detach().requires_grad_(x.requires_grad) for x in args]
            with Meter() as meter:
                meshfold.shard_input(Running(cases.plain), mesh, {0: 2, 1: 2, 2: 2})(*own).sum().backward()
            return meter.peak_bytes

        args = attention_inputs(length)
        return max(on(ranks, (2,), job))

    assert peak(1600) < 2.2 * peak(800)


def _weights(q, k, ids):
    return (q @ cases.repeated(k).mT + cases.as_floats(cases.packed(ids))).softmax(-1)


class _Weighing(torch.nn.Linear):
    """It returns its weights, as many layers do whether or not they are wanted."""

    def forward(self, x, attends):
        weights = (F.linear(x, self.weight, self.bias) @ x.mT).softmax(-1)
        return weights @ x if attends else None, weights


class _Stack(torch.nn.Sequential):
    def forward(self, x):
        x = self[0](x, attends=True)[0]
        return self[1](x, attends=False)[1] @ x


def test_fsdp_does_not_store_the_weights_that_a_layer_returns(gloo):
    def step(model):
        model(x).sin().sum().backward()
        return [whole(each.grad) for each in model.parameters()]

    def job(mesh):
        model = copy.deepcopy(alone)
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        with meshfold.enabled(strict=True):
            return step(meshfold.shard_input(model, mesh))

    alone, x = _Stack(_Weighing(4, 4), _Weighing(4, 4)).double(), torch.randn(1, 600, 4, dtype=torch.float64)
    for found in on(gloo, (2,), job):
        torch.testing.assert_close(found, step(copy.deepcopy(alone)))


def test_returned_weights_have_their_gradient(ranks, small):
    def model(q, k, v, ids, table):
        weights = _weights(q, k, ids)
        return weights @ cases.repeated(v), weights

    def finish(made, args):
        assert not Formula.of(made[1])
        return [*map(whole, (*made, *torch.autograd.grad(whole(made[0]).sin().sum(), [made[1], *args[:3]])))]

    args = attention_inputs()
    for found in sharded(ranks, model, args, {0: 2, 1: 2, 2: 2}, finish=finish):
        torch.testing.assert_close(found, finish(model(*args), args))


def test_weights_that_the_model_keeps_have_their_gradient(ranks, small):
    def model(q, k, v, ids, table):
        weights = _weights(q, k, ids)
        return weights @ cases.repeated(v), weights.mean(1), lambda: weights

    def finish(made, args):
        return [*map(whole, (made[1], *torch.autograd.grad(whole(made[0]).sin().sum(), made[2]())))]

    def without_mean(*args):
        result, mean, weights = model(*args)
        return result, mean.detach(), weights

    args = attention_inputs()
    for function in (model, without_mean):
        for found in sharded(ranks, function, args, {0: 2, 1: 2, 2: 2}, finish=finish):
            torch.testing.assert_close(found, finish(model(*args), args))


@pytest.mark.parametrize(("fill", "divisor"), [(-1e6, 1), (-1e8, 32)])
def test_a_query_that_a_moderate_fill_hides_all_keys_from(ranks, fill, divisor):
    def model(q, k, v, ids, table):
        scores = (q @ cases.repeated(k).mT).masked_fill(~cases.padded(ids), fill) / divisor
        return scores.softmax(-1) @ cases.repeated(v)

    agree(ranks, model, attention_inputs(300, torch.float32), atol=1e-4, rtol=1e-4)


def test_a_formula_says_where_to_write_to_sharded_scores(ranks, small):
    def model(q, k, v, ids, table):
        scores = (q @ cases.repeated(k).mT).cumsum(-1)
        scores[~cases.causal(ids).expand_as(scores)] = -math.inf
        return scores.softmax(-1) @ cases.repeated(v)

    agree(ranks, model, attention_inputs())


def test_a_hook_or_a_custom_function_on_scores_runs(ranks, small):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def model(q, k, v, ids, table):
        weights = _weights(q, k, ids)
        first = weights @ cases.repeated(v)
        weights.register_hook(lambda gradient: 2 * gradient)
        return first + Reversed.apply(q @ cases.repeated(k).mT).softmax(-1) @ cases.repeated(v)

    agree(ranks, model, attention_inputs())


def _attention_with_hook(on_which, is_fused, is_late):
    def model(q, k, v, ids, table):
        rows, columns = cases.grid(ids)
        distances = (rows - columns) * table[0, 0]
        made = {"keys": cases.repeated(k), "values": cases.repeated(v), "step": distances, "bias": distances.sin()}
        if not is_late:
            made[on_which].register_hook(lambda gradient: 2 * gradient)
            made["bias"] = made["bias"] if on_which == "bias" else distances.sin()
        if is_fused:
            result = F.scaled_dot_product_attention(q, made["keys"], made["values"], made["bias"])
        else:
            result = (q @ made["keys"].mT + made["bias"]).softmax(-1) @ made["values"]
        if is_late:
            made[on_which].register_hook(lambda gradient: 2 * gradient)
        return result

    return model


@pytest.mark.parametrize("on_which", ["keys", "values", "step", "bias"])
def test_a_hook_on_an_operand_of_attention_runs_or_is_refused(ranks, small, on_which):
    for is_fused, is_late in (False, False), (False, True), (True, False):
        agree(ranks, _attention_with_hook(on_which, is_fused, is_late), attention_inputs())
    model = _attention_with_hook(on_which, is_fused=True, is_late=True)
    args = attention_inputs()
    errors = ranks.run((3,), lambda mesh: meshfold.shard_input(Running(model), mesh, {0: 2, 1: 2, 2: 2})(*args))
    assert all(isinstance(each, RuntimeError) and "must come before" in str(each) for each in errors), errors


def test_a_late_hook_on_what_a_formula_was_made_from_runs(ranks, small):
    def model(q, k, v, ids, table):
        rows, columns = cases.grid(ids)
        k, slope, dropped = k.sin(), table[0, 0].sin(), table[0, 1].sin()
        bias = ((rows - columns) * dropped.cos()).copy_((rows - columns) * slope)
        result = F.scaled_dot_product_attention(q, cases.repeated(k), cases.repeated(v), bias)
        for each in k, slope, dropped:
            each.register_hook(lambda gradient: None if gradient is None else 2 * gradient)
        return result

    agree(ranks, model, attention_inputs())


def test_returned_weights_show_the_dropout_that_was_used(ranks, never_stored):
    def model(q, k, v, ids, table):
        weights = F.dropout(_weights(q, k, ids), 0.25)
        return weights @ cases.repeated(v), weights

    args = attention_inputs()
    result, weights = sharded(ranks, model, args, {0: 2, 1: 2, 2: 2}, finish=lambda made, _: [*map(whole, made)])[0]
    usual = _weights(args[0], args[1], args[3])
    torch.testing.assert_close(result, weights @ cases.repeated(args[2]))
    torch.testing.assert_close(weights, usual * (weights != 0) / 0.75)
    assert 0.2 < (weights[usual > 0] == 0).double().mean() < 0.3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_defers_alike_although_its_mask_was_stored_later(ranks, small, reentrant):
    def layer(q, k, v, mask, bias):
        scores = torch.tanh(q @ cases.repeated(k).mT) + bias + cases.as_floats(mask)
        assert not isinstance(q, DTensor) or (Formula.of(mask) and Formula.of(scores))
        return scores.softmax(-1) @ cases.repeated(v)

    def model(q, k, v, ids, table):
        mask, bias = cases.packed(ids), cases.learned_bias(ids, table)
        for _ in range(2):
            q = checkpoint(layer, q, k, v, mask, bias, use_reentrant=reentrant) * mask.cumsum(-2)[..., :1].sqrt()
        return q

    agree(ranks, model, attention_inputs())


def test_an_encoder_checks_its_padding_without_gathering_the_input(ranks):
    layer = torch.nn.TransformerEncoderLayer(512, 2, 8, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 300, 512)

    @torch.no_grad()
    def model(x, padding):
        return encoder(x, src_key_padding_mask=padding) * ~padding[..., None]

    args = x, torch.arange(300) >= torch.tensor([[300], [200]])
    wanted = model(*args)
    with meshfold.enabled(strict=True):
        torch.testing.assert_close(sharded(ranks, model, args, {0: 1}, (2,))[0], wanted, atol=1e-4, rtol=1e-4)


def test_autocast_and_inference_mode(ranks, never_stored):
    def model(q, k, v, ids):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            scores = q @ cases.repeated(k).mT + torch.where(cases.packed(ids), 0, -math.inf)
            return scores.softmax(-1) @ cases.repeated(v)

    args = [x.detach() for x in attention_inputs(dtype=torch.float32)[:4]]
    found = sharded(ranks, model, args, {0: 2, 1: 2, 2: 2})[0]
    torch.testing.assert_close(found, model(*args), atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    "repeat",
    [
        cases.repeated,
        lambda x: x.repeat_interleave(2, dim=1),
        lambda x: x.unsqueeze(2).repeat(1, 1, 2, 1, 1).flatten(1, 2),
        lambda x: x.unsqueeze(2).expand(-1, -1, 2, -1, -1).contiguous().view(2, 4, -1, 4),
    ],
)
def test_repeated_keys_travel_once(ranks, repeat):
    args = attention_inputs()

    def sent(repeat, **options):
        def model(q, k, v, ids, table):
            with Meter() as meter:
                F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True, **options)
            return torch.tensor(meter.sent)

        return sum(sharded(ranks, model, args, {0: 2, 1: 2, 2: 2}, (2,)))

    assert sent(repeat) == sent(lambda x: x, enable_gqa=True)
    agree(ranks, lambda q, k, v, *_: q * repeat(k).cumsum(2) + repeat(v)[:, [3, 0, 1, 2]], args)


def test_a_mask_meets_scores_on_a_larger_mesh(gloo):
    def job(_):
        """The heads are sharded too, as in tensor parallelism."""
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("sequence", "heads"))
        own = [distribute_tensor(x.detach(), mesh, [S(2), S(1)], src_data_rank=None) for x in args[:3]]
        with meshfold.enabled(strict=True):
            found = meshfold.shard_input(Running(cases.capped), mesh["sequence"], {})(*own, *args[3:])
            torch.testing.assert_close(found.full_tensor(), cases.capped(*args))

    args = attention_inputs(400)
    on(gloo, (4,), job)


def test_a_mask_of_meta_tensors_counts_as_causal_if_it_orders_places(ranks):
    def model(q, k, v, ids, table):
        masks = cases.packed(ids), cases.expanded(ids)
        kinds = [FormulaMask(Formula.of(x).expression, x.shape, x.device).classify(1 << 15) for x in masks]
        assert [each.unique().tolist() for each in kinds] == [[Kind.CAUSAL], [Kind.FULL]]
        return cases.plain(q, k, v, ids, table)

    with torch.device("meta"):
        args = [*(torch.empty(2, heads, 1 << 17, 4).double() for heads in (4, 2, 2)), torch.empty(2, 1 << 17).long()]
    with meshfold.enabled(strict=True):
        shapes = sharded(ranks, model, [*args, args[3]], {0: 2, 1: 2, 2: 2}, (2,), lambda x, _: x.to_local().shape)
    assert shapes[0] == (2, 4, 1 << 16, 4)


def test_a_chunked_recurrence_is_left_alone(ranks, never_stored):
    def model(x):
        with Meter() as meter:
            pairs = x[..., 0, None].expand(-1, -1, -1, LENGTH).masked_fill(torch.ones(LENGTH, LENGTH).tril() == 0, 0)
            result = (x @ x.mT * pairs.cumsum(-2)) @ x
        assert not meter.sent
        return result

    agree(ranks, model, [torch.randn(2, 6, LENGTH, 4, dtype=torch.float64, requires_grad=True)], {0: 1})


def test_an_expanded_formula_is_stored_as_a_view(ranks, small):
    def model(q, k, v, ids, table):
        rows, columns = cases.grid(ids)
        return q.gather(-1, (rows - columns).clamp(0, 3).expand(2, 4, -1, -1)) * cases.causal(ids).expand(2, 4, -1, -1)

    def strides(ids):
        return torch.tensor(Formula.of(cases.causal(ids).expand(2, 4, -1, -1)).stored().to_local().stride())

    agree(ranks, model, attention_inputs())
    assert sharded(ranks, strides, [documents(LENGTH)], {})[0].tolist() == [0, 0, LENGTH, 1]


def test_a_miss_is_reported_with_its_op(ranks):
    def model(ids):
        return cases.packed(ids).cumsum(-1)

    ids = documents(800)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(sharded(ranks, model, [ids], {}, (2,))[0], model(ids))
    assert any("cumsum needs the values of a deferred bool[2, 1, 800, 800]" in str(each.message) for each in caught)
    with meshfold.enabled(strict=True), pytest.raises(meshfold.GatherError, match="cumsum"):
        sharded(ranks, model, [ids], {}, (2,))


def test_ranks_with_different_masks_all_raise(ranks, small):
    args = attention_inputs()

    def job(mesh):
        def model(q, k, v, ids, table):
            return cases.capped(q, k, v, ids // (1 + mesh.get_local_rank()), table)

        return whole(meshfold.shard_input(Running(model), mesh, {0: 2, 1: 2, 2: 2})(*args))

    assert all(isinstance(each, ValueError) for each in ranks.run((2,), job))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x - x,
        lambda x: x & x[..., 1:],
        lambda x: x.sum(7),
        lambda x: x.view(3, -1),
        lambda x: x.add_(0.5),
        lambda x: torch.ones(3)[x.long() * 3],
    ],
)
def test_a_wrong_call_gets_pytorchs_error(ranks, small, wrong):
    ids = documents(LENGTH)
    with pytest.raises((RuntimeError, IndexError)) as alone:
        wrong(cases.packed(ids))
    with pytest.raises(alone.type):
        sharded(ranks, lambda ids: wrong(cases.packed(ids)), [ids], {})
