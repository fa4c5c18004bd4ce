"""Compiled kernels on disk, shared by all ranks and runs. The folder may be deleted at any time.

An entry is `<key>/<digest of its bytes>.so`. It appears by a rename, so it is never seen half written,
and it is checked before it is loaded, because loading a truncated library kills the process.
"""

import ctypes
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from meshfold.kernel.cpu.toolchain import Compiler, CompilerError

_SECONDS_TO_WAIT = 60  # for another rank's compile; after that, compile privately


def cache_folder() -> Path:
    if chosen := os.environ.get("MESHFOLD_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshfold"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _load_intact(entry: Path) -> ctypes.CDLL | None:
    for library in entry.glob("*.so"):
        with suppress(OSError):
            if _digest(library.read_bytes()) == library.stem:
                return ctypes.CDLL(str(library))
    return None


def _build_into(entry: Path, source: str, compiler: Compiler) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(dir=entry) as workshop:
        fresh = Path(workshop) / "kernel"
        compiler.build(source, fresh)
        library = fresh.replace(entry / f"{_digest(fresh.read_bytes())}.so")
    return ctypes.CDLL(str(library))


def load_library(source: str, compiler: Compiler) -> ctypes.CDLL:
    # A folder that is read-only, full or missing with the home directory only costs a compile.
    with suppress(OSError, RuntimeError):
        entry = cache_folder() / _digest((compiler.identity + source).encode())
        if library := _load_intact(entry):
            return library
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "lock", timeout=_SECONDS_TO_WAIT):
            return _load_intact(entry) or _build_into(entry, source, compiler)
    try:
        with tempfile.TemporaryDirectory(prefix="meshfold-") as private:
            return _build_into(Path(private), source, compiler)
    except OSError as error:
        raise CompilerError(f"a compiled kernel could not be written or loaded: {error}") from error
