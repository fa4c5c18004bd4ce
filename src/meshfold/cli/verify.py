"""Check ops on every placement against one process, on simulated ranks."""

import argparse
import difflib
import warnings

from meshfold.tools import samples
from meshfold.tools.verify import VerificationError, check, verifying


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="such as softmax or linalg.qr (default: all)")


def _known(name: str, parser: argparse.ArgumentParser) -> str:
    short = name.rpartition(".")[2]
    for candidate in (name, name.removeprefix("meshfold."), short, f"linalg.{short}", f"ops.{short}"):
        if candidate in samples.CALLS:
            return candidate
    close = difflib.get_close_matches(name, samples.CALLS) or sorted(samples.CALLS)
    return parser.error(f"meshfold does not own an op called {name!r}; try one of: {', '.join(close)}")


def main(options: argparse.Namespace) -> int:
    names = [_known(name, options.parser) for name in options.ops] or sorted(samples.CALLS)
    failed = 0
    with verifying() as ranks, warnings.catch_warnings(action="ignore"):
        for name in names:
            try:
                print(f"{name:28} ok, {check(ranks, *samples.sample(name))} cases", flush=True)
            except VerificationError as error:
                failed += 1
                print(f"{name:28} FAILED: {error}\n", flush=True)
    print(f"{len(names) - failed} of {len(names)} ops agree with one process")
    return int(failed > 0)
