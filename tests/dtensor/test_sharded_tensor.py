"""chunk of the legacy ShardedTensor."""

import pytest
import torch
from support import on

import meshfold
from meshfold.tools.meter import Meter

pytestmark = pytest.mark.filterwarnings("ignore:.*ShardedTensor")
WHOLE = torch.arange(7.0 * 5).view(7, 5)


def sharded(dim, owners):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    x = sharded_tensor.empty(sharding_spec.ChunkShardingSpec(dim, [f"rank:{n}/cpu" for n in owners]), *WHOLE.shape)
    for shard in x.local_shards():
        shard.tensor.copy_(WHOLE[place(shard)])
    return x


def place(shard):
    return tuple(slice(a, a + n) for a, n in zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True))


SPELLINGS = [
    lambda x: torch.chunk(x, 2),
    lambda x: x.chunk(3, 1),
    lambda x: torch.chunk(input=x, chunks=9, dim=-2),
    lambda x: x.chunk(dim=-1, chunks=1),
    lambda x: x.chunk(2, 0)[1].chunk(2, 1),
]


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("owners", [[0, 1, 2, 3], [3, 1, 0, 2], [2, 0, 2]], ids=str)
def test_any_dim_and_spelling(gloo, dim, owners):
    def job(mesh):
        found = [piece for call in SPELLINGS for piece in call(sharded(dim, owners))]
        return [(piece.size(), [(place(each), each.tensor) for each in piece.local_shards()]) for piece in found]

    by_rank = on(gloo, (4,), job)
    for wanted, *pieces in zip((piece for call in SPELLINGS for piece in call(WHOLE)), *by_rank, strict=True):
        got = torch.zeros(pieces[0][0])
        for where, values in (shard for _, shards in pieces for shard in shards):
            got[where] += values
        assert torch.equal(got, wanted)


def test_another_dim_gives_views_and_the_sharded_one_refuses_writes(gloo):
    def job(mesh):
        x = sharded(0, range(4))
        with Meter() as meter:
            torch.nn.init.constant_(x.chunk(5, 1)[2], -1)
        copy = x.chunk(2)[0]
        for write in (lambda: torch.nn.init.constant_(copy, 0), lambda: copy.chunk(2, 1)[0].copy_(copy)):
            with pytest.raises(RuntimeError, match="would not reach its base"):
                write()
        torch.nn.init.constant_(copy.clone(), 0)
        return meter.sent, x.local_shards()[0].tensor[:, 2].unique().tolist()

    assert on(gloo, (4,), job) == [(0, [-1])] * 4


def test_other_specs_and_bad_arguments(gloo):
    def job(mesh):
        from torch.distributed._shard import sharded_tensor, sharding_spec

        spec = sharding_spec.EnumerableShardingSpec([sharding_spec.ShardMetadata([0], [4], "rank:0/cpu")])
        with pytest.raises(NotImplementedError, match="needs a ChunkShardingSpec, got EnumerableShardingSpec"):
            sharded_tensor.empty(spec, 4).chunk(2)
        with pytest.raises(IndexError):
            sharded(0, range(4)).chunk(2, 2)
        meshfold.disable()
        with pytest.raises(RuntimeError, match="not supported for ShardedTensor"):
            sharded(0, range(4)).chunk(2)
        meshfold.enable()
        return True

    assert all(on(gloo, (4,), job))
