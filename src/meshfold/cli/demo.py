"""Train small language models on 2 local ranks: one with its input sharded, and one with its vocabulary."""

import argparse
import pkgutil
import re
import statistics
import sysconfig
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from meshfold._switch import enabled
from meshfold.cli.options import positive
from meshfold.mesh.plan.reports import format_bytes
from meshfold.model.wrap import shard_input
from meshfold.tools import launch
from meshfold.tools.meter import Meter
from meshfold.tools.small_decoder import SmallDecoder

_WORDS = 32_001  # odd, so that the shards are uneven
_INPUT_WORDS, _CONTEXT, _WIDTH, _BATCH = 2048, 2, 16, 384
_LENGTH = 3001


class _Result(NamedTuple):
    loss: float
    sent: int
    peak_bytes: int
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=20, metavar="N", help="training steps of each (default: 20)")


def _say(text: str = "") -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _tokens() -> tuple[Tensor, int]:
    """Python's built-in help and library source, as word numbers from the most common down."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [
        *pkgutil.resolve_name("pydoc_data.topics:topics").values(),
        *(p.read_text("utf-8", "ignore") for p in sources),
    ]
    words = re.findall(r"\w+|[^\w\s]", "\n".join(texts))
    counts = Counter(words).most_common(_WORDS - 1)
    numbers = {word: number for number, (word, _) in enumerate(counts[: len(counts) // 2 * 2])}
    return torch.tensor([numbers.get(word, len(numbers)) for word in words]), len(numbers) + 1


def _train(name: str, mesh: DeviceMesh, tokens: Tensor, vocabulary: int, steps: int) -> _Result:
    torch.manual_seed(0)
    head = parallelize_module(nn.Linear(_CONTEXT * _WIDTH, vocabulary), mesh, ColwiseParallel(use_local_output=False))
    model = nn.Sequential(nn.Embedding(_INPUT_WORDS, _WIDTH), nn.Flatten(), nn.Tanh(), head)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    examples = tokens.unfold(0, _CONTEXT + 1, 1)

    def step() -> float:
        batch = examples[torch.randint(len(examples), (_BATCH,))]
        labels = DTensor.from_local(batch[:, -1], mesh)
        loss = F.cross_entropy(model(batch[:, :-1].clamp(max=_INPUT_WORDS - 1)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach().full_tensor())  # type: ignore[attr-defined]

    return _measured(name, step, steps)


def _measured(name: str, step: Callable[[], float], steps: int) -> _Result:
    seconds = []
    for number in range(1, steps + 1):
        started = time.perf_counter()
        loss = step()
        seconds.append(time.perf_counter() - started)
        if number in (1, steps) or number % 5 == 0:
            _say(f"{name:14} step {number:3}/{steps}  loss {loss:.4f}")
    with Meter() as meter:
        step()
    return _Result(loss, meter.sent, meter.peak_bytes, statistics.median(seconds))


def _train_on_sequences(name: str, tokens: Tensor, steps: int, mesh: DeviceMesh | None) -> _Result:
    torch.manual_seed(0)
    model, batch = SmallDecoder(_INPUT_WORDS, _LENGTH), tokens[None, :_LENGTH].clamp(max=_INPUT_WORDS - 1)
    if mesh:
        shard_input(model, mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def step() -> float:
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        return float(loss.detach())

    return _measured(name, step, steps)


def _show(results: dict[str, _Result]) -> None:
    _say(f"\n{'':14}{'final loss':>12}{'bytes sent':>12}{'peak memory':>13}{'step time':>11}")
    for name, (loss, sent, peak, seconds) in results.items():
        _say(f"{name:14}{loss:12.4f}{format_bytes(sent):>12}{format_bytes(peak):>13}{seconds * 1e3:8.0f} ms")


def _shard_the_input(mesh: DeviceMesh, tokens: Tensor, steps: int) -> None:
    _say(f"An unchanged transformer learns {_LENGTH:,} tokens of Python's own text, first in one process.")
    _say(f"Then one line divides them among {mesh.size()} ranks: meshfold.shard_input(model, mesh)\n")
    alone = _train_on_sequences("one process", tokens, steps, None)
    with enabled(strict=True):
        own = _train_on_sequences("meshfold", tokens, steps, mesh)
    everyone: list[Any] = [None] * mesh.size()
    dist.all_gather_object(everyone, own)
    _show({"one process": alone} | {f"rank {rank}": each for rank, each in enumerate(everyone)})


def _compare(steps: int) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tokens, vocabulary = _tokens()
    _shard_the_input(mesh, tokens, steps)
    _say(f"\nPredicting the next of {vocabulary:,} words in Python's own text, sharded over {mesh.size()} ranks.\n")
    results = {}
    for name, context in (("stock DTensor", nullcontext()), ("meshfold", enabled(strict=True))):
        with context:
            results[name] = _train(name, mesh, tokens, vocabulary, steps)
    _show(results)
    _say(
        "\nBytes and memory: what a rank sent, and its most tensor memory, in one step. Time: the median step, on gloo."
    )
    dist.destroy_process_group()


def main(options: argparse.Namespace) -> int:
    if not launch.is_rank():
        return launch.launch(2, ["-m", "meshfold", "demo", "--steps", str(options.steps)])
    _compare(options.steps)
    return 0
