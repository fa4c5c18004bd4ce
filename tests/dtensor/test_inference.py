"""In inference mode, PyTorch's composite ops reach DTensor whole, and take other paths."""

import pytest
import torch
from support import ONE_OF_EACH_MECHANISM, exhaustive_except, sweep

from meshfold.tools import samples

COMPOSITE = ["reshape", "flatten", "chunk", "pad", "diag", "norm", "kl_div", "max_pool1d", "interpolate", "hstack"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", exhaustive_except(samples.CALLS, *ONE_OF_EACH_MECHANISM, *COMPOSITE))
def test_every_op(ranks, name):
    trial, _ = samples.sample(name)
    call = torch.inference_mode()(lambda *tensors: trial.function(*(x.clone() for x in tensors)))
    sweep(ranks, call, *trial.tensors, meshes=[(3,)])
