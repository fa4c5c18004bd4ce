"""Shard the input of each of transformers' architectures, and compare a training step with one process's.

    python tests/programs/architectures.py [TYPE ...]

Each is built from its default config, made small. The ranks are three threads.
"""

import copy
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from torch.distributed.tensor import DTensor, Shard
from transformers.models.auto import modeling_auto as auto

import meshfold
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute
from meshfold.tools.simulation import simulated_ranks

RANKS, LENGTH, WORDS, MOST_WEIGHTS = 3, 200, 101, 3e6
SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim", "dim", "embedding_size"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "n_inner", "d_inner", "ffn_hidden_size"), 64),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "hidden_dim", "dff"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_experts_per_tok", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"), 8),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "rotary_dim"), 8),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 256),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "bos_token_id"), 1),
    "vocab_size": WORDS,
    "pad_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "use_cache": False,
    "sliding_window": 24,
    "conv_dim": (16,) * 7,
    "num_conv_pos_embedding_groups": 2,
}
KINDS = {
    "AutoModelForCausalLM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForCTC": auto.MODEL_FOR_CTC_MAPPING_NAMES,
}
HEADS = {name: head for head, names in KINDS.items() for name in names}


def small_config(name):
    default = transformers.AutoConfig.for_model(name).to_dict()
    changed = {key: new for key, new in SMALL.items() if key in default and not isinstance(default[key], list)}
    changed |= {"conv_dim": SMALL["conv_dim"]} if "conv_dim" in default else {}
    if "depths" in default:  # stages of a vision model, whose widths go with its heads
        changed = {"depths": [1] * len(default["depths"])}
        for key in {"hidden_sizes", "embed_dims"} & default.keys():
            changed[key] = [size // 4 for size in default[key]]
    changed |= {"decoder_start_token_id": 1} if HEADS[name].endswith("Seq2SeqLM") else {}
    return transformers.AutoConfig.for_model(name, **changed)


def built(name):
    """The model, and its inputs with the dim to shard."""
    head, config = HEADS[name], small_config(name)
    with torch.device("meta"):
        if sum(x.numel() for x in getattr(transformers, head).from_config(config).parameters()) > MOST_WEIGHTS:
            raise ValueError("it stays large")
    model, tokens = getattr(transformers, head).from_config(config).float().eval(), torch.randint(3, WORDS, (2, LENGTH))
    if head.endswith("CTC"):
        return model, {"input_values": (torch.randn(2, 16009), 1)}
    if head.endswith("Classification"):
        size = getattr(config, "image_size", 128)
        return model, {"pixel_values": (torch.randn(1, 3, *([size] * 2 if isinstance(size, int) else size)), 2)}
    labels = (tokens[:, :7].clone(), None) if "Seq2Seq" in head else (tokens.clone(), 1)
    return model, {"input_ids": (tokens, 1), "labels": labels}


def step(model, inputs):
    """The results by name, and the most memory that the step took."""
    with Meter() as meter:
        output = model(**inputs)
        loss = output.loss if "labels" in inputs else (output.logits + 0.5).sin().mean()
        loss.backward()
    found = {"logits": output.logits, "loss": loss, **{name: x.grad for name, x in model.named_parameters()}}
    found = {name: x for name, x in found.items() if x is not None and x.numel()}
    whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}
    assert all(type(x.grad) is torch.Tensor for x in model.parameters() if x.grad is not None), "a gradient is sharded"
    return {name: x.detach() for name, x in whole.items()}, meter.peak_bytes


def verdict(ranks, name):
    torch.manual_seed(0)
    try:
        model, inputs = built(name)
        copies = [copy.deepcopy(model) for _ in range(RANKS)]
        wanted, alone = step(model, {key: x for key, (x, _) in inputs.items()})
        assert all(x.isfinite().all() for x in wanted.values())
    except Exception:
        return "unbuilt", ""

    def job(mesh):
        placed = {key: x if dim is None else distribute(x, mesh, [Shard(dim)]) for key, (x, dim) in inputs.items()}
        return step(copies[mesh.get_local_rank()], placed)

    with meshfold.enabled(replicate_plain=True):
        outcomes = ranks.run((RANKS,), job)
    if error := next((each for each in outcomes if isinstance(each, BaseException)), None):
        frames = [each for each in traceback.extract_tb(error.__traceback__) if "/transformers/" in each.filename]
        place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "backward"
        return "raises", f"{place} {error!r}"[:200]
    floor = 1e-5 * max(x.abs().max() for key, x in wanted.items() if key not in ("logits", "loss"))
    for found, _ in outcomes:
        for key, x in wanted.items():
            if not (found.get(key, torch.zeros(())) - x).abs().max() <= 2e-3 * x.abs().max() + floor:
                return "wrong", key
    return "right", f"{max(peak for _, peak in outcomes) / alone:.2f} of the memory"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    torch.set_num_threads(1)
    tally = Counter()
    with simulated_ranks([(RANKS,)]) as threads:
        for each in sys.argv[1:] or sorted(HEADS):
            kind, detail = verdict(threads, each)
            tally[kind] += 1
            print(f"{each:28} {kind:8} {detail}", flush=True)
    print(dict(tally))
