"""With `low_memory`, experts run in blocks, and their tokens stay on their ranks."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import exhaustive_except, on
from torch import nn
from torch.utils.checkpoint import checkpoint
from wrapped import assert_same, gradients, noise

import meshfold
from meshfold.local import matmul
from meshfold.ops.index import picked_rows
from meshfold.tools.meter import Meter

WIDTH, INNER, EXPERTS, CHOSEN = 32, 256, 3, 2


@pytest.fixture(autouse=True)
def _tiny_blocks_and_picks(monkeypatch):
    monkeypatch.setattr(matmul, "FEWEST_ELEMENTS", (1024, 1024))
    monkeypatch.setattr(matmul, "_ROWS_AT_FULL_SPEED", (16, 16))
    monkeypatch.setattr(picked_rows, "NOTABLE_BYTES", 1024)


def gated(hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


class Experts(nn.Module):
    def __init__(self, how, inside=gated, is_checkpointed=False):
        super().__init__()
        self.how, self.inside, self.is_checkpointed = how, inside, is_checkpointed
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, 2 * INNER, WIDTH) / 8)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, INNER) / 16)

    def grouped(self, x, weights, chosen):
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        hidden = self.inside(F.grouped_mm(x[order // CHOSEN], self.up.mT, offs=ends))
        rows = F.grouped_mm(hidden, self.down.mT, offs=ends)
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return (rows.view(-1, CHOSEN, WIDTH) * weights[..., None]).sum(1)

    def in_turn(self, x, weights, chosen):
        result = torch.zeros_like(x)
        for n in range(EXPERTS):
            tokens, places = torch.where(chosen == n)
            rows = F.linear(self.inside(F.linear(x[tokens], self.up[n])), self.down[n])
            result.index_add_(0, tokens, rows * weights[tokens, places, None])
        return result

    def layer(self, x):
        flat = x.flatten(0, 1)
        return x + getattr(self, self.how)(flat, *self.router(flat).softmax(-1).topk(CHOSEN)).view(x.shape)

    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False) if self.is_checkpointed else self.layer(x)


def step(model, x):
    x = x.clone().requires_grad_()
    (result := model(x)).sin().mean().backward()
    return result.detach(), x.grad, gradients(model)


def compared(ranks, model, x, step=step, mesh=(2,), **tolerances):
    """The first rank's peak and traffic, without the option and with it."""
    expected = step(copy.deepcopy(model), x)

    def job(mesh, low_memory):
        own = meshfold.shard_input(copy.deepcopy(model), mesh, low_memory=low_memory)
        with meshfold.traffic() as traffic, Meter() as meter:
            found = step(own, x)
        assert_same(found, expected, **{"atol": 2e-5, "rtol": 1e-4} | tolerances)
        return meter.peak_bytes, traffic.sent

    return [on(ranks, mesh, lambda mesh, each=each: job(mesh, each))[0] for each in (False, True)]


@pytest.mark.parametrize(("batch", "is_checkpointed"), [(1, False), (2, True)])
@pytest.mark.parametrize("how", ["grouped", "in_turn"])
def test_the_hidden_rows_are_neither_held_nor_sent(ranks, how, batch, is_checkpointed):
    model, x = Experts(how, is_checkpointed=is_checkpointed), noise(batch, 2002 // batch, WIDTH).float()
    (peak, sent), (lean_peak, lean_sent) = compared(ranks, model, x)
    assert lean_peak < 0.35 * peak and lean_sent < 1.05 * sent


def written_in_halves(hidden):
    gate, up = hidden[:, :INNER], hidden[:, INNER:]
    hidden.mul_(2)
    return gate * up


def hooked(hidden):
    hidden.register_hook(lambda gradient: 3 * gradient)
    return gated(hidden)


USES = {
    "a write": lambda hidden: gated(hidden.tanh_()),
    "a write under views": written_in_halves,
    "a hook": hooked,
    "a scan of the rows": lambda hidden: gated(hidden.cumsum(0) / len(hidden)),
    "a mean of the rows": lambda hidden: gated(hidden - hidden.mean(0)),
    "a run of the rows": lambda hidden: gated(hidden + hidden[5:9].sum(0)),
    "picked rows": lambda hidden: gated(hidden[torch.arange(len(hidden)).roll(3)]),
    "a factor for each row": lambda hidden: gated(hidden * torch.arange(len(hidden))[:, None].cos()),
    "a tensor like it": lambda hidden: gated(hidden + torch.ones_like(hidden)),
    "a shard": lambda hidden: gated(
        hidden.redistribute(placements=hidden.placements) if hasattr(hidden, "placements") else hidden
    ),
}


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
@pytest.mark.parametrize("name", exhaustive_except(USES, "a write under views", "picked rows", "a shard"))
def test_any_other_use_of_the_hidden_rows_is_right(ranks, name):
    compared(ranks, Experts("grouped", USES[name]), noise(2, 201, WIDTH).float(), mesh=(3,))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "share"), [("mixtral", 0.5), ("qwen2_moe", 0.5), ("gpt_oss", 1)])
def test_transformers_experts(ranks, kind, share):
    def step(model, ids):
        (loss := model(ids, labels=ids).loss).backward()
        return loss.detach(), gradients(model)

    sizes = {"vocab_size": 40, "hidden_size": WIDTH, "intermediate_size": INNER, "moe_intermediate_size": INNER}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 8}
    config = transformers.AutoConfig.for_model(kind, **sizes, use_cache=False, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    model.activation_checkpointing_enable()
    (peak, sent), (lean_peak, lean_sent) = compared(ranks, model, torch.randint(1, 40, (1, 2001)), step)
    assert lean_peak < share * peak and lean_sent < 1.1 * sent, (lean_peak / peak, lean_sent / sent)
