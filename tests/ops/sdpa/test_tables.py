"""The tables of masks, their pieces and the ring's schedule, as plain index arithmetic."""

import math
import random

import pytest
import torch

from meshfold.mesh.algorithms.schedule import schedule
from meshfold.ops.sdpa.heads import stages
from meshfold.ops.sdpa.masks import survey
from meshfold.ops.sdpa.masks.base import Kind, Mask
from meshfold.ops.sdpa.masks.cutting import Limits, pieces, window_of
from meshfold.ops.sdpa.masks.given import Documents, Stored
from meshfold.ops.sdpa.masks.table import Region, Table, band

CPU, LENGTH = torch.device("cpu"), 61
QUERY, KEY = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
CAUSAL, DOCUMENT = KEY <= QUERY, torch.arange(5).repeat_interleave(torch.tensor([9, 1, 30, 7, 14]))
PACKED = CAUSAL & (DOCUMENT[:, None] == DOCUMENT)
EXACT = {  # with the number of their regions
    "causal": (CAUSAL, 1),
    "window": (CAUSAL & (QUERY - KEY < 11), 1),
    "two-sided window": ((QUERY - KEY).abs() < 7, 1),
    "right padding": (CAUSAL & (KEY < 37), 1),
    "left padding": (CAUSAL & (KEY >= 21), 1),
    "later queries": (KEY <= QUERY + 19, 1),
    "prefix": (CAUSAL | (KEY < 13), 2),
    "chunks": (CAUSAL & (QUERY // 25 == KEY // 25), 3),
    "documents": (PACKED, 5),
    "windows in documents": (PACKED & (QUERY - KEY < 8), 5),
    "two-sided documents": (DOCUMENT[:, None] == DOCUMENT, 5),
}
INEXACT = {
    "sinks": CAUSAL & ((QUERY - KEY < 5) | (KEY < 2)),
    "dilated": CAUSAL & ((QUERY - KEY) % 3 == 0),
    "half speed": KEY <= QUERY // 2,
    "holes": CAUSAL & (KEY != 30),
    "scattered": torch.rand(LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) < 0.02,
    "nothing": CAUSAL & False,
}


@pytest.fixture(autouse=True)
def small_squares(monkeypatch):
    monkeypatch.setattr(survey, "_SIDE", (4, 4))
    monkeypatch.setattr(survey, "_ELEMENTS", (100, 100))
    monkeypatch.setattr(survey, "_MOST_REGIONS", 3)


class Unclassed(Stored):
    classify = Mask.classify


def place(region):
    return slice(region.queries.start, region.queries.stop), slice(region.keys.start, region.keys.stop)


def as_flash_sees(region):
    (behind, ahead), (queries, keys) = window_of(region), map(len, region[:2])
    assert queries <= keys and min(behind, ahead) >= -1
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return ((distance >= -behind) | (behind < 0)) & ((distance <= ahead) | (ahead < 0))


def covered(table, values, queries, keys, limits):
    """How often each pair is attended to, where only mixed pieces may read the mask."""
    found = torch.zeros(LENGTH, LENGTH, dtype=torch.int64)
    for _, region, needs_mask, documents in pieces(table, queries, keys, limits):
        if needs_mask:
            assert len(region.queries) * len(region.keys) <= limits.masked_pairs or len(region.keys) == 1
            found[place(region)] += region.as_mask(CPU) & (values[place(region)] | (not region.is_mixed))
        elif not documents and (region.is_rectangle or region.is_causal_square):
            everything = torch.ones_like(found[place(region)])
            found[place(region)] += everything if region.is_rectangle else everything.tril()
        else:
            assert limits.takes_windows
            for each in documents or [region]:
                found[place(each)] += as_flash_sees(each)
    return found


@pytest.mark.parametrize("name", [*EXACT, *INEXACT])
def test_pieces_cover_each_pair_in_sight_once(name):
    values, chance = EXACT[name][0] if name in EXACT else INEXACT[name], random.Random(0)
    table = survey.table_of(Stored(values))
    assert survey.table_of(Unclassed(values)).rows == table.rows
    if name in EXACT:
        assert not table.has_mixed and len(table.rows[0]) <= EXACT[name][1]
        assert table.seen(range(LENGTH), range(LENGTH)).pairs == values.sum()
    for _ in range(12):
        queries, keys = (range(chance.randrange(20), chance.randrange(20, LENGTH + 1)) for _ in "qk")
        plain, flash = chance.choice([None, None, 30]), chance.random() < 0.4
        limits = Limits(chance.randint(2, 12), chance.randint(20, 200), plain, *[flash and not plain] * 2)
        wanted = values & (queries.start <= QUERY) & (queries.stop > QUERY) & (keys.start <= KEY) & (keys.stop > KEY)
        assert torch.equal(covered(table, values, queries, keys, limits), wanted.long())


def test_ids_that_return_later():
    ids = torch.tensor([3, 1, 3, 2]).repeat_interleave(torch.tensor([9, 2, 30, 20]))
    table, values = Documents(ids[None], band(LENGTH, LENGTH, True)).table, CAUSAL & (ids[:, None] == ids)
    assert torch.equal(covered(table, values, range(LENGTH), range(LENGTH), Limits(4, 50, None)), values.long())


def test_each_row_of_a_batch_has_its_own_regions():
    table = survey.table_of(Stored(torch.stack([EXACT["right padding"][0], CAUSAL])[:, None]))
    assert table.rows == [(Region(range(LENGTH), range(keys), ahead=0),) for keys in (37, LENGTH)]


def test_heads_that_differ_are_read():
    assert survey.table_of(Stored(torch.stack([CAUSAL, PACKED])[None])).has_mixed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_queries_that_a_finite_number_hides_whole_get_all_keys(dtype):
    values = torch.zeros(LENGTH, LENGTH, dtype=dtype).masked_fill(~EXACT["left padding"][0], torch.finfo(dtype).min)
    table = survey.table_of(Stored(values))
    assert table.has_hidden_rows and table.rows[0][0] == Region(range(24), range(LENGTH), is_mixed=True)
    assert table.rows[0][1:] == (Region(range(24, LENGTH), range(21, LENGTH), ahead=0),)


def test_a_mask_that_knows_its_classes_is_never_read():
    class Causal(Mask):
        def classify(self, size):
            return torch.full((1, *[math.ceil(LENGTH / size)] * 2), Kind.CAUSAL)

        def read(self, tile):
            raise AssertionError(tile)

    assert survey.table_of(Causal((1, 1, LENGTH, LENGTH), torch.bool, CPU)).rows == [(band(LENGTH, LENGTH, True),)]


def time_of(found):
    """In pairs, if all ranks wait for each other after each step."""
    first, *later = [[sum(job.task.pairs for job in jobs) for jobs in step] for step in found.steps]
    return max(own.pairs + more for own, more in zip(found.at_home, first, strict=True)) + sum(map(max, later))


def pairs_of(found):
    jobs = [job for step in found.steps for jobs in step for job in jobs]
    return sum(task.pairs for task in (*found.at_home, *(job.task for job in jobs)))


@pytest.mark.parametrize("ranks", [2, 3, 4, 7, 8, 64])
def test_causal_work_is_even_in_every_step(ranks):
    runs, region = [range(1000 * n, 1000 * (n + 1)) for n in range(ranks)], band(1000 * ranks, 1000 * ranks, True)
    found = schedule(runs, runs, Table.of(region).seen, fewest_keys=1)
    assert pairs_of(found) == region.pairs
    assert len(found.steps) == ranks // 2 and time_of(found) <= 1.01 * region.pairs / ranks
    assert len(schedule(runs, runs, Table.of(region).seen, fewest_keys=math.inf).steps) == ranks - 1


@pytest.mark.parametrize("lengths", [[1000] + [50] * 140, [100, 3900] + [200] * 20, [1800, 50, 1, 2341, 1500, 2308]])
def test_uneven_documents_are_balanced(lengths):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    table, runs = Documents(ids, band(8000, 8000, True)).table, [range(n, n + 1000) for n in range(0, 8000, 1000)]
    found, pairs = schedule(runs, runs, table.seen, fewest_keys=1), table.seen(range(8000), range(8000)).pairs
    assert pairs_of(found) == pairs and time_of(found) <= 1.15 * pairs / 8


@pytest.mark.parametrize(("heads", "key_heads"), [(32, 8), (28, 4), (9, 3), (5, 1), (6, 6)])
def test_stages_take_each_head_once(heads, key_heads):
    group = heads // key_heads
    for width, count in (1, 16), (2, 1), (4, 3), (5, 2):
        parts = [each for stage in stages(heads, key_heads, width, count) for each in zip(*stage, strict=True)]
        assert sorted(head for own, _ in parts for head in own) == [*range(heads)]
        for own, used in parts:
            assert [head // group for head in own] == [each for each in used for _ in range(len(own) // len(used))]
