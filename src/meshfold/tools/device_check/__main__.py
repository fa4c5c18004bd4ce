"""Check every op on a device, time the hot ones, and write one JSON report."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from meshfold.tools import samples
from meshfold.tools.device_check import machine, plan, report, scripts


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"needs a positive number, got {text}")
    return number


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"needs a file, got {text}")
    return Path(text).resolve()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m meshfold.tools.device_check", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="such as softmax, or a program (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.json"), metavar="FILE")
    parser.add_argument("--seconds", type=_positive, default=440, metavar="N", help="the budget (default: 440)")
    parser.add_argument("--workers", type=_positive, metavar="N", help="default: as cores and GPU memory allow")
    parser.add_argument("--shrink", type=_positive, default=1, metavar="N", help="make large tensors N times smaller")
    parser.add_argument("--stage", action="append", choices=plan.SHARES, help="run only this; may be repeated")
    parser.add_argument(
        "--script", action="append", type=_file, default=[], metavar="FILE", help="more programs; may be repeated"
    )
    options = parser.parse_args(arguments)
    programs = scripts.find([*scripts.BUILT_IN, *options.script])
    names = [*samples.CALLS, *(name for each in programs for name in (each.file.stem, each.name))]
    if unknown := [name for name in options.ops if name not in names]:
        parser.error(f"no op is called {unknown[0]!r}; there are {', '.join(sorted(set(names)))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no GPU; `make gpu DEVICE=cpu` runs the same checks without")
    found = machine.probe(options.device)
    wanted = options.ops or names
    ops = [name for name in wanted if name in samples.CALLS]
    programs = [each for each in programs if each.name in wanted or each.file.stem in wanted]
    stages = plan.stages(found, ops, programs, options.shrink, options.workers)
    chosen = [stage for stage in stages if stage.entries and stage.name in (options.stage or plan.SHARES)]
    return report.run(chosen, found, options.seconds, options.report)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers end and the report is written
    sys.exit(main())
