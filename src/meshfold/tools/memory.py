"""Find a rank's peak memory by running a step on meta tensors, and say which lines hold it."""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor, stack
from meshfold._torch.comm import imagined
from meshfold._torch.patches import replacing
from meshfold.dtensor import patches
from meshfold.engine.arguments import tensors_in
from meshfold.folds import is_accelerator, library
from meshfold.kernel import fused
from meshfold.mesh.comm.prices import ACCELERATORS_ON_A_HOST
from meshfold.mesh.plan.reports import format_bytes
from meshfold.model import trees
from meshfold.model.wrap import ShardedForward
from meshfold.tools.tables import table
from meshfold.tools.traffic import Recorder, Traffic

MOST_RANKS = 2**17  # planning looks at the shard of every rank

_LINES_SHOWN = 12
_FEWEST_BYTES_TO_TRACE = 1 << 16
_BEFORE, _SMALL = ("", "weights, buffers and inputs"), ("", "small tensors")
_READS = "item", "_local_scalar_dense"
_WAITS = "_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd"

is_imagining = ContextVar("is_imagining", default=False)

Place = tuple[str, str]  # an op, and the line that called it


@contextmanager
def imagined_mesh(shape: Mapping[str, int] | Sequence[int], device: str = "cuda") -> Iterator[DeviceMesh]:
    """A mesh of ranks that do not exist, for a model on the meta device. `explain` then tells what the first one holds.

    Inside the `with` block, `fully_shard` and `shard_input` take the mesh. It needs no process group and no GPU.

    shape: the sizes of the mesh's dims, as in `[8]` or `{"data": 4, "sequence": 8}`.
    device: "cuda" or "cpu", which the meta tensors stand for.
    """
    names, sizes = (list(shape), list(shape.values())) if isinstance(shape, Mapping) else (None, list(shape))
    if not sizes or min(sizes) < 1 or math.prod(sizes) > MOST_RANKS:
        raise ValueError(f"imagined_mesh needs positive sizes, and at most {MOST_RANKS:,} ranks; got {shape}")
    if device not in ("cpu", "cuda"):
        raise ValueError(f"imagined_mesh needs the device 'cpu' or 'cuda'; got {device!r}")
    earlier, before = (patches.chosen(), patches.serves_models()), is_imagining.set(True)
    try:
        with (
            replacing(library, "HOSTS", library.HOSTS | {"meta"}) if device == "cpu" else nullcontext(),
            imagined.meta_mesh(sizes, names, ACCELERATORS_ON_A_HOST) as mesh,
        ):
            try:
                yield mesh
            finally:
                patches.switch(*earlier, is_failing=True)  # There are no other ranks to compare with.
    finally:
        is_imagining.reset(before)


@dataclass
class Peak:
    by_place: Counter[Place] = field(default_factory=Counter)
    reached_at: Place = _BEFORE
    offloaded: int = 0  # the most bytes on the host at any time
    trained: int = 0  # the bytes of this rank's weights that need a gradient
    guesses: dict[str, None] = field(default_factory=dict)  # the lines that have read a value

    @property
    def nbytes(self) -> int:
        return self.by_place.total()

    def __str__(self) -> str:
        places = [each for each in self.by_place.most_common() if each[1]]
        rows = [["held", "made by", "line"], *([format_bytes(n), *place] for place, n in places[:_LINES_SHOWN])]
        if rest := places[_LINES_SHOWN:]:
            rows.append([format_bytes(sum(n for _, n in rest)), "", f"{len(rest)} other lines"])
        lines = [f"The peak of a rank is {format_bytes(self.nbytes)}, in {' at '.join(filter(None, self.reached_at))}."]
        if self.trained:
            lines.append(f"With the two moments of AdamW, it is {format_bytes(self.nbytes + 2 * self.trained)}.")
        if self.offloaded:
            lines.append(f"It also offloads up to {format_bytes(self.offloaded)} to the host.")
        lines += ["", table(rows, right=[0]), ""]
        lines += [f"{line} reads a value, which was taken to be True." for line in self.guesses]
        return "\n".join([*lines, "This is modelled. Kernels' workspace and the allocator's fragments come on top."])


def _on_device(*values: Any) -> list[Tensor]:
    return [x for x in tensors_in(*values) if type(x) in (Tensor, nn.Parameter) and x.is_meta]


class _Kernel(NamedTuple):
    """A function that on the CPU is one generated kernel, so that only its results take memory."""

    place: Place
    found: Counter[Place]  # what was held when it began
    made: set[int]


class _Memory(Recorder):
    """Counts each storage from the op that makes it until it is freed. It also does what meta tensors cannot."""

    def __init__(self, peak: Peak) -> None:
        super().__init__(Traffic())
        self._peak, self._by_place, self._total, self._most, self._on_host = peak, Counter[Place](), 0, 0, 0
        self._live: dict[int, tuple[Place, int]] = {}
        self._kernel: _Kernel | None = None

    def _here(self, op: str) -> Place:
        cause = self.cause(op)
        return cause.op, f"{cause.line} in {cause.module}" if cause.module else cause.line

    def _set(self, key: int, place: Place, nbytes: int) -> None:
        change = nbytes - self._live.get(key, (place, 0))[1]
        self._live[key], self._total = (place, nbytes), self._total + change
        self._by_place[place] += change

    def _free(self, key: int) -> None:
        self._set(key, self._live[key][0], 0)
        del self._live[key]

    def _add(self, storage: UntypedStorage, place: Place) -> None:
        self._set(id(storage), place, storage.nbytes())
        weakref.finalize(storage, self._free, id(storage)).atexit = False

    def count_as_old(self, tensors: Sequence[Tensor]) -> None:
        """What was made before the step has also been there at each earlier peak."""
        for storage in (x.untyped_storage() for x in tensors):
            if id(storage) not in self._live:
                self._add(storage, _BEFORE)
                self._most += storage.nbytes()
                self._peak.by_place[_BEFORE] += storage.nbytes()

    def resized(self, storage: UntypedStorage) -> None:
        if storage.device.type == "meta":
            place = "FSDP", "gathered weights"
            if id(storage) in self._live:
                self._set(id(storage), self._live[id(storage)][0], 0)
                self._set(id(storage), place, storage.nbytes())
            else:
                self._add(storage, place)
            self._look("FSDP")

    def _look(self, op: str) -> None:
        if self._total > self._most:
            self._most, self._peak.by_place, self._peak.reached_at = self._total, self._by_place.copy(), self._here(op)

    def _after_kernel(self, kernel: _Kernel) -> None:
        """Its results were there together with all that it found, of which some may since have been freed."""
        for place, nbytes in (self._live[key] for key in kernel.made if key in self._live):
            kernel.found[place] += nbytes
        if (total := kernel.found.total()) > self._most:
            self._most, self._peak.by_place, self._peak.reached_at = total, kernel.found, kernel.place

    def _offloaded(self, x: Tensor) -> Tensor:
        self._on_host += (nbytes := x.numel() * x.element_size())
        self._peak.offloaded = max(self._peak.offloaded, self._on_host)
        weakref.finalize(x.untyped_storage(), lambda: setattr(self, "_on_host", self._on_host - nbytes))
        return x

    def _result(self, name: str, func: dispatch.Overload, args: Any, kwargs: Any, read: Sequence[Tensor]) -> Any:
        if name in _READS and read and read[0].dtype == torch.bool:
            self._peak.guesses[self._here(name)[1]] = None
            return True
        if name in _WAITS and read:
            return args[0].detach()  # The meta kernel would make a copy.
        if name == "empty" and kwargs.get("pin_memory"):
            return torch.zeros((), dtype=kwargs.get("dtype")).expand(args[0])
        if name == "_to_copy" and read and kwargs.get("device") == torch.device("cpu"):
            return self._offloaded(torch.zeros((), dtype=kwargs.get("dtype") or args[0].dtype).expand(args[0].shape))
        return self._offloaded(args[0]) if name == "copy_" and read and args[0].is_cpu else func(*args, **kwargs)

    def run(self, func: dispatch.Overload, args: Any, kwargs: Any) -> Any:
        name, is_in_kernel = dispatch.op_name(func), _is_in_kernel()
        self.count_as_old(read := _on_device(*args, *kwargs.values()))
        if self._kernel and not is_in_kernel:
            self._after_kernel(self._kernel)
        if not (self._kernel and is_in_kernel):
            self._kernel = _Kernel(self._here(name), self._by_place.copy(), set()) if is_in_kernel else None
        result = self._result(name, func, args, kwargs, read)
        for storage in (x.untyped_storage() for x in _on_device(result)):
            if id(storage) not in self._live:
                self._add(storage, self._here(name) if storage.nbytes() >= _FEWEST_BYTES_TO_TRACE else _SMALL)
                if self._kernel:
                    self._kernel.made.add(id(storage))
        if not is_in_kernel:
            self._look(name)
        return result


def _is_in_kernel() -> bool:
    return not is_accelerator("meta") and any(map(fused.runs_local_kernel, stack.outward(sys._getframe())))


def _local(x: Tensor) -> Tensor:
    return dtensor.local_of(x) if isinstance(x, DTensor) else x


def is_wrapped_on_meta(model: object) -> bool:
    is_wrapped = isinstance(model, nn.Module) and any(map(ShardedForward.of, model.modules()))
    return is_wrapped and isinstance(model, nn.Module) and all(each.is_meta for each in model.parameters())


def _training_step(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """The backward starts at the first number among the results, or else at the first result."""
    gradients = {weight: weight.grad for weight in model.parameters()}
    model.zero_grad()
    try:
        results = [x for x in trees.tensors(model(*args, **kwargs)) if x.requires_grad]
        if results:
            loss = next((x for x in results if not x.ndim), results[0])
            del results
            (loss.sum() if loss.ndim else loss).backward()
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient


def peak_of(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Peak:
    """A module takes a training step, and any other function is just called."""
    memory = _Memory(peak := Peak())
    if isinstance(fn, nn.Module):
        memory.count_as_old([*map(_local, (*fn.parameters(), *fn.buffers()))])
        peak.trained = (
            sum(_local(each).nbytes for each in fn.parameters() if each.requires_grad) * torch.is_grad_enabled()
        )
    with imagined.fused_attention(), imagined.hearing_resizes(memory.resized), memory:
        _training_step(fn, *args, **kwargs) if isinstance(fn, nn.Module) else fn(*args, **kwargs)
    return peak
