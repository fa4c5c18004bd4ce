"""Plain operands must be equal on all ranks. This module says when each is compared; `agreement` compares them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from meshfold import _options, _scope
from meshfold._torch import autograd, compiling, dispatch, dtensor, hook, spellings, stack
from meshfold.dtensor import history
from meshfold.dtensor.boundary import communicator, is_here
from meshfold.dtensor.plain.averages import averagers
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.folds import is_accelerator
from meshfold.mesh.comm.agreement.sketch import sketch_of
from meshfold.mesh.comm.agreement.statements import Note

# These take only a dtype, a device or a shape from their second tensor, or are about a tensor rather than its values.
IGNORE_VALUES = frozenset(
    {"to", "type_as", "view_as", "expand_as", "reshape_as", "is_same_size", "is_set_to", "set_", "__set__"}
    | {"_has_compatible_shallow_copy_type", "result_type"}
)
# These overwrite their first argument, or a part of it, which may therefore be uninitialised memory.
_OVERWRITING = frozenset(
    {"copy", "fill", "index_copy", "index_fill", "index_put", "masked_fill", "masked_scatter", "put", "scatter"}
    | {"diagonal_scatter", "select_scatter", "slice_scatter", "__setitem__"}
)
_TAKE_FIRST_RANKS = "fractional_max_pool"  # PyTorch draws a plain tensor for these, and they use the first rank's.
_MOST_DOUBTS = 64


def reads_all(func: hook.Function) -> bool:
    """Whether a call without `out=` depends on the values of all of its plain tensors."""
    name = getattr(func, "__name__", "").partition(".")[0]
    is_special = name in IGNORE_VALUES or name.startswith(_TAKE_FIRST_RANKS) or spellings.works_on_lists(func)
    return not (is_special or (name if name.startswith("_") else name.removesuffix("_")) in _OVERWRITING)


def _read_by(func: hook.Function, args: Args, kwargs: Kwargs, plain: Sequence[Tensor]) -> list[Tensor]:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in IGNORE_VALUES or name.startswith(_TAKE_FIRST_RANKS):
        return []
    if spellings.works_on_lists(func) and len(args[0]) > 1:  # Each place in the lists stands for itself.
        return [x for x in plain if any(x is each for each in (*args, *kwargs.values()))]
    unread = tensors_in(*(kwargs.get(each) for each in spellings.out_keywords(func)))
    if args and (name if name.startswith("_") else name.removesuffix("_")) in _OVERWRITING:
        # What stays of a target that is written in place stays plain, and is compared when it is next used.
        sources = (x for x in tensors_in(*args[1:], *kwargs.values()) if x.dtype == args[0].dtype)
        unread += [args[0]] if name.endswith("_") or any(x.numel() >= args[0].numel() for x in sources) else []
    return [x for x in plain if not any(x is each for each in unread)]


def notes_of(op: str, tensors: Sequence[Tensor], mesh: DeviceMesh) -> list[Note]:
    line, ledger = stack.user_line(), communicator(mesh).ledger(0)
    return [Note(op, line, stack.tensor_text(x.dtype, x.shape), sketch_of(x), ledger.next_place(line)) for x in tensors]


def enter(notes: Sequence[Note], meshes: Sequence[DeviceMesh]) -> None:
    """For a call that all ranks make. The notes are compared at the next collective, or at once."""
    for note in notes:
        note.is_settled = True
    for comm in map(communicator, meshes):
        for mesh_dim in range(len(comm.shape)):
            comm.ledger(mesh_dim).enter(notes)
        # A collective spans one mesh dim, so with several, only some of the ranks would learn of a difference.
        if _options.current.check_plain or (len(comm.shape) > 1 and not is_accelerator(comm.device_type)):
            comm.compare()


def _unchecked(read: Sequence[Tensor], mesh: DeviceMesh) -> Sequence[Tensor]:
    """For a call that all ranks make. In a model's forward, a tensor is compared once for each of its versions."""
    if (scope := _scope.running.get()) is None or scope.mesh is not mesh or _options.current.check_plain:
        return read
    found = []
    for x in read:
        known, version = scope.checked.get(id(x)), dtensor.version(x)
        if known and known[0]() is not x:
            known = None
        if not known or known[1] != version or (type(x) is not Parameter and x.is_inference()):
            scope.checked[id(x)] = weakref.ref(x), version
            own = averagers.get(x) if type(x) is Parameter and not known else None
            found += [] if own and own.gathers_weights and own.mesh is mesh else [x]
    return found


def note(op: str, plain: Sequence[Tensor], mesh: DeviceMesh) -> None:
    """`before_call`, for a call that all ranks make, and that reads all of these."""
    if dispatch.is_capturing(mesh.device_type):
        return
    if read := _unchecked([x for x in plain if x.numel() and not x.is_meta], mesh):
        enter(notes_of(op, read, mesh), [mesh])


def _note_inputs_of_graph(op: str, mesh: DeviceMesh) -> None:
    """A graph runs without meshfold's Python code, so its inputs are compared as they are when it is compiled."""
    with dispatch.without_dispatch_modes():
        real = [x for x in compiling.real_plain_operands() if x.numel() and not x.is_meta]
        notes, comm = notes_of(f"{op} in a compiled function", real, mesh), communicator(mesh)
    for mesh_dim in range(len(comm.shape)):
        comm.ledger(mesh_dim).of_graphs += notes


def before_call(func: hook.Function, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Sequence[Note]:
    """Take note of the plain tensors among `given`. Gives the doubts that the call's results inherit."""
    spread = [x for x in given if isinstance(x, DTensor)]
    doubts = history.doubts_of(spread)
    if not spread or (len(spread) == len(given) and not doubts):
        return ()
    with hook.unhooked():
        if not all(map(is_here, spread)):
            return ()
        plain = [x for x in given if not isinstance(x, DTensor) and x.numel() and not x.is_meta]
        if dispatch.is_transforming():  # What a transform has wrapped is noted below it.
            plain = [x for x in plain if autograd.unwrapped(x) is x]
        read = plain and _read_by(func, args, kwargs, plain)
        if dispatch.is_capturing(spread[0].device_mesh.device_type):
            if read and compiling.is_in_frame():
                _note_inputs_of_graph(stack.function_name(func), spread[0].device_mesh)
            return ()
        is_everywhere = not all(map(dtensor.is_replicated, spread))
        due = _unchecked(read, spread[0].device_mesh) if is_everywhere else read
        notes = notes_of(stack.function_name(func), due, spread[0].device_mesh) if due else []
        if (notes and _options.current.check_plain) or is_everywhere:
            if notes or doubts:
                enter([*doubts, *notes], [*{id(x.device_mesh): x.device_mesh for x in spread}.values()])
            return ()
        if len(doubts) > _MOST_DOUBTS:  # An operand stands for the oldest notes that led to it.
            earlier = f"{doubts[0].op}, or a later call that led to {stack.function_name(func)},"
            locals_ = [dtensor.local_of(x) for x in spread if x.numel() and history.doubts_of([x])]
            doubts = [*doubts[-_MOST_DOUBTS // 2 :], *notes_of(earlier, locals_, spread[0].device_mesh)]
        return [*doubts, *notes]


@stack.entrance
def around(func: hook.Function, args: Args, kwargs: Kwargs, given: Sequence[Tensor], work: Callable[[], Any]) -> Any:
    """Make a call by `work`. `given` are its tensors. The plain ones are noted, and the results get their history."""
    spread = [x for x in given if isinstance(x, DTensor)]
    doubts = before_call(func, args, kwargs, given) if history.doubted or len(spread) < len(given) else ()
    result = work()
    if spread and (doubts or _options.current.replicate_plain) and not compiling.is_active():
        history.record(func, args, kwargs, spread, result, doubts)
    return result


def before_read(x: DTensor, is_on_host: bool = True, with_entries: bool = False) -> None:
    """The values of `x` are about to leave meshfold's sight, perhaps on this rank alone."""
    with hook.unhooked():
        if (
            not (is_here(x) and dtensor.is_connected(x.device_mesh))
            or x.is_meta
            or dispatch.is_capturing(x.device_mesh.device_type)
        ):
            return
        comm, doubts, error = communicator(x.device_mesh), history.doubts_of([x]), None
        # On the CPU, whatever a replicated tensor has from sharded ones has passed a collective, and been compared.
        with_entries |= is_accelerator(comm.device_type) or not dtensor.is_replicated(x)
        for mesh_dim in range(len(comm.shape)):
            error = comm.ledger(mesh_dim).before_read(doubts, with_entries, is_on_host, error)
    if error:
        raise error
