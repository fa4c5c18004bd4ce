"""Unchanged models of transformers, checkpointed, on a padded batch. Without transformers they are skipped."""

import importlib
import importlib.util
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshfold.tools.device_check import training
from meshfold.tools.device_check.workers import Record


def _llama(transformers: Any, is_large: bool) -> tuple[Any, int]:
    """Its 6 heads do not divide among 4 ranks, and its mask is boolean."""
    width, words = (768, 16384) if is_large else (48, 50)
    sizes = {"vocab_size": words, "hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config), 8190 if is_large else 70


def _t5(transformers: Any, is_large: bool) -> tuple[Any, int]:
    """Its 3 heads take the ring, with a learned bias that holds `finfo.min` at the padding."""
    head_size, words = (64, 4096) if is_large else (8, 50)
    sizes = {"vocab_size": words, "d_model": 3 * head_size, "d_kv": head_size, "d_ff": 6 * head_size, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=3, dropout_rate=0.0, decoder_start_token_id=0)
    config.feed_forward_proj, config.dense_act_fn = "gelu", "gelu"  # a ReLU's gradient jumps with the rounding
    return transformers.T5ForConditionalGeneration(config), 2046 if is_large else 70


def _hybrid(kind: str, transformers: Any, is_large: bool) -> tuple[Any, int]:
    """A recurrent layer, and then one of attention. On a GPU it uses fla or mamba_ssm where those are installed."""
    head, words = (128, 16384) if is_large else (8, 50)
    sizes = {"vocab_size": words, "hidden_size": 4 * head, "intermediate_size": 8 * head, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    own: dict[str, Any]
    if kind == "bamba":
        own = {"attn_layer_indices": [1], "mamba_n_heads": 16, "mamba_d_head": head // 2, "mamba_d_state": head}
    else:
        own = {"layer_types": ["linear_attention", "full_attention"], "head_dim": head, "linear_num_key_heads": 3}
        own |= {"linear_num_value_heads": 6, "linear_key_head_dim": head, "linear_value_head_dim": head}
    config = transformers.AutoConfig.for_model(kind, **sizes, **own)
    return transformers.AutoModelForCausalLM.from_config(config), 4094 if is_large else 70


def _train(mesh: DeviceMesh, build: Any, is_reentrant: bool, dtype: torch.dtype, low_memory: bool = False) -> Record:
    if not importlib.util.find_spec("transformers"):
        return {"verdict": "skipped", "message": "transformers is not installed"}
    with torch.device(mesh.device_type):
        model, length = build(importlib.import_module("transformers"), mesh.device_type == "cuda")
    model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    tokens, is_real = training.padded_batch(model.config.vocab_size, length, mesh.device_type)
    targets = tokens[:, : length // 8].clone()

    def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
        labels = targets if build is _t5 else tokens.masked_fill(~is_real, -100)
        loss: Tensor = model(tokens, attention_mask=is_real.long(), labels=labels, use_cache=False).loss
        return loss

    return training.compare(mesh, model, loss_of, tokens, dtype, low_memory)


check_llama = partial(_train, build=_llama, is_reentrant=False, dtype=torch.bfloat16)
check_llama_reentrant = partial(_train, build=_llama, is_reentrant=True, dtype=torch.float32)
check_llama_low_memory = partial(_train, build=_llama, is_reentrant=False, dtype=torch.float32, low_memory=True)
check_qwen3_5 = partial(_train, build=partial(_hybrid, "qwen3_5_text"), is_reentrant=False, dtype=torch.bfloat16)
check_bamba = partial(_train, build=partial(_hybrid, "bamba"), is_reentrant=False, dtype=torch.bfloat16)
check_t5 = partial(_train, build=_t5, is_reentrant=False, dtype=torch.float32)
