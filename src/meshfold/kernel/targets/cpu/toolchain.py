"""Find the C++ compiler and run it."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from meshfold.kernel.targets import disk_cache
from meshfold.kernel.targets.base import CompilerError
from meshfold.kernel.targets.cpu import processor

# No -ffast-math: NaN, infinity and rounding must be PyTorch's. Integers wrap, as they do there.
FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fno-strict-aliasing"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
)
_SECONDS_ALLOWED = 300


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # changes when the compiler, its flags or the processor do

    def load(self, source: str) -> ctypes.CDLL:
        return disk_cache.load(self.identity + source, partial(self.build, source), lambda path: ctypes.CDLL(str(path)))

    def build(self, source: str, library: Path) -> None:
        native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
        for tuning in ([native], []):  # some compilers do not know this processor
            command = [*self.command, *FLAGS, *tuning, "-x", "c++", "-", "-o", str(library)]
            try:
                done = subprocess.run(command, input=source, capture_output=True, text=True, timeout=_SECONDS_ALLOWED)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise CompilerError(f"{self.command[0]} did not run: {error}") from error
            if done.returncode == 0 and library.exists():
                return
        raise CompilerError(f"{self.command[0]} failed with status {done.returncode}: {done.stderr[:1000]}")


@lru_cache(maxsize=8)
def _find(chosen: str, search_path: str | None) -> Compiler | None:
    for name, *options in [shlex.split(chosen)] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(name, path=search_path):
            binary = Path(found).resolve()
            status = binary.stat()
            machine = platform.machine(), processor.identity()
            facts = (binary, status.st_size, status.st_mtime_ns, options, FLAGS, machine)
            return Compiler((found, *options), repr(facts))
    return None


def find_compiler() -> Compiler:
    """`$CXX` if it is set, or else the first of g++, clang++ and c++ on the PATH."""
    chosen = os.environ.get("CXX", "").strip()
    if compiler := _find(chosen, os.environ.get("PATH")):
        return compiler
    raise CompilerError(f"the C++ compiler CXX={chosen} was not found" if chosen else "no C++ compiler was found")
