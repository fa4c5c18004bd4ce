"""Run an unchanged DTensor script with meshfold enabled, on local ranks or under torchrun."""

import argparse
import os
from pathlib import Path

from meshfold._switch import enable
from meshfold.cli.options import positive
from meshfold.tools import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, metavar="N", help="local ranks to start (default: 2)")
    parser.add_argument(
        "--strict", action="store_true", help="raise instead of warning when an op moves a whole operand"
    )
    parser.add_argument("script", nargs=argparse.PARSER, metavar="script.py", help="the script, then its own arguments")


def main(options: argparse.Namespace) -> int:
    script, *arguments = options.script[options.script[0] == "--" :]
    if not Path(script).is_file():
        options.parser.error(f"no such script: {script}")
    if not launch.is_rank():
        return launch.launch(
            options.ranks or 2, ["-m", "meshfold", "run", *["--strict"] * options.strict, script, *arguments]
        )
    if options.ranks not in (None, int(os.environ["WORLD_SIZE"])):
        options.parser.error(
            f"--ranks {options.ranks} contradicts the launcher's WORLD_SIZE={os.environ['WORLD_SIZE']}"
        )
    enable(options.strict)
    return launch.run_script(script, arguments)
