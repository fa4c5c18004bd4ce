"""Shard the input of each of transformers' architectures, and compare a training step with one process's.

    python tests/programs/architectures.py [TYPE ...]

Each is built from its default config, made small. The ranks are three threads. All of them take over an hour.
"""

import contextlib
import copy
import inspect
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

RANKS, LENGTH, WORDS, MOST_WEIGHTS = 3, 200, 101, 3e7
MEL_BINS = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size")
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
    "mamba_d_ssm": 64,
    "num_conv_pos_embedding_groups": 2,
    **dict.fromkeys(("mamba_n_heads", "n_mamba_heads", "linear_num_key_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("mamba_d_state", "state_size", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("hidden_size_per_layer_input", "entity_emb_size", "projection_dim", "mamba_d_head"), 16),
    **dict.fromkeys(("vocab_size_per_layer_input", "entity_vocab_size", "src_vocab_size", "tgt_vocab_size"), WORDS),
    **dict.fromkeys(("intermediate_size_mlp", "output_hidden_size", "global_head_dim", "chunk_size"), 32),
}
KINDS = {  # a type that has several heads is tried with the last
    "AutoModel": auto.MODEL_MAPPING_NAMES,
    "AutoModelForSemanticSegmentation": auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES,
    "AutoModelForDepthEstimation": auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForCausalLM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForCTC": auto.MODEL_FOR_CTC_MAPPING_NAMES,
}
HEADS = {name: head for head, names in KINDS.items() for name in names}


def shrunk(config, sizes, narrowing):
    """The arguments that make `config` small, and the configs inside it too."""
    default = config.to_dict()
    changed = {key: new for key, new in sizes.items() if key in default and not isinstance(default[key], list)}
    if "conv_dim" in default:
        changed["conv_dim"] = (16,) * len(default["conv_dim"])
    if isinstance(default.get("depths"), list):  # stages of a vision model, whose widths go with its heads
        changed = {"depths": [1 if narrowing > 1 else 2] * len(default["depths"])}
        for key in {"hidden_sizes", "embed_dims"} & default.keys():
            changed[key] = [size // narrowing for size in default[key]]
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), transformers.PreTrainedConfig):
            changed[key] = type(inner)(**shrunk(inner, sizes, narrowing))
    return changed


def small_configs(name):
    """From the smallest on, since a model's sizes may depend on each other in ways that SMALL does not know."""
    keeping_depth = {key: size for key, size in SMALL.items() if "layer" not in key or size != 2}
    wider = {key: size * 4 if size in (8, 32, 64) else size for key, size in SMALL.items()}
    only_depth = {key: SMALL[key] for key in SMALL.keys() - keeping_depth.keys()} | {"use_cache": False}
    start = {"decoder_start_token_id": 1} if "Seq2Seq" in HEADS[name] else {}
    for sizes, narrowing in (SMALL, 4), (keeping_depth, 2), (wider, 1), (only_depth, 1):
        with contextlib.suppress(Exception):
            yield transformers.AutoConfig.for_model(
                name, **shrunk(transformers.AutoConfig.for_model(name), sizes, narrowing) | start
            )


def candidate_inputs(model, head):
    """Each input with its dim to shard."""
    config, tokens = model.config, torch.randint(3, WORDS, (2, LENGTH))
    size = getattr(getattr(config, "vision_config", config), "image_size", None) or 128
    size = [min(size, 256)] * 2 if isinstance(size, int) else size
    configs = config, getattr(config, "encoder_config", None)
    bins = next((n for key in MEL_BINS for each in configs if (n := getattr(each, key, None))), 80)
    frames = 2 * getattr(config, "max_source_positions", 0) or 401
    video = [((1, getattr(config, "num_frames", 4), 3, *size), 3)]
    shapes = {
        "input_features": [((2, bins, frames), 2), ((2, 401, bins), 1)],
        "input_values": [((2, 16009), 1), ((2, 1, 16009), 2), ((2, 1024, bins), 1)],
        "pixel_values": [((1, 3, *size), 2), *video],
        "pixel_values_videos": video,
    }
    taken = inspect.signature(model.forward).parameters
    targets = {"labels": (tokens[:, :7].clone(), None)} if "Seq2Seq" in head else {}
    if head == "AutoModel" and "decoder_input_ids" in taken:
        targets = {"decoder_input_ids": (tokens[:, :7].clone(), None)}
    text = {"input_ids": (tokens, 1)} | (targets or ({"labels": (tokens.clone(), 1)} if head.endswith("LM") else {}))
    others = [{key: (torch.randn(shape), dim)} for key in shapes if key in taken for shape, dim in shapes[key]]
    if head.endswith("LM") or (head == "AutoModel" and "input_ids" in taken):
        yield text
    yield from (each | targets for each in others)
    yield from (each | text for each in others)


def built(name):
    """The first small model and inputs with which one process takes a step, what that gives, and if it draws noise."""
    head, why = HEADS[name], "no config"
    for config in small_configs(name):
        config.architectures = []  # of several classes, the first
        try:
            with torch.device("meta"):
                if sum(x.numel() for x in getattr(transformers, head).from_config(config).parameters()) > MOST_WEIGHTS:
                    raise ValueError("it stays large")
            model = getattr(transformers, head).from_config(config).float().eval()
        except Exception as error:
            why = repr(error)
            continue
        for inputs in candidate_inputs(model, head):
            try:
                state = torch.get_rng_state()
                wanted, alone = step(copy.deepcopy(model), {key: x for key, (x, _) in inputs.items()})
                assert all(x.isfinite().all() for x in wanted.values())
                return model, inputs, wanted, alone, not torch.equal(state, torch.get_rng_state())
            except Exception as error:
                why = repr(error)
    raise LookupError(why)


def step(model, inputs):
    """The results by name, and the most memory that the step took."""
    with Meter() as meter:
        output = model(**inputs)
        result = next(x for key, x in output.items() if key != "loss" and getattr(x, "requires_grad", False))
        loss = output.loss if "labels" in inputs else (result + 0.5).sin().mean()
        loss.backward()
    found = {"result": result, "loss": loss, **{name: x.grad for name, x in model.named_parameters()}}
    found = {name: x for name, x in found.items() if x is not None and x.numel()}
    whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}
    assert all(type(x.grad) is torch.Tensor for x in model.parameters() if x.grad is not None), "a gradient is sharded"
    return {name: x.detach() for name, x in whole.items()}, meter.peak_bytes


def verdict(ranks, name):
    torch.manual_seed(0)
    try:
        model, inputs, wanted, alone, draws = built(name)
    except LookupError as why:
        return "unbuilt", " ".join(str(why).split())[:120]
    copies = [copy.deepcopy(model) for _ in range(RANKS)]

    def job(mesh):
        placed = {key: x if dim is None else distribute(x, mesh, [Shard(dim)]) for key, (x, dim) in inputs.items()}
        return step(copies[mesh.get_local_rank()], placed)

    with meshfold.enabled(replicate_plain=True):
        outcomes = ranks.run((RANKS,), job)
    if error := next((each for each in outcomes if isinstance(each, BaseException)), None):
        frames = [each for each in traceback.extract_tb(error.__traceback__) if "/transformers/" in each.filename]
        place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "backward"
        return "raises", f"{place} {error!r}"[:200]
    floor = 1e-5 * max(x.abs().max() for key, x in wanted.items() if key not in ("result", "loss"))
    for found, _ in outcomes:
        for key, x in wanted.items():
            if not (found.get(key, torch.zeros(())) - x).abs().max() <= 2e-3 * x.abs().max() + floor:
                return "random" if draws else "wrong", key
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
