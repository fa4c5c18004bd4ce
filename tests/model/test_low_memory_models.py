"""`low_memory` on real ranks and whole models, and what `explain` says of their memory."""

import copy
import re

import pytest
import torch
import transformers
from support import exhaustive_except, may_gather, on
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import meshfold
from meshfold._torch.patches import replacing
from meshfold.local import matmul
from meshfold.tools.bench.race import peak_bytes
from meshfold.tools.memory import peak_of

SMALL = {"vocab_size": 200, "hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False, "tie_word_embeddings": True}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IDS = torch.randint(3, 200, (2, 37), generator=torch.Generator().manual_seed(0))


def built(kind="llama", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | config)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def in_tiny_blocks():
    return replacing(matmul, "FEWEST_ELEMENTS", (64, 64))


def step(model):
    """With the model's own loss and one of the caller's. The logits are read again after the backward."""
    output = model(input_ids=IDS, labels=IDS)
    loss = output.loss + (output.logits[:, :-1] / 2).log_softmax(-1).gather(-1, IDS[:, 1:, None]).mean() / 3
    loss.backward()
    return [whole(x) for x in (loss, output.logits.amax(-1), *(weight.grad for weight in model.parameters()))]


def under_fsdp(mesh, how):
    expected, model = (
        step(built(tie_word_embeddings=how != "a head of its own")),
        built(tie_word_embeddings=how != "a head of its own"),
    )
    if how == "checkpoints":
        model.activation_checkpointing_enable()
    for part in (*model.model.layers, *[model.lm_head] * (how == "a head of its own"), model):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    with in_tiny_blocks(), meshfold.enabled(strict=True):
        torch.testing.assert_close(step(meshfold.shard_input(model, mesh, low_memory=True)), expected)


@pytest.mark.parametrize("how", exhaustive_except(["checkpoints", "a head of its own"], "checkpoints"))
def test_fsdp_may_free_the_weights_that_logits_come_from(gloo, how):
    on(gloo, (2,), lambda mesh: under_fsdp(mesh, how))


def with_dropout(mesh):
    """It is the same with and without the option. A hook sees each call once, and whole."""
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(8, 2, 40, dropout=0.3, batch_first=True), torch.randn(2, 30, 8)
    layer.self_attn.dropout = 0.0
    found = []
    for low_memory in (False, True):
        model, seen = meshfold.shard_input(copy.deepcopy(layer), mesh, low_memory=low_memory), []
        model.linear1.register_forward_hook(lambda _, args, y, seen=seen: seen.append(whole(y.detach().amax(-1))))
        torch.manual_seed(1)
        with in_tiny_blocks(), meshfold.enabled():
            (y := model(x)).sin().sum().backward()
            found.append([whole(y), seen, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_dropout_and_hooks_behave_as_without_the_option(gloo):
    on(gloo, (2,), with_dropout)


@pytest.mark.exhaustive
@pytest.mark.parametrize(  # Gemma 2's eager attention has too few scores here to be a formula, so it gathers its keys.
    "kind", [pytest.param("gemma2", marks=may_gather), "gpt2", "phi3", "qwen3", "mixtral", "gpt_neox"]
)
def test_other_architectures(ranks, kind):
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = built(kind, **quiet)
    model.activation_checkpointing_enable()
    expected = step(copy.deepcopy(model))
    with in_tiny_blocks():
        found = on(ranks, (2,), lambda mesh: step(meshfold.shard_input(copy.deepcopy(model), mesh, low_memory=True)))
    torch.testing.assert_close(found[0], expected)


def real_peak(mesh, low_memory):
    model = meshfold.shard_input(built(vocab_size=2000, intermediate_size=1024), mesh, low_memory=low_memory)
    ids = torch.ones(1, 2048, dtype=torch.int64)
    return sum(x.nbytes for x in model.parameters()) + peak_bytes(lambda: model(ids, labels=ids).loss.backward())


@pytest.mark.exhaustive
@pytest.mark.parametrize("low_memory", [False, True])
def test_meta_tensors_predict_the_peak(gloo, low_memory):
    real = on(gloo, (2,), lambda mesh: real_peak(mesh, low_memory))[0]
    with meshfold.imagined_mesh([2], "cpu") as mesh, torch.device("meta"):
        model = meshfold.shard_input(built(vocab_size=2000, intermediate_size=1024), mesh, low_memory=low_memory)
        ids = torch.ones(1, 2048, dtype=torch.int64)
        assert peak_of(model, ids, labels=ids).nbytes == pytest.approx(real, rel=0.1)


def test_explain_names_the_line_that_holds_the_most(capsys):
    ids, peaks = torch.zeros(1, 1 << 16, dtype=torch.int64, device="meta"), []
    with meshfold.imagined_mesh([8]) as mesh:
        with torch.device("meta"):
            model = built(vocab_size=20_000, num_hidden_layers=1, num_attention_heads=8, num_key_value_heads=8)
        model.activation_checkpointing_enable(offload=True)
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        for low_memory in (False, True):
            meshfold.explain(meshfold.shard_input(model, mesh, low_memory=low_memory), input_ids=ids, labels=ids)
            text = capsys.readouterr().out
            number, unit = re.search(r"peak of a rank is ([\d.]+) ([MG])B", text).groups()
            peaks.append(float(number) * {"M": 1e6, "G": 1e9}[unit])
            assert re.search(r"offloads up to 524 kB", text), text
            assert re.search(r"line\n.*cross_entropy.*loss_utils.py:\d+", text), text
    logits = (1 << 13) * 20_000 * 4
    assert 2 * logits < peaks[0] < 4.1 * logits and peaks[1] < logits
    assert all(weight.grad is None for weight in model.parameters()) and not torch.distributed.is_initialized()


@pytest.mark.parametrize(("shape", "device"), [([], "cuda"), ([0], "cuda"), ([1 << 18], "cuda"), ([2], "tpu")])
def test_an_impossible_mesh_is_refused(shape, device):
    with pytest.raises(ValueError, match="imagined_mesh needs"), meshfold.imagined_mesh(shape, device):
        pass
