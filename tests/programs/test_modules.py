"""Each module in PyTorch's database of them, with plain weights and an input sharded along each of its dims."""

import copy

import pytest
import torch
from support import S, exhaustive_except, on
from torch.distributed.tensor import DTensor
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import meshfold
from meshfold.tools.shards import distribute

MODULES = {each.formatted_name: each for each in module_db}
MOST_SAMPLES = 5


def detached(args):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, args)


def step(module, args, kwargs, place=lambda x: x):
    """The results, gradients and buffers of a copy of `module`."""
    module = copy.deepcopy(module)
    args = tree_map_only(torch.Tensor, lambda x: place(x.detach().clone()).requires_grad_(x.requires_grad), args)
    found = module(*tree_map_only(torch.Tensor, torch.clone, args), **copy.deepcopy(kwargs))
    results = [x for x in tree_leaves(found) if isinstance(x, torch.Tensor)]
    if recorded := [x for x in results if x.requires_grad]:
        sum((x * (x + 1)).sum() for x in recorded).backward()
    gradients = [x.grad for x in (*tree_leaves(args), *module.parameters()) if getattr(x, "grad", None) is not None]
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in (*results, *gradients, *module.buffers())]


def samples(info, training):
    made = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=training)
    for sample in made[:: max(len(made) // MOST_SAMPLES, 1)]:
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
        for each in module.modules():
            if isinstance(each, torch.nn.Dropout):
                each.p = 0.0
            elif isinstance(getattr(each, "dropout", None), float):
                each.dropout = 0.0
        args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
        module.float()(*copy.deepcopy(detached(args)), **kwargs)  # a lazy module draws its weights now
        yield module, args, kwargs


def check(threads, module, args, kwargs, dim):
    length = tree_leaves(args)[0].shape[dim]

    def job(mesh):
        def place(x):
            return distribute(x, mesh, [S(dim)]) if x.shape[dim : dim + 1] == (length,) else x

        return step(module, args, kwargs, place)

    wanted = step(module, args, kwargs)
    with meshfold.enabled(replicate_plain=True):
        for found in on(threads, (3,), job):
            for own, its in zip(found, wanted, strict=True):
                # Where large terms cancel, what is left has their rounding error.
                largest = its.detach().nan_to_num(0, 0, 0).abs().max().item() if its.numel() else 0
                atol = max(1e-4, 2 * torch.finfo(torch.float32).eps * largest)
                torch.testing.assert_close(own, its, rtol=1e-3, atol=atol, equal_nan=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name",
    exhaustive_except(sorted(MODULES), "nn_Linear", "nn_Embedding", "nn_BatchNorm1d", "nn_GRUCell", "nn_KLDivLoss"),
)
def test_a_module_gives_the_results_of_one_process(_threads, name):
    info = MODULES[name]
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for module, args, kwargs in samples(info, training):
            for dim in range(tree_leaves(args)[0].ndim if args else 0):
                check(_threads, module, args, kwargs, dim)
