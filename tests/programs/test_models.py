"""Unchanged models of transformers, with their input sharded, their weights, or both."""

import architectures
import pytest
import torch
import transformers
from support import R, S, on
from torch.distributed import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshfold

pytestmark = pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")

ROWWISE = ("o_proj", "down_proj")


@pytest.mark.parametrize("name", ["mistral", "qwen3_moe", "roberta", "t5"])
def test_an_architecture_takes_a_share_of_the_memory(_threads, name):
    found = architectures.verdict(_threads, name, 3)
    assert found.kind == "right" and float(found.detail.split()[0]) < 0.6 and found.growth.startswith("linear"), found


def llama():
    """With a tied head, and no count that 2 or 3 ranks divide in the same way."""
    sizes = {"vocab_size": 37, "hidden_size": 40, "intermediate_size": 23, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 10, "num_key_value_heads": 5, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**sizes, **heads, use_cache=False)
    return transformers.LlamaForCausalLM(config), torch.randint(0, 37, (2, 19))


def step(model, ids):
    loss = model(ids, labels=ids).loss
    loss.backward()
    found = {"loss": loss.detach(), **{name: each.grad for name, each in model.named_parameters()}}
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}


def test_tensor_parallel_by_pytorchs_styles(gloo):
    model, ids = llama()

    def job(mesh):
        column, row = ColwiseParallel(use_local_output=False), RowwiseParallel(use_local_output=False)
        plan = {name: row if name.endswith(ROWWISE) else column for name, _ in model.named_modules() if "_proj" in name}
        plan |= {"model.embed_tokens": RowwiseParallel(input_layouts=R, use_local_output=False), "lm_head": column}
        parallelize_module(model, mesh, plan)
        model.lm_head.weight = model.model.embed_tokens.weight
        with meshfold.enabled(strict=True, replicate_plain=True):
            return step(model, ids)

    torch.testing.assert_close(on(gloo, (3,), job), [step(model, ids)] * 3)


@pytest.mark.parametrize("on_whole_mesh", [False, True])
def test_tensor_and_sequence_parallel_at_once(gloo, on_whole_mesh):
    model, ids = llama()

    def job(_):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp"))
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                sharded = distribute_tensor(module.weight.detach(), mesh["tp"], [S(int(name.endswith(ROWWISE)))])
                module.weight = torch.nn.Parameter(sharded)
        model.lm_head.weight = model.model.embed_tokens.weight
        tokens = distribute_tensor(ids, *((mesh, [S(1), R]) if on_whole_mesh else (mesh["cp"], [S(1)])))
        with meshfold.enabled(replicate_plain=True):
            assert model(tokens).logits.placements[0] == S(1)
            return step(model, tokens)

    torch.testing.assert_close(on(gloo, (4,), job), [step(model, ids)] * 4)


def test_the_report_names_the_module_and_its_line(gloo):
    model, ids = llama()

    def job(mesh):
        with meshfold.enabled(replicate_plain=True), meshfold.traffic() as found:
            step(model, distribute_tensor(ids, mesh, [S(1)], src_data_rank=None))
        return [(row.op, row.line.rpartition(":")[0], row.module) for row in found.by_line], str(found)

    rows, text = on(gloo, (2,), job)[0]
    attention, file = "LlamaForCausalLM.model.layers.*.self_attn", "transformers/integrations/sdpa_attention.py"
    assert {(f"scaled_dot_product_attention{each}", file, attention) for each in ("", " backward")} <= set(rows)
    assert ("linear backward", "transformers/models/llama/modeling_llama.py", f"{attention}.q_proj") in rows
    assert f" in {attention}" in text
