"""Compiled kernels on disk, shared by all ranks and runs. The folder may be deleted at any time.

An entry is `<key>/<digest of its bytes>.bin`. It appears by a rename, so it is never seen half written,
and it is checked before it is loaded, because loading a truncated library kills the process.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from meshfold.kernel.targets.base import CompilerError

Loaded = TypeVar("Loaded")

_SECONDS_TO_WAIT = 60  # for another rank's compile; after that, compile privately


def cache_folder() -> Path:
    if chosen := os.environ.get("MESHFOLD_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshfold"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _load_intact(entry: Path, open_: Callable[[Path], Loaded]) -> Loaded | None:
    for binary in entry.glob("*.bin"):
        with suppress(OSError):
            if _digest(binary.read_bytes()) == binary.stem:
                return open_(binary)
    return None


def _build_into(entry: Path, build: Callable[[Path], object]) -> Path:
    with tempfile.TemporaryDirectory(dir=entry) as workshop:
        fresh = Path(workshop) / "kernel"
        build(fresh)
        return fresh.replace(entry / f"{_digest(fresh.read_bytes())}.bin")


def load(key: str, build: Callable[[Path], object], open_: Callable[[Path], Loaded]) -> Loaded:
    """`key` holds the source and all else that decides what `build` writes."""
    # A folder that is read-only, full or missing with the home directory only costs a compile.
    try:
        entry = cache_folder() / _digest(key.encode())
        if loaded := _load_intact(entry, open_):
            return loaded
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "lock", timeout=_SECONDS_TO_WAIT):
            return _load_intact(entry, open_) or open_(_build_into(entry, build))
    except CompilerError:
        raise
    except (OSError, RuntimeError):
        pass
    try:
        with tempfile.TemporaryDirectory(prefix="meshfold-") as private:
            return open_(_build_into(Path(private), build))
    except OSError as error:
        raise CompilerError(f"a compiled kernel could not be written or loaded: {error}") from error
