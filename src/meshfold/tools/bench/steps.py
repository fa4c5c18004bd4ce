"""Training steps of unchanged transformers models through `shard_input`, against a perfect split of one process's."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshfold._switch import enabled
from meshfold.model.wrap import shard_input
from meshfold.tools.bench.race import Contender, Row, peak_bytes, race, require_agreement
from meshfold.tools.bench.sharded import Arena
from meshfold.tools.meter import Meter

_SIZES = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1 << 16,
    "use_cache": False,
}


class Job(NamedTuple):
    name: str
    kind: str  # of transformers' model
    length: int
    config: dict[str, Any]
    inputs: Callable[[int], dict[str, Tensor]] = lambda length: {}  # besides the tokens


JOBS = [Job("Llama", "llama", 4099, {})]


def _built(job: Job, device: str) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(job.kind, **_SIZES | job.config)
    model: nn.Module = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model.to(device).train()


def _step(model: nn.Module, inputs: dict[str, Tensor]) -> list[Tensor]:
    (loss := model(**inputs).loss).backward()
    found = [loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)]
    model.zero_grad()
    return found


def _row(arena: Arena, job: Job) -> Row:
    device, length = arena.settings.device, max(job.length // arena.settings.shrink, arena.mesh.size())
    ids, single = torch.randint(4096, (1, length)), _built(job, device)
    inputs = {name: x.to(device) for name, x in ({"input_ids": ids, "labels": ids} | job.inputs(length)).items()}
    alone, ours = (partial(_step, each, inputs) for each in (single, shard_input(copy.deepcopy(single), arena.mesh)))
    require_agreement(job.name, ours(), alone())
    seconds = race({"alone": Contender(alone), "ours": Contender(ours)}, arena.settings.rounds, arena.wait)
    with Meter() as meter:
        ours()
    return {
        "work": f"{job.name}, {length} tokens",
        "one process seconds": seconds["alone"],
        "meshfold seconds": seconds["ours"],
        "of a perfect split ratio": seconds["alone"] / arena.mesh.size() / seconds["ours"],
        "of its memory ratio": peak_bytes(ours, device) / peak_bytes(alone, device),
        "sent bytes": meter.sent,
    }


def measured(arena: Arena) -> Iterator[Row]:
    for job in JOBS:
        with enabled():  # Afterwards meshfold is off again.
            row = _row(arena, job)
        yield row
