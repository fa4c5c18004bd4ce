import pytest
import torch
import torch.nn.functional as F
from support import P, R, S, agree, collectives, leaf, placements_of, sent

import meshfold
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.planner import decide
from meshfold.mesh.plan.rule import Rule, RuleError, parse

ROWS = Rule(*parse("row column -> row"), folded=frozenset({"column"}), state_bytes=24)
SOLVE = Rule(*parse("... m m, ... m k -> ... m k"), whole=frozenset({"m"}), linear=frozenset({1}))


def decision(rule, ranks, *operands):
    layouts = [Layout((ranks,), (placement,), shape, torch.float32) for shape, placement in operands]
    return decide(rule.bind([layout.shape for layout in layouts]), layouts)


@pytest.mark.parametrize(
    ("rule", "operands", "inputs", "output", "gathers"),
    [
        (ROWS, [((64, 4096), S(1))], [S(1)], R, 0),
        (ROWS, [((64, 4096), S(0))], [S(0)], S(0), 0),
        (ROWS, [((3, 4), S(1))], [S(1)], R, 0),
        (ROWS, [((10**6, 4), S(1))], [S(0)], S(0), 0),  # a short dim is cheaper to reshard
        (SOLVE, [((8, 4, 4), S(0)), ((5, 8, 4, 2), R)], [S(0), S(1)], S(1), 0),  # `...` aligns from the right
        (SOLVE, [((1, 4, 4), R), ((8, 4, 2), S(0))], [R, S(0)], S(0), 0),  # size 1 broadcasts
        (SOLVE, [((4, 4), R), ((4, 2), P)], [R, P], P, 0),
        (SOLVE, [((4, 4), P), ((4, 2), R)], [R, R], R, 0),
        (SOLVE, [((8, 4, 4), S(1)), ((8, 4, 2), R)], [S(0), S(0)], S(0), 1),
        (SOLVE, [((4, 4), S(0)), ((4, 2), R)], [R, R], R, 1),
    ],
)
def test_plans(rule, operands, inputs, output, gathers):
    plan, found = decision(rule, 4, *operands)
    assert [layout.placements[0] for layout in plan.inputs] == inputs
    assert (plan.output(0, torch.float32).placements, len(found)) == ((output,), gathers)


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("a b", "one '->'"),
        ("a -> a", "does not fit"),
        ("a a -> a", "cannot have size"),
        ("a b -> c", "no size"),
        ("a 2 -> a", "not a name"),
    ],
)
def test_malformed_rules(pattern, complaint):
    with pytest.raises(RuleError, match=complaint):
        Rule(*parse(pattern)).bind([(2, 3)])


def test_resharding_a_short_dim_is_exact_and_no_gather(ranks):
    x = leaf(40_001, 4, dtype=torch.float32)
    with meshfold.enabled(strict=True):
        observed = agree(ranks, lambda x: x.var(1), (x, S(1)))
    assert (placements_of(observed), placements_of(observed, "gradient 0")) == ((S(0),), (S(1),))
    assert sent(observed) < 2 * x.nbytes


@pytest.mark.parametrize(
    "call",
    [lambda x, y: x.softmax(1), lambda x, y: x.topk(2), lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1)],
)
def test_many_rows_on_many_ranks_merge_in_two_stages(ranks, call):
    observed = agree(ranks, call, (leaf(4099, 160), S(1)), (torch.randint(160, (4099,)), R), mesh=(8,))
    assert collectives(observed) == 2
    assert [transfer.name for transfer in observed[0].traffic["forward"]] == ["all_to_all", "all_gather"]
