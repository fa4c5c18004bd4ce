"""Training steps of unchanged transformers models through `shard_input`, against a perfect split of one process's."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshfold import ops
from meshfold._switch import enabled
from meshfold._torch.patches import wrapping
from meshfold.adapters.kernels import hybrids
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
    skips_masked_work: bool = False  # One process then gets an attention that needs no mask, as its own is no match.
    scan: str | None = None  # transformers' function for a recurrence, in whose place one process too gets meshfold's


def _packed(length: int) -> dict[str, Tensor]:
    """The positions in six uneven documents."""
    ends = [round(length * share) for share in (0, 0.45, 0.46, 0.52, 0.73, 0.8, 1)]
    return {"position_ids": torch.cat([torch.arange(stop - start) for start, stop in itertools.pairwise(ends)])[None]}


_WIDER = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2}
_DELTA_NET = {"layer_types": ["linear_attention"] * 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA2 = {"num_heads": 16, "head_dim": 64, "state_size": 128, "n_groups": 1}
JOBS = [
    Job("Llama", "llama", 4099, {}),
    Job("Llama, packed", "llama", 8192, {}, _packed, skips_masked_work=True),
    Job("Llama with a window of 512", "mistral", 8192, {"sliding_window": 512}, skips_masked_work=True),
    Job("gated delta net", "qwen3_5_text", 4099, _WIDER | _DELTA_NET, scan="torch_chunk_gated_delta_rule"),
    Job("Mamba-2", "mamba2", 4099, _WIDER | _MAMBA2, scan="mamba2_chunk_scan"),
]


def _without_mask(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: None, **given: Any) -> Any:
    """An attention function for transformers that computes only the pairs in sight."""
    ids, window = (given["position_ids"] == 0).cumsum(1), given.get("sliding_window")
    output = ops.attention(query, key, value, causal=True, window=window, document_ids=ids, scale=given["scaling"])
    return output.transpose(1, 2), None


def _skip_masked_work(model: Any) -> None:
    import transformers

    transformers.AttentionInterface.register("meshfold_without_mask", _without_mask)
    model.set_attn_implementation("meshfold_without_mask")


def _with_our_scan(job: Job, model: nn.Module) -> AbstractContextManager[object]:
    """transformers' own PyTorch code is slower, and would flatter the split."""
    if job.scan is None:
        return nullcontext()
    return wrapping(sys.modules[type(model).__module__], job.scan, hybrids.FUNCTIONS[job.scan])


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
    if job.skips_masked_work:
        _skip_masked_work(single)
    require_agreement(job.name, ours(), alone())
    seconds = race(
        {"alone": Contender(alone, partial(_with_our_scan, job, single)), "ours": Contender(ours)},
        arena.settings.rounds,
        arena.wait,
    )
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
