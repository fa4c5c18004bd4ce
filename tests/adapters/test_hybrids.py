"""transformers' hybrid models through `shard_input`, and stand-ins for fla's and mamba_ssm's kernels."""

import copy
import sys

import architectures
import pytest
import recurrences
import torch
import transformers
from recurrences import documents, operands
from support import R, S, agree, exhaustive_except, on
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.adapters.kernels import scans
from meshfold.tools.meter import Meter

SMALL = architectures.SMALL | {"initializer_range": 0.2, "max_position_embeddings": 2048, "eos_token_id": None}
BOTH = ["linear_attention", "full_attention"]
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_chunk_size": 32}
MODELS = {
    "qwen3_5_text": {"layer_types": BOTH, "linear_num_key_heads": 2},
    "qwen3_next": {"layer_types": BOTH, "mlp_only_layers": [0, 1]},
    "olmo_hybrid": {"layer_types": BOTH},
    "kimi_linear": {"layer_types": BOTH, "linear_head_dim": 8, "linear_num_heads": 2, "first_k_dense_replace": 2},
    "mamba": {},
    "falcon_mamba": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "mamba2": {"head_dim": 16, "n_groups": 2},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA2,
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def built(name, **changed):
    sizes = architectures.shrunk(transformers.AutoConfig.for_model(name), SMALL, 4)
    config = transformers.AutoConfig.for_model(name, **sizes | MODELS[name] | changed)
    return transformers.AutoModelForCausalLM.from_config(config).float().train()


def step(model, ids, **inputs):
    model.zero_grad()
    loss = model(ids, **{"labels": ids} | inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: x.grad for name, x in model.named_parameters() if x.grad is not None}}


def assert_close(found, expected):
    floor = 1e-6 * max(x.abs().max() for x in expected.values())
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert (found[name] - x).abs().max() <= 1e-3 * x.abs().max() + floor, name


def on_sharded(ranks, model, job, count=3):
    copies = [copy.deepcopy(model) for _ in range(count)]
    return on(ranks, (count,), lambda mesh: job(meshfold.shard_input(copies[mesh.get_local_rank()], mesh)))


@pytest.mark.parametrize("name", exhaustive_except(MODELS, "qwen3_5_text", "mamba", "nemotron_h"))
def test_a_padded_step(ranks, name):
    model, ids = built(name), torch.randint(3, 100, (2, 50))
    mask = (torch.arange(50) >= torch.tensor([[0], [20]])).long()
    for found in on_sharded(ranks, model, lambda model: step(model, ids, attention_mask=mask)):
        assert_close(found, step(model, ids, attention_mask=mask))


@pytest.mark.parametrize("name", exhaustive_except(["qwen3_5_text", "kimi_linear", "mamba", "mamba2"], "mamba2"))
def test_traffic_does_not_grow_and_memory_is_a_share(ranks, name):
    def metered(model, length):
        with Meter() as meter:
            step(model, torch.ones(1, length, dtype=torch.int64))
        return meter.sent, len(meter.transfers), meter.peak_bytes

    model = built(name, num_hidden_layers=1, **{"layer_types": BOTH[:1]} if "layer_types" in MODELS[name] else {})
    for short, long in on_sharded(ranks, model, lambda model: [metered(model, n) for n in (200, 600)], 4):
        assert long[0] <= 1.1 * short[0] and long[1] == short[1]
    assert long[2] < 0.4 * metered(model, 600)[2]


@pytest.mark.parametrize("name", exhaustive_except(["qwen3_5_text", "mamba2"], "qwen3_5_text"))
def test_packed_documents_are_kept_apart(ranks, name):
    """transformers itself needs the libraries' kernels for these, so one process takes the documents one by one."""
    model = built(name, **{"layer_types": BOTH[:1] * 2} if "layer_types" in MODELS[name] else {})
    lengths, ids = torch.tensor([9, 1, 2, 18]), torch.randint(3, 100, (1, 30))
    packing = {
        "seq_idx": torch.arange(4, dtype=torch.int32).repeat_interleave(lengths)[None],
        "cu_seq_lens_q": torch.tensor([0, *lengths.cumsum(0)], dtype=torch.int32),
    }
    expected = torch.cat([model(each).logits for each in ids.split(lengths.tolist(), 1)], 1)
    if name == "mamba2":  # Its model does not pass the packing on to the layers.
        for layer in model.backbone.layers:
            layer.mixer.register_forward_pre_hook(lambda _, args, named: (args, named | packing), with_kwargs=True)
    for found in on_sharded(ranks, model, lambda model: model(ids, **packing).logits.full_tensor()):
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
@pytest.mark.parametrize("name", exhaustive_except(["qwen3_5_text", "kimi_linear", "jamba", "bamba"], "bamba"))
def test_a_cache_is_filled_and_goes_on(ranks, name):
    model, ids = built(name, use_cache=True).eval(), torch.randint(3, 100, (2, 30))

    @torch.no_grad()
    def job(model):
        cache, found = None, []
        for part in ids.split([19, 1, 9, 1], 1):
            output = model(part, cache=cache)
            cache, found = output.cache, [*found, output.logits]
        return [x.full_tensor() if isinstance(x, DTensor) else x for x in found]

    torch.testing.assert_close(on_sharded(ranks, model, job), [job(model)] * 3, rtol=1e-3, atol=1e-4)


def test_the_functions_are_put_back(_threads):
    model = built("mamba")
    file = sys.modules[type(model).__module__]
    stock = file.mamba_selective_scan
    with meshfold.enabled():
        on_sharded(_threads, model, id, 2)
        assert file.mamba_selective_scan.__wrapped__ is stock
    assert file.mamba_selective_scan is stock


def raw(*tensors):
    assert all(type(x) is torch.Tensor and x.numel() for x in tensors)


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False
):
    raw(q, k, v, g, beta)
    assert output_final_state and g.isfinite().all()
    options = {"scale": scale, "initial_state": initial_state, "normalize": use_qk_l2norm_in_kernel}
    return recurrences.gated_delta_rule(q, k, v, g, beta, **options, return_state=True)


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D=None, seq_idx=None, return_final_states=False):
    raw(x, dt, A, B, C)
    assert seq_idx is None or seq_idx.dtype == torch.int32
    return recurrences.mamba2_scan(x, dt, A, B, C, document_ids=seq_idx, return_state=return_final_states)


def selective_scan_fn(u, delta, A, B, C, D=None, z=None):
    raw(u, delta, A, B, C)
    return recurrences.selective_scan(u.mT, delta.mT, A, B.mT, C.mT).mT


@pytest.mark.parametrize("kind", ["delta", "delta_by_channel", "mamba2", "mamba"])
def test_a_rank_runs_the_librarys_kernel(ranks, monkeypatch, kind):
    used = []

    def imported(module, name):
        stand_in = chunk_gated_delta_rule if name == "chunk_kda" else globals()[name]
        return lambda *args, **kwargs: used.append(name) or stand_in(*args, **kwargs)

    monkeypatch.setattr(scans, "DEVICES", {"cpu"})
    monkeypatch.setattr(scans, "_HALVES", [torch.float32])
    monkeypatch.setattr(scans, "_imported", imported)
    name, tensors, state = operands(kind, 9, dtype=torch.float32)
    torch.testing.assert_close(getattr(meshfold.ops, name)(*tensors), getattr(recurrences, name)(*tensors))
    assert len(used) == 1

    def function(*tensors):
        run = getattr(meshfold.ops if isinstance(tensors[0], DTensor) else recurrences, name)
        ids = None if kind == "mamba" else tensors[6]
        return run(*tensors[:5], initial_state=tensors[5], document_ids=ids, return_state=True)

    agree(ranks, function, *((x, S(1) if x.ndim > 2 else R) for x in tensors), (state, R), (documents(9), R))
    assert len(used) >= 4
