"""In inference mode, PyTorch's composite ops reach DTensor whole, and take other paths."""

import pytest
import torch
from support import mostly_exhaustive, sweep

from meshfold.tools import samples


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", mostly_exhaustive(samples.CALLS, 6))
def test_every_op(ranks, name):
    trial, _ = samples.sample(name)
    call = torch.inference_mode()(lambda *tensors: trial.function(*(x.clone() for x in tensors)))
    sweep(ranks, call, *trial.tensors, meshes=[(3,)])
