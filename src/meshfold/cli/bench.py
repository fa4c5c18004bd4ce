"""Time meshfold against stock DTensor, eager PyTorch and torch.compile on this machine."""

import argparse
import importlib.util
import json
import os
import platform
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from meshfold._version import __version__
from meshfold.cli.options import positive
from meshfold.mesh.plan.reports import GatherWarning, format_bytes
from meshfold.tools import launch
from meshfold.tools.bench import (
    attention,
    gpu_model,
    host,
    lengths,
    local,
    longest,
    matmul,
    model,
    pieces,
    sharded,
    steps,
)
from meshfold.tools.bench.race import Row, Settings
from meshfold.tools.tables import table

_ALONE = local.SUITES | model.SUITES | gpu_model.SUITES | {"attention-model": attention.modelled}
_ALONE |= {"longest": longest.modelled}
_ALONE |= {"host": host.measured}
_ON_MESH = sharded.SUITES | {"attention": attention.measured, "matmul": matmul.measured, "across": pieces.measured}
_ON_MESH |= {"lengths": lengths.measured}
_ON_MESH |= {"steps": steps.measured}
_SUITES = [*_ON_MESH, *_ALONE]
_RESULTS = "MESHFOLD_BENCH_RESULTS"  # the file in which the first rank leaves its rows for the launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(_SUITES)} (default: all)")
    parser.add_argument("--ranks", type=positive, default=2, metavar="N", help="local ranks to start (default: 2)")
    parser.add_argument("--rounds", type=positive, default=5, metavar="N", help="timed calls of each (default: 5)")
    parser.add_argument("--shrink", type=positive, default=1, metavar="N", help="make the tensors N times smaller")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU for each rank")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def _cell(column: str, value: Any) -> str:
    if column.endswith("seconds"):
        return f"{value * 1e6:.1f} us" if value < 3e-4 else f"{value * 1e3:.1f} ms"
    if column.endswith("ratio"):
        return f"{value:.2f}x" if value < 10 else f"{value:.0f}x"
    return format_bytes(value) if column.endswith("bytes") else str(value)


def cells(rows: list[Row]) -> list[list[str]]:
    """A head without units, and then the rows as text."""
    head = [each.removesuffix(" seconds").removesuffix(" bytes").removesuffix(" ratio") for each in rows[0]]
    return [head, *([_cell(*each) for each in row.items()] for row in rows)]


def _run(name: str, rows: Iterable[Row], shown: bool) -> list[Row]:
    torch.manual_seed(0)
    found = list(rows)
    if shown:
        print(f"{name}\n{table(cells(found), right=range(1, len(found[0])))}\n", flush=True)
    return found


def _as_rank(suites: list[str], settings: Settings, as_json: bool) -> dict[str, list[Row]]:
    if settings.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if settings.device == "cpu" else "nccl")
    warnings.simplefilter("ignore", GatherWarning)
    arena = sharded.Arena(init_device_mesh(settings.device, (dist.get_world_size(),)), settings)
    found = {name: _run(name, _ON_MESH[name](arena), dist.get_rank() == 0 and not as_json) for name in suites}
    dist.destroy_process_group()
    return found


def _on_local_ranks(suites: list[str], options: argparse.Namespace) -> dict[str, list[Row]]:
    flags = [f"--{name}={getattr(options, name)}" for name in ("rounds", "shrink", "device")]
    with tempfile.TemporaryDirectory() as folder:
        os.environ[_RESULTS] = str(results := Path(folder) / "results.json")
        if status := launch.launch(
            options.ranks, ["-m", "meshfold", "bench", *suites, *flags, *["--json"] * options.json]
        ):
            sys.exit(status)
        found: dict[str, list[Row]] = json.loads(results.read_text())
    return found


def main(options: argparse.Namespace) -> int:
    if unknown := [name for name in options.suites if name not in _SUITES]:
        options.parser.error(f"no suite is called {unknown[0]!r}; there are {', '.join(_SUITES)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        options.parser.error("--device cuda needs a GPU")
    options.device = options.device or ("cuda" if torch.cuda.device_count() >= options.ranks else "cpu")
    settings, chosen = Settings(options.device, options.rounds, options.shrink), options.suites or _SUITES
    if (needing := {"steps", "longest"}.intersection(chosen)) and not importlib.util.find_spec("transformers"):
        options.parser.error(
            f"the suite {min(needing)!r} needs transformers: install meshfold[examples], or name others"
        )
    on_mesh, found = [name for name in chosen if name in _ON_MESH], {}
    if launch.is_rank():
        found = _as_rank(on_mesh, settings, options.json)
        if os.environ["RANK"] != "0":
            return 0
        if _RESULTS in os.environ:
            Path(os.environ[_RESULTS]).write_text(json.dumps(found))
            return 0
    else:
        # The ranks go first, while this process holds nothing on their devices.
        found |= _on_local_ranks(on_mesh, options) if on_mesh else {}
        found |= {name: _run(name, _ALONE[name](settings), not options.json) for name in chosen if name in _ALONE}
    if options.json:
        ranks = int(os.environ.get("WORLD_SIZE", options.ranks))
        versions = {"meshfold": __version__, "torch": torch.__version__, "machine": platform.machine()}
        print(json.dumps({**versions, **settings._asdict(), "ranks": ranks, "suites": found}, indent=2))
    return 0
