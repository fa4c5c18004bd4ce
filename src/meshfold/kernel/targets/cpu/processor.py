"""Which processor this is."""

import platform
from functools import cache
from pathlib import Path

_FIELDS = ("vendor_id", "cpu family", "model name", "flags", "Features", "CPU implementer", "CPU part")


@cache
def identity() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.processor()
    return "\n".join(sorted({line for line in lines if line.startswith(_FIELDS)}))


@cache
def partitions_slowly() -> bool:
    """Whether this is a Zen 4, where the AVX-512 store that NumPy's quicksort rests on takes over 100 cycles."""
    facts = {name.strip(): value.split() for name, _, value in (line.partition(":") for line in identity().split("\n"))}
    is_family = facts.get("vendor_id") == ["AuthenticAMD"] and facts.get("cpu family") == ["25"]
    return is_family and "avx512f" in facts.get("flags", ())
