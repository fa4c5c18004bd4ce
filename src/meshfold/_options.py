"""The options of `enable`, as one value that all layers read."""

from dataclasses import dataclass

# Finishing a `Partial` tensor, or merging a state as large as the shard, is routine below this size.
NOTABLE_BYTES = 1 << 20


@dataclass(frozen=True)
class Options:
    strict: bool = False
    gather_limit: int = NOTABLE_BYTES
    replicate_plain: bool = False
    check_plain: bool = False

    def __post_init__(self) -> None:
        if not self.gather_limit >= 0:
            raise ValueError(f"enable needs gather_limit to be a number of bytes, at least 0; got {self.gather_limit}")


current = Options()  # Only `dtensor.patches` assigns this.
