"""What a GPU kernel may assume of its sizes. These are few and coarse, so that one kernel serves many sizes."""

import math
from typing import NamedTuple

from meshfold.kernel.ir.loops import LoopSplit, Mode
from meshfold.kernel.passes.schedule import Schedule
from meshfold.kernel.passes.stage import Binding, Stage

VECTOR_BYTES = 16  # the widest access
_MOST_IN_32_BITS = 1 << 30  # with room for a split that overshoots


class Facts(NamedTuple):
    narrow_indices: bool  # 32 bits hold those of the loops. Only a step from row to row takes 64
    whole_vectors: bool  # each is complete and aligned, so that none needs a mask or a test


def aligned_elements(stage: Stage, binding: Binding, axis: int) -> int:
    """The longest vector along `axis` that is always complete and aligned, if the tensors themselves are aligned."""
    found = math.gcd(VECTOR_BYTES, binding.extents[axis])
    for access, address in zip(stage.accesses, binding.addresses, strict=True):
        if access.dtype and access.strides[axis] == 1:
            found = math.gcd(found, address.offset, *address.strides[:axis], *address.strides[axis + 1 :])
    return found


def of_automatic(stage: Stage, binding: Binding) -> Facts:
    """That scheduler never joins the rows of a reduction with its columns, and chooses vectors that fit."""
    pairs = list(zip(binding.extents, stage.reduced, strict=True))
    longest = max(math.prod(size for size, reduced in pairs if reduced == kind) for kind in (False, True))
    return Facts(longest <= _MOST_IN_32_BITS, whole_vectors=True)


def of_schedule(schedule: Schedule, stage: Stage, binding: Binding) -> Facts:
    overshoot = math.prod(split.factor * (split.most_parts or 1) for split in schedule._splits)
    last, whole = schedule.loops[-1], False
    if last.mode is Mode.VECTOR and isinstance(split := last.origin, LoopSplit) and isinstance(split.whole.origin, int):
        whole = aligned_elements(stage, binding, split.whole.origin) % split.factor == 0
    return Facts(math.prod(binding.extents) + overshoot <= _MOST_IN_32_BITS, whole)
