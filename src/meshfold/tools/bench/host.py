"""The host's CPU time for a Llama whose tensors are too small to count. A GPU waits whenever this is more than its own.

The ranks are those of PyTorch's fake process group, which sends nothing. A step's peer is Ulysses written by hand, on
plain tensors, and a decoded token's is one process. Both run while meshfold is off.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshfold._switch import enabled
from meshfold._torch.comm import collectives, groups
from meshfold.model.wrap import shard_input
from meshfold.tools.bench.race import Row, Settings

_RANKS, _LENGTH, _WARMING = 8, 64, 2
_SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 16, "head_dim": 4}


def _traded(x: Tensor, split: int, joined: int) -> Tensor:
    pieces = x.unflatten(split, (_RANKS, -1)).movedim(split, 0).contiguous()
    return collectives.recorded_all_to_all(pieces).movedim(0, joined).flatten(joined, joined + 1)


def _ulysses(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: None, **given: Any) -> Any:
    query, key, value = (_traded(x.transpose(1, 2), 2, 1).transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=given["scaling"], enable_gqa=True)
    return _traded(output.transpose(1, 2), 1, 2), None


def _llama(attention: str, layers: int) -> Any:
    import transformers

    transformers.AttentionInterface.register("meshfold_ulysses", _ulysses)
    sizes = _SIZES | {"num_key_value_heads": 8, "num_hidden_layers": layers, "use_cache": False}
    config = transformers.AutoConfig.for_model("llama", **sizes, attn_implementation=attention)
    return transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]


def _step(model: Any, length: int) -> None:
    ids = torch.zeros(1, length, dtype=torch.long)
    model(input_ids=ids, labels=ids).loss.backward()
    model.zero_grad()


@torch.no_grad()
def _decoding(model: Any) -> Callable[[], object]:
    ids = torch.zeros(1, _LENGTH, dtype=torch.long)
    cache = model(input_ids=ids, use_cache=True).past_key_values
    return torch.no_grad()(partial(model, input_ids=ids[:, :1], past_key_values=cache, use_cache=True))


def _seconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    call()
    return time.process_time() - started


def _in_turns(rounds: int, *calls: Callable[[], object]) -> list[float]:
    found = [[*map(_seconds, calls)] for _ in range(_WARMING + rounds)]
    return [*map(statistics.median, zip(*found[_WARMING:], strict=True))]


@contextmanager
def _as_last_rank() -> Iterator[DeviceMesh]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with groups.pretending(_RANKS, _RANKS - 1):
            yield DeviceMesh("cpu", list(range(dist.get_world_size())))
    finally:
        torch.set_num_threads(threads)


def measured(settings: Settings) -> Iterator[Row]:
    layers, lengths = max(8 // settings.shrink, 1), itertools.count(_LENGTH + 1)
    in_turns = partial(_in_turns, 4 * settings.rounds)
    with _as_last_rank() as mesh, enabled():  # Afterwards meshfold is off again.
        model, ulysses = shard_input(_llama("sdpa", layers), mesh), _llama("meshfold_ulysses", layers)
        by_hand, repeated, new = in_turns(
            partial(_step, ulysses, _LENGTH // _RANKS),
            partial(_step, model, _LENGTH),
            lambda: _step(model, next(lengths)),
        )
        alone, token = in_turns(_decoding(_llama("sdpa", layers)), _decoding(model))
    rows = {"a step": (by_hand, repeated), "a step at a new length": (by_hand, new), "a decoded token": (alone, token)}
    for work, (peer, ours) in rows.items():
        yield {"work": work, "peer seconds": peer, "meshfold seconds": ours, "times as long ratio": ours / peer}
