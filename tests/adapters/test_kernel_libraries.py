"""flash_attn and Liger on stand-ins, and `varlen_attn`, TRL and bitsandbytes on their own code."""

import copy

import pytest
import stand_ins
import torch
import transformers
from stand_ins import CALLS
from support import R, S, agree, collectives, exhaustive_except, leaf, on, placements_of, sent
from torch.distributed.tensor import DTensor
from torch.nn.attention import varlen

import meshfold
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

ENDS = torch.tensor([0, 5, 6, 14], dtype=torch.int32)


@pytest.fixture
def declared(ranks):
    on(ranks, (1,), lambda mesh: meshfold.shard_input(torch.nn.Identity(), mesh))
    return ranks


def flash_options(dropout=0.0, scale=None, causal=False, window=(-1, -1), cap=0.0, slopes=None, lse=False):
    return dropout, scale, causal, window, cap, slopes, False, lse


# The options, and whether meshfold's attention takes the call.
FLASH = {
    "causal": ({"causal": True, "scale": 0.3}, True),
    "full": ({}, True),
    "causal window": ({"causal": True, "window": (3, 3)}, True),
    "window": ({"window": (2, 2)}, True),
    "lopsided window": ({"window": (1, 4)}, False),
    "capped with slopes": ({"causal": True, "cap": 0.5, "slopes": torch.rand(4).double()}, False),
}


@pytest.mark.parametrize("form", ["batch", "documents", "packed"])
@pytest.mark.parametrize("name", exhaustive_except(FLASH, "causal window", "capped with slopes"))
def test_flash_attention(declared, name, form):
    options, is_ours = flash_options(**FLASH[name][0]), FLASH[name][1]
    call, shapes, dim = {
        "batch": (lambda *x: stand_ins.flash(*x, *options, True), [(2, 14, n, 4) for n in (4, 2, 2)], 1),
        "packed": (lambda x: stand_ins.flash_packed(x, *options, True), [(2, 14, 3, 4, 4)], 1),
        "documents": (
            lambda *x: stand_ins.flash_varlen(*x, ENDS, ENDS.clone(), 8, 8, *options, None, True),
            [(14, n, 4) for n in (4, 2, 2)],
            0,
        ),
    }[form]
    CALLS.clear()
    seen = agree(declared, call, *((leaf(*shape), S(dim)) for shape in shapes), mesh=(3,))
    assert placements_of(seen) == (S(dim),)
    assert len(CALLS) == (1 if is_ours else 4)


@pytest.mark.parametrize("queries", [1, 6])
def test_flash_masks_start_from_the_last_key(declared, queries):
    options = flash_options(causal=True, lse=queries > 1)
    placed = (leaf(1, queries, 4, 4), S(1) if queries > 1 else R), (leaf(1, 9, 4, 4), S(1)), (leaf(1, 9, 4, 4), S(1))
    agree(declared, lambda *x: stand_ins.flash(*x, *options, True), *placed, mesh=(2,))


def test_heads_on_other_ranks_drop_other_scores(gloo):
    def job(mesh):
        meshfold.shard_input(torch.nn.Identity(), mesh)
        torch.manual_seed(0)
        x = distribute(torch.ones(1, 16, 2, 4), mesh, [S(1)])
        return stand_ins.flash(x, x, x, *flash_options(dropout=0.5, cap=1.0), True).full_tensor()

    assert not torch.equal(*on(gloo, (2,), job)[0].unbind(2))


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 0)])
def test_varlen_attn(declared, window):
    def call(q, k, v):
        if isinstance(q, DTensor):
            return varlen.varlen_attn(q, k, v, ENDS, ENDS, 8, 8, window_size=window)
        return stand_ins.attended_by_document(q, k, v, ENDS, ENDS, None, False, window, 0, None)

    assert placements_of(agree(declared, call, *((leaf(14, 2, 4), S(0)) for _ in range(3)))) == (S(0),)


def test_ligers_row_wise_kernels_send_nothing(declared):
    def call(x, weight, angles):
        x = stand_ins.swiglu(stand_ins.rms_norm(x, weight, 1e-6, 1.0), stand_ins.rms_norm(x, None, 1e-6))
        return stand_ins.rope(x.transpose(1, 2), x[:, :, :1].transpose(1, 2), angles.cos(), angles.sin())

    seen = agree(declared, call, (leaf(2, 5, 3, 4), S(1)), (leaf(4), R), (torch.randn(1, 5, 4).double(), R))
    assert collectives(seen) == 0
    assert placements_of(seen) == (S(2),)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ligers_losses(declared, reduction, is_weighted):
    """One rank has no tokens, and another only ignored ones."""
    labels, weights = torch.tensor([1, 0, 4, -100, -100, -100, 2, -100, 2]), torch.rand(5) if is_weighted else None
    options = weights, -100, 0.1, 0.2, reduction, None, True

    def call(x, head, bias, labels):
        fused = stand_ins.linear_cross_entropy(x, head, labels, bias, *options, None, False, True, True)
        return fused, stand_ins.cross_entropy(x, labels, *options)

    x, head, bias = (leaf(*shape, dtype=torch.float32) for shape in ((9, 5), (5, 5), (5,)))
    assert sent(agree(declared, call, (x, S(0)), (head, R), (bias, R), (labels, R))) < 8000


def llama(**sizes):
    sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1} | sizes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))


def compare_step(ranks, build, **options):
    """Gives a rank's largest share of one process's memory."""
    ids = torch.randint(200, (2, 601))
    models, labels = [build() for _ in range(5)], ids.masked_fill(ids < 40, -100)

    def step(model):
        with Meter() as meter:
            (loss := model(input_ids=ids, labels=labels, **options).loss).backward()
        return [loss, *(x.grad for x in model.parameters() if x.requires_grad)], meter.peak_bytes

    with meshfold.enabled(strict=True):
        found = on(ranks, (4,), lambda mesh: step(meshfold.shard_input(models[mesh.get_local_rank()], mesh)))
    expected, alone = step(models[4])
    torch.testing.assert_close([each for each, _ in found], [expected] * 4, rtol=1e-3, atol=1e-5)
    return max(peak for _, peak in found) / alone


def test_trls_fused_head_stays_sharded(ranks):
    add_fused_lm_head, model = pytest.importorskip("trl.trainer.utils").add_fused_lm_head, llama()

    def build():
        add_fused_lm_head(made := copy.deepcopy(model), outputs=("log_probs", "entropy", "is_top1"))
        return made

    assert compare_step(ranks, build, fused_lm_head=True) < 0.4


@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_lora_model_stays_sharded(ranks, tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    peft = pytest.importorskip("peft")
    llama().save_pretrained(tmp_path)

    def build():
        torch.manual_seed(0)
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map="cpu"
        )
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()

    assert compare_step(ranks, build) < 0.4


@pytest.mark.exhaustive
def test_ranks_take_the_first_ones_scales_and_all_ranks_outliers(ranks):
    bnb = pytest.importorskip("bitsandbytes")

    def build():
        eight = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=6.0)
        return (
            torch.nn.Sequential(eight, bnb.nn.Linear4bit(64, 8, quant_type="nf4"))
            .to("cpu")
            .eval()
            .requires_grad_(False)
        )

    x, models = torch.randn(1, 70, 64), [build(), build()]
    x[0, 0, 3], models[0][1].training, models[1][1].training = 20, True, True
    found = on(ranks, (2,), lambda mesh: meshfold.shard_input(models[mesh.get_local_rank()], mesh)(x).full_tensor())
    torch.testing.assert_close(found, [models[0][1](models[0][0](x))] * 2)
