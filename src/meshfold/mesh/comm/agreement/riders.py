"""On an accelerator, a statement rides on a small all-gather, and is compared later. The host never waits for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold._torch.stack import Call
from meshfold.mesh.comm.agreement.sketch import Sketch
from meshfold.mesh.comm.agreement.statements import Note

_WORD = 8  # bytes; each part of a rider starts at a multiple of this
_LONGEST_ASSERTION = 250  # characters that a CUDA kernel can print


class Rider(NamedTuple):
    """The statements that have arrived from all ranks: a digest of their calls, and then their sketches."""

    rows: Tensor
    call: Call
    kinds: Sequence[Sequence[Note]]  # Sketches of one kind lie side by side, and are compared at once.

    def have_different_calls(self) -> Tensor:
        return self.rows[:, :_WORD] != self.rows[:1, :_WORD]

    def differences(self) -> Iterator[tuple[Sequence[Note], Tensor]]:
        """For each kind, which rank differs from the first in which note."""
        start = _WORD
        for notes in self.kinds:
            like = notes[0].sketch
            length = len(notes) * like.values.nbytes
            data = self.rows[:, start : start + length].clone(memory_format=torch.contiguous_format)
            values = data.view(like.values.dtype).view(len(data), len(notes), -1)
            yield notes, like.differs(values, values[:1])
            start += length + -length % _WORD


def _beside(data: Tensor, values: Tensor) -> Tensor:
    """A number on the host may meet tensors on a device. As a kernel's argument it needs no upload."""
    if values.device == data.device or len(values) > 1:
        return values.to(data.device)
    return data.new_full((1,), values.item(), dtype=values.dtype)


def carried(
    data: Tensor, digest: int, call: Call, notes: Sequence[Note], gather: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Rider]:
    """Gather bytes from all ranks, with this rank's statement in front of them."""
    kinds: dict[object, list[Note]] = {}
    for note in notes:
        if (sketch := note.sketch).values.device != data.device and not sketch.values.is_floating_point():
            note = replace(note, sketch=(sketch := Sketch(torch.tensor([sketch.checksum], device="cpu"), 1, 0)))
        kinds.setdefault((sketch.values.shape, sketch.values.dtype, sketch.rows, sketch.tolerance), []).append(note)
    parts = [data.new_full((1,), digest, dtype=torch.int64).view(torch.uint8)]
    for kind in kinds.values():
        parts += [_beside(data, note.sketch.values).view(torch.uint8) for note in kind]
        if gap := -len(kind) * len(parts[-1]) % _WORD:
            parts.append(parts[0][:gap])
    rows, length = gather(torch.cat([*parts, data])), sum(map(len, parts))
    return rows[:, length:], Rider(rows[:, :length], call, list(kinds.values()))


def assert_agreement(riders: Sequence[Rider]) -> None:
    """If the ranks differ, the device fails on all of them before it runs anything that is launched after this."""
    digests = [each.rows[:, :_WORD] for each in riders]
    joined = torch.cat(digests, 1) if len(digests) > 1 else digests[0]
    message = f"meshfold: the ranks have made different calls, up to {riders[-1].call}"
    dispatch.assert_on_device((joined == joined[:1]).all(), message[:_LONGEST_ASSERTION])
    for notes, differs in (each for rider in riders for each in rider.differences()):
        others = f" or one of {len(notes) - 1} more, which check_plain=True would name" * (len(notes) > 1)
        message = f"meshfold: ranks differ in a plain tensor of {notes[0].op}{others}, at {notes[0].line}"
        dispatch.assert_on_device(~differs.any(), message[:_LONGEST_ASSERTION])
