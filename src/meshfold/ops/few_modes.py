"""A spectral layer keeps a few modes of a transform, so the others are neither computed nor sent.

    modes = torch.fft.rfft2(x)  # a placeholder, whose source is a `Spectrum`
    kept = torch.zeros_like(modes)  # one whose source is a `Constant`
    kept[..., :8, :8] = weights * modes[..., :8, :8]  # the ranks add up their shares of 64 modes
    y = torch.fft.irfft2(kept)  # each rank computes its own rows from those, and nothing is sent

Along a sharded dim, a few modes are a product with that many columns of the transform's matrix. Any other use of either
placeholder runs the whole transform, as `ops.fft` does it.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from meshfold import _scope
from meshfold._torch import dispatch, dtensor, hook
from meshfold._torch.lazy import identity
from meshfold.dtensor import partials
from meshfold.dtensor.boundary import Exit, communicator, is_here, layout_of, layout_on
from meshfold.dtensor.deferred.base import STARTS, at_once
from meshfold.dtensor.deferred.placeholders import base, calls
from meshfold.dtensor.deferred.placeholders.base import Placeholder, Source, place_of, source_of
from meshfold.dtensor.deferred.placeholders.constant import Constant
from meshfold.dtensor.deferred.placeholders.layouts import Placing
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.engine.arguments import Args, Kwargs, canonical, tensors_in
from meshfold.mesh.constants import constant
from meshfold.mesh.layout import SMALL_BYTES
from meshfold.ops.fft import NAMES, Kind, lengths_of

_MOST_MODES = 256  # along one dim. The product costs that many operations for each element.
_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_TRANSFORMS = {f"fft_{name}{suffix}": (kind, suffix) for kind, name in NAMES.items() for suffix in ("", "2", "n")}

# How the latest field that a forward has transformed was sharded, by its number of dims and the dims transformed.
_fields: "WeakKeyDictionary[_scope.Scope, dict[object, Placing]]" = WeakKeyDictionary()


def _parsed(name: str, args: Args, kwargs: Kwargs) -> tuple[Kind, dict[int, int], str | None, Tensor]:
    """The kind of a transform, its lengths, its `norm`, and its result on the meta device."""
    kind, suffix = _TRANSFORMS[name]
    given = dict(zip(("s", "dim", "norm"), args[1:], strict=False)) | canonical(kwargs)
    with dispatch.unobserved():
        like = torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
        result = getattr(torch.fft, name.removeprefix("fft_"))(like, *args[1:], **kwargs)
    dim = given.get("dim", {"": -1, "2": (-2, -1), "n": None}[suffix])
    return kind, lengths_of(kind, like.shape, given.get("s", given.get("n")), dim), given.get("norm"), result


def _are_few(modes: Sequence[int], length: int) -> bool:
    return 0 < len(modes) <= min(length // 2, _MOST_MODES)


def _waves(kind: Kind, modes: Sequence[int], length: int, norm: str | None, placing: Placing, dim: int) -> DTensor:
    """The transform's matrix in complex128: a row for each place, sharded as `dim` is, and a column for each mode."""
    mesh, field = placing
    shardings = map(dtensor.sharding, field.placements)
    placements = [dtensor.make_shard(0, own[1]) if own and own[0] == dim else Replicate() for own in shardings]
    layout = layout_on(mesh, (length, len(modes)), torch.complex128, placements)
    device = torch.device(mesh.device_type)
    places = layout.held(0, communicator(mesh).coordinate).indices(device)
    steps = torch.outer(places, constant(modes, places.device)) % length
    angles = steps.double() * ((2 if kind.is_inverse else -2) * math.pi / length)
    scale = length**-0.5 if norm == "ortho" else 1 / length if (norm == "forward") != kind.is_inverse else 1.0
    return Exit(mesh, layout, layout).wrap(torch.polar(torch.full_like(angles, scale), angles))


def _times(x: Tensor, dim: int, matrix: Tensor) -> Tensor:
    """A transform keeps its precision whatever is set for matrix products."""
    is_rounded = x.is_cuda and torch.get_float32_matmul_precision() != "highest"
    dtype = torch.promote_types(x.dtype, torch.float64) if is_rounded else x.dtype
    with dispatch.without_autocast():
        return (x.movedim(dim, -1).to(dtype) @ matrix.to(dtype)).to(x.dtype).movedim(-1, dim)


class Spectrum(Source):
    """The transform of `data` along the dims of `due`, which is then rolled by `shifts`."""

    def __init__(
        self, like: Tensor, data: DTensor, kind: Kind, due: Mapping[int, int], norm: str | None, shifts: Sequence[int]
    ) -> None:
        super().__init__(like.shape, like.dtype, data.device)
        self.like, self.data, self.kind, self.due, self.norm, self.shifts = like, data, kind, due, norm, shifts

    @property
    def inputs(self) -> Sequence[Tensor]:
        return [self.data]

    def compute(self) -> Tensor:
        x: Tensor = at_once(self.kind, self.data, self.due, self.norm).contiguous()
        return x.roll(self.shifts, list(range(x.ndim))) if any(self.shifts) else x

    def _box(self, view: Tensor) -> list[range] | None:
        """What a view on the meta device has of each dim, if it only narrows them."""
        if (view.ndim, view.stride(), view.dtype) != (self.like.ndim, self.like.stride(), self.dtype) or view.is_conj():
            return None
        offset, box = int(view.storage_offset()), []
        for size, stride, length in zip(view.shape, view.stride(), self.shape, strict=True):
            start, offset = divmod(offset, stride) if length > 1 else (0, offset)
            box.append(range(start, start + size))
        return box if all(each.stop <= length for each, length in zip(box, self.shape, strict=True)) else None

    def _modes(self, box: Sequence[range]) -> Tensor | None:
        x: Tensor = self.data
        placing = Placing(self.data.device_mesh, layout_of(self.data))
        wanted = [
            [(n - shift) % size for n in run] if shift else run
            for run, shift, size in zip(box, self.shifts, self.shape, strict=True)
        ]
        sharded = [dim for dim in self.due if placing.layout.cuts[dim]]
        if not all(_are_few(wanted[dim], self.due[dim]) for dim in sharded):
            return None
        for dim in sorted(set(range(x.ndim)) - set(sharded), key=lambda dim: (dim in self.due, -dim)):
            x = torch.fft.fft(x, None, dim, self.norm) if dim in self.due else x
            if isinstance(modes := wanted[dim], list):
                x = x.index_select(dim, constant(modes, x.device))
            elif len(modes) < x.shape[dim]:
                x = x.narrow(dim, modes.start, len(modes))
        for dim in sharded:
            x = _times(x.to(self.dtype), dim, _waves(self.kind, wanted[dim], self.due[dim], self.norm, placing, dim))
        return partials.settled(cast(DTensor, x)).contiguous()

    def stand_in(self, x: Placeholder, func: hook.Function, args: Args, kwargs: Kwargs) -> Tensor | None:
        name, steps = calls.name_of(func), place_of(x).steps
        is_product = name in calls.PRODUCTS and len(tensors_in(*args)) > 1
        is_copied = name in calls.JOINS | {"setitem", "copy_", "sum", "mean"}
        # Had these given a view, it would be a placeholder.
        is_copied |= name in ("contiguous", "reshape", "flatten")
        if not (calls.is_pointwise(func, args, kwargs) or ((is_product or is_copied) and calls.is_pytorchs(func))):
            return None
        boxes = [self._box(step.like) for step in steps]
        count = next((n for n, box in enumerate(boxes) if box is None), len(steps))
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            if not count or (found := self._modes(cast(list[range], boxes[count - 1]))) is None:
                return None
        for step in steps[count:]:
            found = step(found)
        return found


def _start(name: str, usual: hook.Handler, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    scope = _scope.running.get()
    if not (scope and args and is_here(x := args[0]) and x.dtype in _DTYPES and x.nbytes > SMALL_BYTES):
        return NotImplemented
    if len(tensors_in(*args, *kwargs.values())) > 1 or isinstance(x.device_mesh, GroupMesh) or x.is_meta:
        return NotImplemented
    # A custom function would give the placeholder a history, which settling would drop.
    if identity.is_in_custom_function() or dispatch.is_recording() or (layout := layout_of(x)).is_pending:
        return NotImplemented
    kind, due, norm, like = _parsed(name, args, kwargs)
    if not any(layout.cuts[dim] for dim in due) or any(x.shape[dim] != length for dim, length in due.items()):
        return NotImplemented
    _fields.setdefault(scope, {})[x.ndim, frozenset(due)] = Placing(x.device_mesh, layout)
    if layout.cuts[last := list(due)[-1]]:
        data = x.clone()  # It may be written to.
    else:
        data, kind = kind(x, {last: due.pop(last)}, norm), kind.on_full_spectra
    return base.placeholder(
        Spectrum(torch.empty_like(like, memory_format=torch.contiguous_format), data, kind, due, norm, [0] * x.ndim)
    )


def _shifted(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    direction = {"fft_fftshift": 1, "fft_ifftshift": -1}.get(calls.name_of(func))
    if not direction or base.is_view(x := args[0]) or (x.requires_grad and not torch.is_grad_enabled()):
        return NotImplemented
    source, dim = source_of(x), [*args[1:], canonical(kwargs).get("dim")][0]
    assert isinstance(source, Spectrum | Constant)
    with dispatch.unobserved():
        func(place_of(x).like, dim)  # for PyTorch's own errors
    shifts = list(source.shifts)
    for each in range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim:
        shifts[each] = (shifts[each] + direction * (x.shape[each] // 2)) % x.shape[each]
    if isinstance(source, Constant):
        return base.placeholder(source.changed(source.writes, shifts))
    return base.placeholder(Spectrum(source.like, source.data, source.kind, source.due, source.norm, shifts))


def _compacted(source: Constant, dims: Sequence[int], placing: Placing) -> tuple[Tensor, dict[int, list[int]]] | None:
    """A tensor with only the places along `dims` that were written to, and the mode that each of those holds."""
    like, boxes = torch.empty(source.shape, device="meta"), []
    for subscript, _ in source.writes:
        entries = subscript if type(subscript) is tuple else (subscript,)
        if not all(each is ... or (type(each) is slice and each.step in (None, 1)) for each in entries):
            return None
        view = like[subscript]
        corner = torch.unravel_index(torch.tensor(view.storage_offset() if view.numel() else 0), like.shape)
        boxes.append([range(int(start), int(start) + size) for start, size in zip(corner, view.shape, strict=True)])
    used = {dim: sorted({n for box in boxes for n in box[dim]}) for dim in dims}
    shape = [len(used[dim]) if dim in used else size for dim, size in enumerate(source.shape)]
    if 2 * math.prod(shape) > like.numel() or not all(shape):
        return None
    mesh, field = placing
    kept = [
        Shard(own[0]) if (own := dtensor.sharding(each)) and own[0] not in dims else Replicate()
        for each in field.placements
    ]
    x = source.filled(shape, Placing(mesh, layout_on(mesh, shape, source.dtype, kept)))
    for box, (_, value) in zip(boxes, source.writes, strict=True):
        starts = [used[dim].index(run.start) if dim in used and run else run.start for dim, run in enumerate(box)]
        x[tuple(slice(start, start + len(run)) for start, run in zip(starts, box, strict=True))] = value
    others = [dim for dim, shift in enumerate(source.shifts) if shift and dim not in used]
    x = x.roll([source.shifts[dim] for dim in others], others) if others else x
    return x, {dim: [(n + source.shifts[dim]) % source.shape[dim] for n in used[dim]] for dim in dims}


def _from_few_modes(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """The inverse transform of zeros with a few boxes written, sharded like the field that was last transformed."""
    name, scope = calls.name_of(func), _scope.running.get()
    if not (scope and name.startswith(("fft_ifft", "fft_irfft")) and name in _TRANSFORMS):
        return NotImplemented
    source = source_of(args[0])
    if len(tensors_in(*args, *kwargs.values())) > 1 or not isinstance(source, Constant) or base.is_view(args[0]):
        return NotImplemented
    if not (source.is_zero and source.writes and source.dtype in (torch.complex64, torch.complex128)):
        return NotImplemented
    kind, lengths, norm, _ = _parsed(name, args, kwargs)
    placing = _fields.get(scope, {}).get((len(source.shape), frozenset(lengths)))
    if not placing or placing.mesh.device_type != source.device.type:
        return NotImplemented
    if not (compacted := _compacted(source, list(lengths), placing)):
        return NotImplemented
    (x, modes), halved = compacted, list(lengths)[-1] if kind.halves_input else None
    limits = {dim: length // 2 + 1 if dim == halved else length for dim, length in lengths.items()}
    sharded = [dim for dim in lengths if placing.layout.cuts[dim]]
    are_within = all(max(modes[dim]) < limits[dim] for dim in lengths)
    if not (are_within and all(_are_few(modes[dim], lengths[dim]) for dim in sharded)):
        return NotImplemented
    for dim in sorted(lengths, key=lambda dim: (dim == halved, dim not in sharded)):
        length = lengths[dim]
        if dim not in sharded:
            if modes[dim] != list(range(len(modes[dim]))):
                zeros = torch.constant_pad_nd(
                    x.narrow(dim, 0, 0), [0, 0] * (x.ndim - 1 - dim) + [0, max(modes[dim]) + 1]
                )
                x = zeros.index_copy(dim, constant(modes[dim], x.device), x)
            x = (kind if dim == halved else kind.on_full_spectra)(x, {dim: length}, norm)
            continue
        waves: Tensor = _waves(kind, modes[dim], length, norm, placing, dim)
        if dim == halved:  # All but the first and the middle mode stand for their mirror images too.
            waves = waves * constant([1 if 2 * n % length == 0 else 2 for n in modes[dim]], x.device)
            x = _times(torch.cat([x.real, x.imag], dim), dim, torch.cat([waves.real, -waves.imag], 1).T)
        else:
            x = _times(x, dim, waves.T)
    return x.contiguous()


STARTS.update(
    {
        name: partial(_start, name)
        for name, (kind, _) in _TRANSFORMS.items()
        if not (kind.is_inverse or kind.halves_input)
    }
)
Spectrum.uses += [_shifted]
Constant.uses += [_shifted, _from_few_modes]
