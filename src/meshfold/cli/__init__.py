"""The `meshfold` command."""

import argparse
from collections.abc import Sequence

from meshfold._version import __version__
from meshfold.cli import bench, demo, explain, run, verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="meshfold", description="Exact, low-traffic ops along sharded dims of DTensors."
    )
    parser.add_argument("--version", action="version", version=f"meshfold {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (demo, run, explain, verify, bench):
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        subparser.set_defaults(command=command.main, parser=subparser)
    options = parser.parse_args(arguments)
    try:
        return int(options.command(options))
    except KeyboardInterrupt:
        return 130
