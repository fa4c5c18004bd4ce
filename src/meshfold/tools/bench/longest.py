"""The longest sequence on which an unchanged Llama-3-8B trains on 8 H100s. This is a model: nothing is run or timed.

A step runs on meta tensors as the first rank, in bfloat16, with FSDP2 on the same ranks and a checkpoint around each
layer. The peak is that of 4 layers, plus what the fourth has added for each of the other 28, plus AdamW's moments.
"""

from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from meshfold.model.wrap import shard_input
from meshfold.tools.bench.race import Row, Settings
from meshfold.tools.memory import imagined_mesh, peak_of

RANKS, LAYERS = 8, 32
CAPACITY = 76e9  # of 80 GB. The rest is for kernels' workspace and the allocator's fragments.

_WIDTHS = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
_GRAIN = 4096  # tokens
# Whether it has `low_memory`, whether it offloads its checkpoints, and a first guess.
_JOBS = {
    "checkpoints": (False, False, 66 * _GRAIN),
    "checkpoints, low_memory": (True, False, 330 * _GRAIN),
    "offloaded checkpoints, low_memory": (True, True, 1330 * _GRAIN),
}


def _built(mesh: DeviceMesh, layers: int, low_memory: bool, offloads: bool, shrink: int) -> nn.Module:
    import transformers

    widths = {name: max(width // shrink // 256, 1) * 256 for name, width in _WIDTHS.items()}
    config = transformers.AutoConfig.for_model("llama", **widths, **_HEADS, num_hidden_layers=layers, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    model.activation_checkpointing_enable(offload=offloads)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    wrapped: nn.Module = shard_input(model, mesh, low_memory=low_memory)
    return wrapped


def _needed(models: list[nn.Module], length: int) -> tuple[int, int]:
    """The bytes on the GPU and on the host, for all layers."""
    ids = torch.zeros(1, length, dtype=torch.int64, device="meta")
    peaks = [peak_of(model, input_ids=ids, labels=ids) for model in models]
    three, four = ((each.nbytes + 2 * each.trained, each.offloaded) for each in peaks)
    on_gpu, on_host = (b + (LAYERS - 4) * (b - a) for a, b in zip(three, four, strict=True))
    return on_gpu, on_host


def _row(mesh: DeviceMesh, name: str, shrink: int) -> Row:
    """The peak is nearly linear in the length, so a few secants come within 2% of the capacity, from below."""
    low_memory, offloads, length = _JOBS[name]
    models = [_built(mesh, layers, low_memory, offloads, shrink) for layers in (3, 4)]
    capacity = CAPACITY / shrink**2
    length, tried = max(length // shrink // _GRAIN, 2) * _GRAIN, {}
    while length not in tried:
        on_gpu, on_host = tried[length] = _needed(models, length)
        if not 0.98 * capacity <= on_gpu <= capacity:
            other, (at_other, _) = [(0, (0, 0)), *tried.items()][-2]
            guess = length + (0.99 * capacity - on_gpu) * (length - other) / (on_gpu - at_other or 1)
            length = max(int(guess) // _GRAIN, 1) * _GRAIN
    length = max((each for each in tried if tried[each][0] <= capacity), default=min(tried))
    on_gpu, on_host = tried[length]
    return {"with (modelled)": name, "tokens": f"{length:,}", "peak bytes": on_gpu, "on the host bytes": on_host}


def modelled(settings: Settings) -> Iterator[Row]:
    with imagined_mesh([RANKS]) as mesh:
        rows = [_row(mesh, name, settings.shrink) for name in _JOBS]
    yield from rows
