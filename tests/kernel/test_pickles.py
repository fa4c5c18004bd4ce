"""Fused functions as they are stored and sent."""

import copy
import operator
import pickle

import pytest
import torch
from processes import output_of

import meshfold

# Stored data: these bytes must load in every release.
PLAIN = (
    b"\x80\x02cmeshfold.ops.fusing\nFusedAnywhere\nq\x00c_operator\nneg\nq\x01"
    b"X\x03\x00\x00\x00cpuq\x02N\x87q\x03Rq\x04."
)
SCHEDULED = (
    b"\x80\x04\x95}\x00\x00\x00\x00\x00\x00\x00\x8c\x13meshfold.ops.fusing\x94\x8c\rFusedAnywhere\x94\x93\x94\x8c\t_op"
    b"erator\x94\x8c\x03neg\x94\x93\x94\x8c\rcuda-emulator\x94\x8c\x08operator\x94\x8c\x0cmethodcaller"
    b"\x94\x93\x94\x8c\tbroadcast\x94\x85\x94R\x94\x87\x94R\x94."
)
X = torch.arange(5.0)


@meshfold.fuse
def negated(x):
    return -x


class Negation(torch.nn.Module):
    @meshfold.fuse
    def forward(self, x):
        return -x


def scheduled():
    return meshfold.fuse(operator.neg, target="cuda-emulator", schedule=operator.methodcaller("broadcast"))


def test_stored_pickles_load():
    assert torch.equal(pickle.loads(PLAIN)(X), -X)
    assert pickle.loads(SCHEDULED).source(X) == scheduled().source(X)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_names_only_fuse(protocol):
    stored = pickle.dumps(scheduled(), protocol)
    assert b"meshfold" in stored and b"meshfold." not in stored
    assert pickle.loads(stored).source(X) == copy.deepcopy(scheduled()).source(X) == scheduled().source(X)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_decorated_function_is_stored_by_name(protocol):
    for function in (negated, Negation.forward):
        assert pickle.loads(pickle.dumps(function, protocol)) is function
    assert torch.equal(pickle.loads(pickle.dumps(Negation().forward, protocol))(X), -X)


def test_a_function_that_a_script_decorates():
    script = """
import pickle, cloudpickle, meshfold
@meshfold.fuse
def negated(x):
    return -x
for protocol in (2, 4, 5):
    assert pickle.loads(pickle.dumps(negated, protocol)).__wrapped__ is negated.__wrapped__
print(cloudpickle.dumps(negated).hex())
"""
    sent = bytes.fromhex(output_of("-c", script))
    assert torch.equal(pickle.loads(sent)(X), -X)
