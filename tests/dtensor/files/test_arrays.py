"""Data in and out: each rank touches only its part, and a failure on one is a failure on all."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import P, R, S, Strided, on
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.tools.shards import distribute

DATA = torch.arange(6 * 9 * 4.0).view(6, 9, 4)


class Counting:
    def __init__(self, array, fails=False):
        self.array, self.shape, self.dtype, self.fails = array, array.shape, array.dtype, fails
        self.uses = np.zeros(array.shape, int)

    def __getitem__(self, box):
        if self.fails:
            raise OSError("the disk is gone")
        self.uses[box] += 1
        return self.array[box]

    def __setitem__(self, box, values):
        self[box]
        self.array[box] = values


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [((4,), [S(0)]), ((3,), [R]), ((2, 3), [S(1), S(-2)]), ((2, 2), [R, S(2)]), ((2, 2), [Strided(1, 3), S(0)])],
    ids=str,
)
def test_each_rank_reads_its_part_and_each_element_is_written_once(ranks, mesh, placements):
    target = Counting(np.zeros(DATA.shape, np.float32))

    def job(mesh):
        source = Counting(DATA.numpy().astype(">f4"))
        x = meshfold.from_array(source, mesh, placements)
        assert source.uses.sum() == x.to_local().numel() and source.uses.max() <= 1
        meshfold.store(x, target)
        assert (target.uses == 1).all()
        return x.full_tensor()

    assert all(torch.equal(each, DATA) for each in on(ranks, mesh, job))
    assert np.array_equal(target.array, DATA)


@pytest.mark.parametrize("value", [DATA > 9, DATA.bfloat16(), torch.tensor(2.5), DATA[:0], (1j * DATA).conj()])
def test_other_dtypes_and_shapes(ranks, value):
    as_numpy = value.dtype != torch.bfloat16
    source, target = (x.resolve_conj().numpy() if as_numpy else x for x in (value, torch.zeros_like(value)))
    on(ranks, (2,), lambda mesh: meshfold.store(meshfold.from_array(source, mesh, [S(1) if value.ndim else R]), target))
    assert torch.equal(torch.as_tensor(target), value)


def test_a_pending_sum_is_stored_by_the_one_rank_that_has_the_array(ranks):
    target = np.zeros(DATA.shape, np.float32)
    on(
        ranks,
        (2, 2),
        lambda mesh: meshfold.store(distribute(DATA, mesh, [P, S(1)]), target if mesh.get_rank() == 1 else None),
    )
    np.testing.assert_allclose(target, DATA, atol=1e-4)


@pytest.mark.parametrize(
    ("bad", "error"), [(np.zeros((6, 9), np.float32), ValueError), (np.zeros(DATA.shape), TypeError), ([], TypeError)]
)
def test_a_wrong_array_on_one_rank_raises_on_all_before_any_write(ranks, bad, error):
    target = Counting(np.zeros(DATA.shape, np.float32))

    def job(mesh):
        with pytest.raises(error, match="store needs"):
            meshfold.store(distribute(DATA, mesh, [S(0), S(1)]), bad if mesh.get_rank() == 3 else target)
        with pytest.raises((TypeError, ValueError), match="from_array needs"):
            meshfold.from_array(bad if mesh.get_rank() == 3 else target, mesh, [S(0), S(1)])

    on(ranks, (2, 2), job)
    assert not target.uses.any()


def test_a_failed_read_or_write_raises_on_all(ranks):
    def job(mesh):
        array = Counting(np.zeros(DATA.shape, np.float32), fails=mesh.get_rank() == 1)
        with pytest.raises(OSError, match="the disk is gone"):
            meshfold.from_array(array, mesh, [S(0)])
        with pytest.raises(OSError, match="the disk is gone"):
            meshfold.store(distribute(DATA, mesh, [S(0)]), array)
        for placements, error in ([P], ValueError), ([S(3)], IndexError), ([], ValueError), (S(0), TypeError):
            with pytest.raises(error, match="from_array"):
                meshfold.from_array(array, mesh, placements)

    on(ranks, (3,), job)


def test_ranks_that_share_a_chunk_of_zarr_lose_no_write(gloo, tmp_path):
    zarr = pytest.importorskip("zarr")
    path = str(tmp_path / "field.zarr")
    zarr.create_array(path, shape=DATA.shape, chunks=(6, 4, 4), dtype="float32")

    def job(mesh):
        array = zarr.open_array(path, mode="r+")
        meshfold.store(distribute(DATA, mesh, [S(1)]), array)
        return meshfold.from_array(array, mesh, [S(0)]).full_tensor()

    assert all(torch.equal(each, DATA) for each in on(gloo, (4,), job))


def test_only_one_rank_writes_to_hdf5(gloo, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path := tmp_path / "field.h5", "w") as file:
        file.create_dataset("field", DATA.shape, "float32", compression="gzip")

    def job(mesh):
        x = distribute(DATA, mesh, [S(1)])
        with h5py.File(path, "r+", locking=False) as file, pytest.raises(ValueError, match="one rank only"):
            meshfold.store(x, file["field"])
        torch.distributed.barrier()
        with h5py.File(path, "r+") if mesh.get_rank() == 0 else nullcontext({"field": None}) as file:
            meshfold.store(x, file["field"])

    on(gloo, (4,), job)
    with h5py.File(path) as file:
        assert np.array_equal(file["field"], DATA)


def test_any_result_goes_into_a_checkpoint_and_comes_back(gloo, tmp_path):
    volume = torch.randn(20, 9, 10)

    def results(x, y, pending):
        return {"strided": x.flatten(), "many runs": y.flatten(), "piece": x[:, 2:], "pending": pending}

    def job(mesh):
        pending = DTensor.from_local(volume.clone(), mesh, [P])
        saved = results(distribute(DATA, mesh, [S(1)]), distribute(volume, mesh, [S(2)]), pending)
        dcp.save(saved, checkpoint_id=tmp_path)
        loaded = {"strided": torch.zeros_like(saved["strided"])}
        dcp.load(loaded, checkpoint_id=tmp_path)
        assert torch.equal(loaded["strided"].full_tensor(), DATA.flatten())

    on(gloo, (4,), job)
    expected = results(DATA, volume, 4 * volume)
    found = {name: torch.zeros_like(x) for name, x in expected.items()}
    dcp.load(found, checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(found, expected)
