"""Run an unchanged DTensor script with meshfold enabled, on local ranks or under torchrun."""

import argparse
import os
import sys
from pathlib import Path

from meshfold._options import NOTABLE_BYTES
from meshfold._switch import enable
from meshfold.cli.options import byte_count, positive
from meshfold.tools import launch
from meshfold.tools.traffic import traffic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, metavar="N", help="local ranks to start (default: 2)")
    parser.add_argument(
        "--strict", action="store_true", help="raise instead of warning when an op moves a whole operand"
    )
    parser.add_argument(
        "--gather-limit",
        type=byte_count,
        default=NOTABLE_BYTES,
        metavar="SIZE",
        help="with --strict, the largest tensor that DTensor's own ops may gather (default: 1MiB)",
    )
    parser.add_argument(
        "--replicate-plain", action="store_true", help="count a plain tensor that meets a DTensor as replicated"
    )
    parser.add_argument("--check-plain", action="store_true", help="and check, slowly, that all ranks have it alike")
    parser.add_argument("--report", action="store_true", help="at the end, print rank 0's traffic by op and by line")
    parser.add_argument(
        "--report-json", metavar="FILE", help="write it as JSON; with {rank} in the name, each rank writes its own"
    )
    parser.add_argument("script", nargs=argparse.PARSER, metavar="script.py", help="the script, then its own arguments")


def main(options: argparse.Namespace) -> int:
    script, *arguments = options.script[options.script[0] == "--" :]
    if not Path(script).is_file():
        options.parser.error(f"no such script: {script}")
    if options.report_json and not Path(options.report_json).absolute().parent.is_dir():
        options.parser.error(f"no such folder for --report-json: {Path(options.report_json).parent}")
    if not launch.is_rank():
        switches = ("strict", "report", "replicate_plain", "check_plain")
        flags = [f"--{name.replace('_', '-')}" for name in switches if getattr(options, name)]
        flags += [f"--gather-limit={options.gather_limit}", f"--report-json={options.report_json or ''}"]
        return launch.launch(options.ranks or 2, ["-m", "meshfold", "run", *flags, script, *arguments])
    if options.ranks not in (None, int(os.environ["WORLD_SIZE"])):
        options.parser.error(
            f"--ranks {options.ranks} contradicts the launcher's WORLD_SIZE={os.environ['WORLD_SIZE']}"
        )
    of_plain = {"replicate_plain": options.replicate_plain or options.check_plain, "check_plain": options.check_plain}
    enable(options.strict, gather_limit=options.gather_limit, **of_plain)
    rank, name = os.environ["RANK"], options.report_json or ""
    printed, written = options.report and rank == "0", name and (rank == "0" or "{rank}" in name)
    if not (printed or written):
        return launch.run_script(script, arguments)
    path = Path(name.replace("{rank}", rank)).absolute()
    with traffic() as found:
        try:
            return launch.run_script(script, arguments)
        finally:
            if printed:
                print(f"\nTraffic of rank 0\n\n{found}", file=sys.stderr)
            if written:
                path.write_text(found.json() + "\n")
