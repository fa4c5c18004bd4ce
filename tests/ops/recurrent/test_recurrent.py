import pytest
import torch
from support import R, S, agree, collectives, fail_alike, leaf, may_gather, sent

import meshfold

LAYERS = {
    "lstm": lambda **options: torch.nn.LSTM(4, 6, 2, **options),
    "projected": lambda **options: torch.nn.LSTM(4, 6, 2, proj_size=3, **options),
    "gru": lambda **options: torch.nn.GRU(4, 6, 2, **options),
    "rnn": lambda **options: torch.nn.RNN(4, 6, 2, nonlinearity="relu", **options),
}


@pytest.fixture
def ranks(_threads):
    with meshfold.enabled(replicate_plain=True):
        yield _threads


def outputs_of(layer):
    layer.double().requires_grad_(False)
    return lambda x: torch.utils._pytree.tree_leaves(layer(x))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_sharded_batch_sends_nothing(ranks, name, batch_first):
    layer = outputs_of(LAYERS[name](batch_first=batch_first, bidirectional=batch_first))
    assert sent(agree(ranks, layer, (leaf(5, 5, 4), S(0 if batch_first else 1)))) == 0


@may_gather
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_sharded_steps_move_once(ranks, name):
    assert collectives(agree(ranks, outputs_of(LAYERS[name]()), (leaf(40, 4, 4), S(0)))) == 1


@may_gather
@pytest.mark.parametrize("weights", [R, S(0)])
def test_a_float32_lstm_has_gradients(ranks, weights):
    """Its CPU kernel keeps what the backward needs only in grad mode."""

    def lstm(x, state, inward, among):
        return torch.lstm(x, (state, state), [inward, among], False, 1, 0.0, True, False, False)

    x, state, inward, among = (leaf(*each, dtype=torch.float32) for each in [(3, 4, 5), (1, 4, 2), (8, 5), (8, 2)])
    agree(ranks, lstm, (x, S(1)), (state, S(1)), (inward, weights), (among, weights))


def test_states_for_another_batch_are_refused(ranks):
    def gru(x, state):
        return torch.gru(x, state, [torch.ones(6, 5), torch.ones(6, 2)], False, 1, 0.0, True, False, False)

    fail_alike(ranks, RuntimeError, gru, (torch.ones(3, 4, 5), S(1)), (torch.ones(1, 3, 2), R))
