"""Tiles and the ring's schedule, as plain index arithmetic."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from meshfold.mesh.algorithms.ring import schedule
from meshfold.ops.sdpa.pattern import Band, Limits, Pattern, Sight, stretches_of

CPU = torch.device("cpu")
spans = st.builds(lambda start, length: range(start, start + length), st.integers(0, 20), st.integers(0, 40))


@given(
    spans,
    spans,
    st.booleans(),
    st.none() | st.integers(1, 30),
    st.none() | st.lists(st.integers(0, 3), min_size=6, max_size=6),
    st.builds(Limits, st.integers(1, 5), st.integers(5, 60), st.none() | st.integers(5, 60), st.booleans()),
)
def test_tiles_cover_each_pair_in_sight_once(queries, keys, causal, window, names, limits):
    ids = torch.tensor(names or [0] * 6).repeat_interleave(torch.tensor([1, 2, 30, 7, 3, 17]))
    distance = torch.arange(60)[:, None] - torch.arange(60)
    wanted = (ids[:, None] == ids) & (distance.abs() < (window or 60)) & (distance >= (0 if causal else -60))
    band, found = Band.of(causal, window), torch.zeros(60, 60, dtype=torch.int64)
    pattern = Pattern(band, (stretches_of(ids),) if names else ())
    for _, own, seen, sight in pattern.tiles(queries, keys, limits):
        place, everything = (slice(own.start, own.stop), slice(seen.start, seen.stop)), torch.ones(len(own), len(seen))
        masks = {Sight.ALL: everything, Sight.CAUSAL: everything.tril(), Sight.BAND: band.mask(own, seen, CPU)}
        found[place] += masks.get(sight, masks[Sight.BAND] & (ids[:, None] == ids)[place]).long()
        assert sight is not Sight.CAUSAL or own == seen
        assert sight in (Sight.ALL, Sight.CAUSAL) or everything.numel() <= limits.masked_pairs
    place = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
    assert torch.equal(found[place], wanted[place].long()) and found.sum() == wanted[place].sum()
    assert names or band.clipped(queries, keys).pairs == found.sum()


@pytest.mark.parametrize("ranks", [2, 3, 4, 7, 8, 64])
def test_causal_work_is_even_in_every_step(ranks):
    runs, band = [range(1000 * n, 1000 * (n + 1)) for n in range(ranks)], Band.of(True, None)
    steps = schedule(runs, runs, band.clipped, fewest_keys=1)
    longest = [max(a.pairs + b.pairs for a, b in zip(step.fetching, step.helping, strict=True)) for step in steps]
    everything, diagonal = (band.clipped(x, x).pairs for x in (range(1000 * ranks), runs[0]))
    assert (
        sum(task.pairs for step in steps for task in (*step.fetching, *step.helping)) == everything - ranks * diagonal
    )
    assert len(steps) == ranks // 2 and diagonal + sum(longest) <= 1.01 * everything / ranks
    assert len(schedule(runs, runs, band.clipped, fewest_keys=math.inf)) == ranks - 1
