import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import P, R, S, Strided, on
from torch.distributed.tensor import distribute_tensor

from meshfold.dtensor.boundary import layout_of, relayout
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Cut, Layout
from meshfold.tools.shards import assemble, distribute, piece_of


def coordinates(mesh_shape):
    return itertools.product(*map(range, mesh_shape))


def test_nested_is_not_flat():
    layout = Layout((2, 3), (S(0), S(0)), (7,), torch.float32)
    assert [layout.local_shape(each)[0] for each in coordinates((2, 3))] == [2, 2, 0, 1, 1, 1]


@given(st.integers(0, 60), st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=3))
def test_spans_partition_a_dim_and_translate_both_ways(length, cuts):
    mesh_shape = tuple(ranks for ranks, _ in cuts)
    layout = Layout(mesh_shape, tuple(Strided(0, factor) for _, factor in cuts), (length,), torch.float32)
    everything, seen = torch.arange(length), []
    for coordinate in coordinates(mesh_shape):
        held = layout.held(0, coordinate)
        indices = held.indices(everything.device)
        local, owned = held.to_local(torch.arange(-1, length + 1))
        assert indices.tolist() == sorted(indices.tolist()) == held.take(everything, 0).tolist()
        assert (owned.nonzero().flatten() - 1).tolist() == indices.tolist()
        assert local[owned].tolist() == list(range(held.size))
        assert held.size <= layout.largest_shard
        assert held.size or layout.has_empty_shard
        seen += indices.tolist()
    assert sorted(seen) == list(range(length))


@pytest.mark.parametrize("placements", [[S(0), S(0)], [Strided(0, 3), S(0)], [S(0), Strided(0, 2)], [R, Strided(0, 4)]])
@pytest.mark.parametrize("length", [5, 12, 23])
def test_spans_are_dtensors_own(ranks, placements, length):
    def job(mesh):
        x = torch.arange(length)
        theirs = distribute_tensor(x, mesh, placements, src_data_rank=None).to_local()
        return theirs.tolist() == distribute(x, mesh, placements).to_local().tolist()

    assert all(on(ranks, (2, 3), job))


@pytest.mark.parametrize("source", list(itertools.product([R, P, S(0), S(1), Strided(0, 2)], repeat=2)), ids=str)
def test_any_layout_moves_to_any_other(ranks, source):
    x = torch.randint(-99, 99, (7, 4), dtype=torch.int16)
    targets = list(itertools.product([R, S(0), S(1), Strided(0, 3)], repeat=2))

    def job(mesh):
        sharded = distribute(x, mesh, source)
        return [piece_of(relayout(sharded, layout_of(sharded, mesh).placed(each)), mesh) for each in targets]

    for target, pieces in zip(targets, zip(*on(ranks, (2, 3), job), strict=True), strict=True):
        assert pieces[0].layout.placements == target
        assert torch.equal(assemble(pieces), x)


def test_a_flattened_volume_does_not_list_its_runs():
    short, long = (Cut(0, 4, count).share(count * 155, 3) for count in (3, 240**4))
    assert long.size == 38 * 240**4 and long != short
    listed = IndexSet.of(range(start + 117, start + 155) for start in (0, 155, 310))
    assert short == listed and short.widened(2) == listed.widened(2)
    assert short.repeated(465, 2) == listed.repeated(465, 2)
    assert torch.equal(short.indices("cpu"), listed.indices("cpu"))
    assert all(map(torch.equal, *(each.to_local(torch.arange(-9, 700)) for each in (short, listed))))
