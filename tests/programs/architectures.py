"""Run each of transformers' architectures through `shard_input`, and compare a training step with one process's.

    python tests/programs/architectures.py [--text | --others] [TYPE ...]

Each is built from its default config, made small, and runs in training mode with its dropout set to 0. The ranks are
threads. A text model gets a padded batch, and then one that is three times as long, to see how its memory grows.
"""

import argparse
import contextlib
import copy
import inspect
import re
import time
import traceback
import warnings
import weakref
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers.models.auto import modeling_auto as auto

import meshfold
from meshfold._torch import dispatch
from meshfold.engine.arguments import tensors_in
from meshfold.mesh.plan import reports
from meshfold.ops.sdpa import tiles
from meshfold.ops.sdpa.masks import survey
from meshfold.tools.meter import Listener
from meshfold.tools.simulation import HangError, simulated_ranks

RANKS, LENGTH, LONGER, WORDS, MOST_WEIGHTS = 2, 320, 3, 101, 3e7
MOST_GROWTH = 1.1 * LONGER  # of the peak, and of the largest tensor
MOST_SECONDS = 20  # of the processor, for one step of all ranks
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
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"), 1024),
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
    changed |= {
        key: 0.0
        for key, value in default.items()
        if type(value) is float and re.search("drop|jitter|mask_.*_prob", key)
    }
    if "conv_dim" in default:
        changed["conv_dim"] = (16,) * len(default["conv_dim"])
    if isinstance(default.get("depths"), list):  # stages of a vision model, whose widths go with its heads
        changed = {key: value for key, value in changed.items() if key not in sizes}
        changed |= {"depths": [1 if narrowing > 1 else 2] * len(default["depths"])}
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


def candidate_inputs(model, head, length=LENGTH):
    """Each input with its dim to shard."""
    config, tokens = model.config, torch.randint(3, WORDS, (2, length))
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
    if "attention_mask" in taken:
        text["attention_mask"] = (torch.arange(length) < torch.tensor([[length], [length * 3 // 4]])).long(), None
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
            model = getattr(transformers, head).from_config(config).float().train()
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


class Memory(Listener):
    """The most that a rank's tensors take at once, and the largest of them."""

    def __init__(self):
        super().__init__()
        self.peak = self.largest = self._held = 0
        self._live, self._deadline = set(), time.process_time() + MOST_SECONDS

    def run(self, func, args, kwargs):
        if time.process_time() > self._deadline:
            raise TimeoutError
        result = func(*args, **kwargs)
        is_new = not (func.is_view or dispatch.mutates(func))
        for x in tensors_in(result) if is_new else ():
            if type(x) is torch.Tensor and not (x.is_meta or x.is_sparse):
                self._hold(x.untyped_storage())
        return result

    def _hold(self, storage):
        if id(storage) not in self._live:
            self._live.add(id(storage))
            self._held += storage.nbytes()
            self.peak, self.largest = max(self.peak, self._held), max(self.largest, storage.nbytes())
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key, size):
        self._live.discard(key)
        self._held -= size


def step(model, inputs, is_measured=True):
    """The results by name, and the memory that the step took."""
    with Memory() if is_measured else contextlib.nullcontext() as memory:
        output = model(**inputs)
        result = next(x for key, x in output.items() if key != "loss" and getattr(x, "requires_grad", False))
        loss = output.loss if "labels" in inputs else (result + 0.5).sin().mean()
        loss.backward()
    found = {"result": result, "loss": loss, **{name: x.grad for name, x in model.named_parameters()}}
    found = {name: x for name, x in found.items() if x is not None and x.numel()}
    whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}
    assert all(type(x.grad) is torch.Tensor for x in model.parameters() if x.grad is not None), "a gradient is sharded"
    return {name: x.detach() for name, x in whole.items()}, memory


class Failure(Exception):
    """Its arguments are a kind of verdict and a detail."""


def place_in_model(frames):
    frames = [each for each in frames if "/transformers/" in each.filename]
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "backward"


def sharded_step(ranks, count, model, inputs):
    """What `step` gives on each rank, and the first call that needed the values of a deferred tensor."""
    copies, misses = [copy.deepcopy(model) for _ in range(count)], []
    dims = {key: dim for key, (_, dim) in inputs.items() if dim is not None}

    def job(mesh):
        own = meshfold.shard_input(copies[mesh.get_local_rank()], mesh, dims)
        return step(own, {key: x.clone() for key, (x, _) in inputs.items()}, is_measured=mesh.get_local_rank() == 0)

    def report(description, advice=""):
        if " on each rank" in description:
            misses.append(f"{description.partition(' needs')[0]} at {place_in_model(traceback.extract_stack())}")

    # With their usual size, attention's tiles would still grow at these lengths.
    small = [mock.patch.object(module, "_ELEMENTS", (1 << n, 1 << n)) for module, n in ((survey, 15), (tiles, 17))]
    with meshfold.enabled(), mock.patch.object(reports, "report", report), small[0], small[1]:
        outcomes = ranks.run((count,), job)
    errors = [each for each in outcomes if isinstance(each, BaseException)]
    if any(isinstance(each, TimeoutError) for each in errors):
        raise Failure("slow", "")
    if error := min(errors, key=lambda each: isinstance(each, HangError), default=None):
        raise Failure("raises", f"{place_in_model(traceback.extract_tb(error.__traceback__))} {error!r}"[:200])
    return outcomes, next(iter(misses), "")


class Verdict(NamedTuple):
    kind: str
    detail: str
    growth: str = ""  # for a text model that is right


def growth(ranks, count, model, head, short):
    try:
        outcomes, miss = sharded_step(ranks, count, model, next(candidate_inputs(model, head, LONGER * LENGTH)))
    except Failure as failure:
        return "unmeasured: " + " ".join(failure.args)
    peak, largest = outcomes[0][1].peak / short.peak, outcomes[0][1].largest / short.largest
    is_linear = max(peak, largest) <= MOST_GROWTH and not miss
    return f"{'linear' if is_linear else 'faster'}: peak x{peak:.1f}, largest x{largest:.1f} {miss}"


def verdict(ranks, name, count=RANKS):
    torch.manual_seed(0)
    try:
        model, inputs, wanted, alone, draws = built(name)
        outcomes, _ = sharded_step(ranks, count, model, inputs)
    except LookupError as why:
        return Verdict("unbuilt", " ".join(str(why).split())[:120])
    except Failure as failure:
        return Verdict(*failure.args)
    floor = 1e-5 * max(x.abs().max() for key, x in wanted.items() if key not in ("result", "loss"))
    for found, _ in outcomes:
        for key, x in wanted.items():
            if not (found.get(key, torch.zeros(())) - x).abs().max() <= 2e-3 * x.abs().max() + floor:
                return Verdict("random" if draws else "wrong", key)
    memory, is_text = outcomes[0][1], all(key.endswith(("ids", "labels", "mask")) for key in inputs)
    grown = growth(ranks, count, model, HEADS[name], memory) if is_text else ""
    return Verdict("right", f"{memory.peak / alone.peak:.2f} of the memory", grown)


def takes_text(name):
    if HEADS[name] != "AutoModel":
        return HEADS[name].endswith("LM")
    classes = KINDS["AutoModel"][name]
    with contextlib.suppress(Exception):
        model = getattr(transformers, classes if isinstance(classes, str) else classes[0])
        return [*inspect.signature(model.forward).parameters][1] == "input_ids" and not model.config_class.sub_configs
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(HEADS))
    parser.add_argument("--text", action="store_true", help="only language models")
    parser.add_argument("--others", action="store_true", help="all but those")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    torch.set_num_threads(1)
    tally = Counter()
    with simulated_ranks([(RANKS,)]) as threads:
        for each in options.types:
            if (options.text or options.others) and takes_text(each) != options.text:
                continue
            began, found = time.process_time(), verdict(threads, each)
            tally.update(filter(None, [found.kind, found.growth.partition(":")[0]]))
            print(
                f"{each:28} {found.kind:8} {time.process_time() - began:4.1f} s  {found.detail}  {found.growth}",
                flush=True,
            )
    print(dict(tally))
