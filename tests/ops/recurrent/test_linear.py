"""The linear recurrences, against their definitions step by step."""

import pytest
import recurrences
import torch
from recurrences import documents, operands
from support import R, S, Strided, agree, collectives, exhaustive_except, may_gather, placements_of, sent
from torch.distributed.tensor import DTensor

from meshfold import ops
from meshfold.ops.recurrent import chunks

KINDS = ["delta", "delta_by_channel", "mamba2", "mamba"]


def against_steps(name, *keywords, **options):
    """One process takes the steps, and a mesh runs the op."""

    def function(*tensors):
        run = getattr(ops if any(isinstance(x, DTensor) for x in tensors) else recurrences, name)
        return run(*tensors[:5], **dict(zip(keywords, tensors[5:], strict=True)), **options)

    return function


def along(tensors, placement=S(1), mesh_dims=1):  # noqa: B008
    """`A` has no dim of steps."""
    return [(x, placement if x.ndim > 2 else [R] * mesh_dims) for x in tensors]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(chunks, "_ON_HOST", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_plain_tensors_in_several_chunks_and_blocks(kind, small_blocks):
    name, tensors, state = operands(kind, 70)
    options = {"initial_state": state, "document_ids": documents(70), "return_state": True}
    options |= {"normalize": True, "scale": 0.3} if name == "gated_delta_rule" else {}
    found = []
    for module in (ops, recurrences):
        results = getattr(module, name)(*tensors, **options)
        found.append((results, torch.autograd.grad(sum(x.sin().sum() for x in results), [*tensors, state])))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("length", exhaustive_except([1, 5, 8, 14, 270], 5))
@pytest.mark.parametrize("kind", KINDS)
def test_sharded_steps_with_a_state_and_documents(ranks, kind, length):
    name, tensors, state = operands(kind, length)
    function = against_steps(name, "initial_state", "document_ids", return_state=True)
    seen = agree(ranks, function, *along(tensors), (state, R), (documents(length), S(1)), order=1 + (length < 9))
    assert placements_of(seen) == (S(1),)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_sends_one_map_each_way_whatever_the_length(ranks, kind):
    seen = []
    for length in (7, 31):
        name, tensors, _ = operands(kind, length, heads=3, groups=1)
        placed = [(x.detach() if x.ndim < 3 else x, each) for x, each in along(tensors)]
        seen.append(agree(ranks, against_steps(name), *placed, mesh=(3,)))
    assert [collectives(each, phase) for each in seen for phase in ("forward", "backward")] == [1] * 4
    numbers = 2 * 3 * {"mamba2": 1 + 6, "mamba": 3 + 3}.get(kind, 9 + 6)
    assert sent(seen[0]) == sent(seen[1]) == 2 * 3 * 2 * 8 * numbers


LAYOUTS = {
    "steps twice": [S(1), S(1)],
    "steps and heads": [S(1), S(2)],
    "batch and steps": [S(0), S(1)],
    "steps out of order": [Strided(1, 2), R],
    "no steps": [S(2), S(0)],
}


@may_gather
@pytest.mark.parametrize("layout", exhaustive_except(LAYOUTS, "steps and heads"))
@pytest.mark.parametrize("kind", exhaustive_except(KINDS, "delta", "mamba2"))
def test_meshes_of_two_dims(ranks, kind, layout):
    name, tensors, state = operands(kind, 12)
    function = against_steps(name, "initial_state", return_state=True)
    agree(ranks, function, *along(tensors, LAYOUTS[layout], 2), (state, [R, R]), mesh=(2, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_is_computed_in_float32_even_under_autocast(kind):
    name, tensors, _ = operands(kind, 40, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        output, state = getattr(ops, name)(*tensors, return_state=True)
    expected = getattr(recurrences, name)(*(x.float() for x in tensors), return_state=True)
    torch.testing.assert_close((output, state), (expected[0].bfloat16(), expected[1]))


def test_a_gate_that_forgets_all_costs_no_digits():
    _, (q, k, v, gate, beta), _ = operands("delta", 40, dtype=torch.float32)
    gate = gate.detach().index_fill(1, torch.tensor([3, 9]), -1e30).index_fill(1, torch.tensor([5]), -torch.inf)
    torch.testing.assert_close(*(each.gated_delta_rule(q, k, v, gate, beta) for each in (ops, recurrences)))


@pytest.mark.parametrize("kind", KINDS)
def test_no_steps_leave_the_state(kind):
    name, tensors, state = operands(kind, 0)
    output, final = getattr(ops, name)(*tensors, initial_state=state, document_ids=documents(0), return_state=True)
    assert output.shape[:2] == (2, 0)
    assert torch.equal(final, state)


def test_bad_arguments_are_refused():
    _, (q, k, v, gate, beta), state = operands("delta", 5)
    with pytest.raises(ValueError, match=r"beta to be \[batch=2, length=5, heads=4\], got \[2, 4, 4\]"):
        ops.gated_delta_rule(q, k, v, gate, beta[:, 1:])
    with pytest.raises(ValueError, match="initial_state to be"):
        ops.gated_delta_rule(q, k, v, gate, beta, initial_state=state.mT)
    with pytest.raises(ValueError, match="groups that divides the 3 heads"):
        ops.gated_delta_rule(q, k, v[:, :, :3], gate[..., :3], beta[..., :3])
    with pytest.raises(TypeError, match="document_ids to be integers"):
        ops.gated_delta_rule(q, k, v, gate, beta, document_ids=torch.zeros(2, 5))
    with pytest.raises(TypeError, match="log_decay to be a tensor"):
        ops.gated_delta_rule(q, k, v, None, beta)
