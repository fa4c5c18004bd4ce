"""Which way the planner takes on accelerators, for models of real sizes. Nothing runs."""

import pytest
import torch
from support import S

from meshfold.engine.op import Operand
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.layout import Layout
from meshfold.ops.sdpa.masks.given import Documents
from meshfold.ops.sdpa.masks.table import Table, band
from meshfold.ops.sdpa.op import AttentionOp, Form, Operands
from meshfold.ops.sdpa.planning import RING, Planner, load_of

LENGTH = 1 << 17
CAUSAL = Table.of(band(LENGTH, LENGTH, True))


def chosen(heads, key_heads, ranks, table):
    """The width of the ring's teams, or None for a plain all-to-all of heads."""
    shapes = [(1, count, LENGTH, 128) for count in (heads, key_heads, key_heads)]
    sources, load = tuple(Layout((ranks,), (S(2),), x, torch.bfloat16) for x in shapes), load_of(table, ranks)
    operands = Operands(*(Operand(n, shape, torch.bfloat16, True) for n, shape in enumerate(shapes)))
    rule = AttentionOp(operands, Form(load, 1.0)).rule(torch.bfloat16).bind(shapes)
    comm = Communicator((ranks,), (0,), device_type="cuda", spans_hosts=ranks > 8)
    way = Planner(rule, sources, comm, torch.bfloat16, load, [True] * 3, low_memory=False).cheapest()
    return way.width if way.plan.roles == (RING,) else None


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks", "width"),
    [
        pytest.param(32, 8, 8, None, id="enough heads"),
        pytest.param(32, 4, 8, 8, id="each head of keys goes to two ranks"),
        pytest.param(28, 4, 8, 4, id="the heads do not divide"),
        pytest.param(32, 8, 32, 8, id="a team for each host"),
        pytest.param(1, 1, 8, 1, id="one head"),
    ],
)
def test_causal_attention(heads, key_heads, ranks, width):
    assert chosen(heads, key_heads, ranks, CAUSAL) == width


def test_the_plan_follows_the_mask():
    uneven = torch.arange(LENGTH).div(100, rounding_mode="floor").clamp(min=160)[None]  # The first has 16,100 tokens.
    assert chosen(32, 8, 8, Table.of(band(LENGTH, LENGTH, True, window=1024))) == 1
    assert chosen(32, 8, 8, Documents(uneven, band(LENGTH, LENGTH, True)).table) is None
