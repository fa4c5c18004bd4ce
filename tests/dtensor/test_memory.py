"""Raw memory and files: a replicated tensor has both, and a sharded one says why it has not."""

import ctypes
import io

import pytest
import torch
import torch.distributed as dist
import torch.utils.dlpack
from safetensors.torch import load, save
from support import P, R, S, on
from torch import nn

import meshfold
from meshfold.tools.shards import distribute

X = torch.arange(12.0).view(2, 6)


def assigned_to_plain(x):
    plain = nn.Parameter(torch.zeros(1))
    plain.data = x
    return plain.detach() + 0


def given_plain(x):
    x.data = X * 1
    return x.to_local()


EXPORTS = {
    "data_ptr": lambda x: torch.tensor((ctypes.c_float * 12).from_address(x.data_ptr())[:]).view(2, 6),
    "from_dlpack": torch.from_dlpack,
    "to_dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "a plain tensor's data": assigned_to_plain,
    "its own data": given_plain,
    "safetensors": lambda x: load(save({"x": x}))["x"],
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_replicated_tensor_has_memory_and_a_sharded_one_raises(gloo, name):
    def job(mesh):
        with pytest.raises(RuntimeError, match=r"to_local\(\)|invalid python storage"):
            EXPORTS[name](distribute(X, mesh, [S(1)]))
        return EXPORTS[name](distribute(X, mesh, [R]))

    torch.testing.assert_close(on(gloo, (2,), job), [X] * 2)


@pytest.mark.parametrize("placement", [R, S(1)], ids=str)
def test_calls_on_each_element_and_new_data_reach_the_shards(ranks, placement):
    def job(mesh):
        x = distribute(X, mesh, [placement])
        assert x.share_memory_() is x and x.is_shared() and x.apply_(lambda each: each + 1) is x
        x.data = x.data.double() * 2
        return x.full_tensor()

    torch.testing.assert_close(on(ranks, (2,), job), [(X.double() + 1) * 2] * 2)


@pytest.mark.parametrize(("placement", "mesh_dim"), [(S(1), 0), (S(1), 1), (P, 0)], ids=str)
def test_a_collective_of_the_users_own_sees_the_true_values(gloo, placement, mesh_dim):
    def job(mesh):
        dist.all_reduce(x := distribute(X, mesh, [placement, R]), group=mesh.get_group(mesh_dim))
        return x.full_tensor()

    torch.testing.assert_close(on(gloo, (2, 2), job), [2 * X] * 4)


def of_first_rank(state):
    file = io.BytesIO()
    if dist.get_rank() == 0:
        torch.save(state, file)
    dist.broadcast_object_list(box := [file.getvalue()])
    return torch.load(io.BytesIO(box[0]))


def test_what_the_first_rank_has_saved_loads_only_where_it_is_right(gloo):
    def job(mesh):
        with meshfold.enabled(replicate_plain=True):
            x = distribute(X, mesh, [S(1), R]) * 1
            loaded = of_first_rank(x.sum(1) * torch.ones(2))
            again = loaded.redistribute(placements=[S(0), S(0)]).full_tensor()
            try:
                return again, of_first_rank(x).to_local()
            except RuntimeError as error:
                return again, str(error)

    found = on(gloo, (2, 2), job)
    torch.testing.assert_close([again for again, _ in found], [X.sum(1)] * 4)
    torch.testing.assert_close([each for _, each in found[:2]], [X[:, :3]] * 2)
    assert all("full_tensor()" in each for _, each in found[2:])


def write_after(x):
    piece = x[:, 1:5]
    x.to_local().mul_(2)
    return piece


def write_through_an_earlier_one(x):
    local, piece = x.to_local(), x[:, 1:5]
    piece.sum()
    local.mul_(2)
    return piece


def write_through_a_view(x):
    local, piece = x.detach().T.to_local(), x[:, 1:5]
    local.mul_(2)
    del local
    return piece


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("script", [write_after, write_through_an_earlier_one, write_through_a_view])
def test_a_slice_shows_a_write_through_the_local_tensor_of_its_base(ranks, mode, script):
    found = on(ranks, (3,), mode()(lambda mesh: script(distribute(X, mesh, [S(1)])).full_tensor()))
    torch.testing.assert_close(found, [2 * X[:, 1:5]] * 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_the_local_tensor_of_a_slice_is_not_lost_in_silence(ranks, mode):
    @mode()
    def job(mesh):
        x = distribute(X, mesh, [S(1)])
        x[:, 1:5].to_local().mul_(2)
        return x + 1

    assert all("through to_local()" in str(each) for each in ranks.run((2,), job))
