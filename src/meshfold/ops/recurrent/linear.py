"""What the linear recurrences share. Each is a fold, whose state is an affine map of the recurrence's own state.

A rank cuts its shard into `Pieces`, and works out each piece's map without knowing the state before it. The `Chain`
then gives each piece that state, with one collective, and the outputs are read from those states.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dtensor, functions
from meshfold.dtensor import calls
from meshfold.engine import arguments
from meshfold.engine.dry_run import DryRun, at_real_size
from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Op, Operand, Runs, Saves, Tensors
from meshfold.folds import compute_dtype
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse
from meshfold.ops.fused.checks import require, require_tensors
from meshfold.ops.recurrent.chain import Chain

Kernel = Callable[..., Any]
SENDS = "a state and its transition from each rank, forward and backward"

# By an op's name, a function that gets its local operands, and gives another library's kernel if one suits them.
KERNELS: dict[str, Callable[..., Kernel | None]] = {}


class Pieces(NamedTuple):
    transitions: Tensor  # [batch, pieces, ...]
    increments: Tensor
    read: Callable[[Tensor], Tensor]  # from the state before each piece to the shard's outputs


class LinearRecurrence(Op):
    """Its arguments are five tensors, the initial state, where documents start, and whether to give the final state."""

    runs = Runs.ALWAYS
    name: ClassVar[str]
    pattern: ClassVar[str]  # for the five tensors, and then for the output and the state
    is_dense: ClassVar[bool] = False
    like: ClassVar[int] = 0  # the operand whose shape and dtype the output has

    def __init__(self, tensors: Sequence[Operand], state: Operand | None, starts: Operand | None, final: bool) -> None:
        self.tensors, self.state, self.starts, self.gives_final = tensors, state, starts, final
        self.operands = (*tensors, *(x for x in (state, starts) if x))
        self.saves = Saves(inputs=range(len(tensors)))
        self.dtype = state_dtype_of(tensors)

    def terms(self) -> tuple[list[Sequence[str]], list[Sequence[str]]]:
        return parse(self.pattern)

    def rule(self, dtype: torch.dtype) -> Rule:
        inputs, (output, state) = self.terms()
        inputs += [state] * bool(self.state) + [["batch", "time"]] * bool(self.starts)
        pairs = zip(inputs, self.operands, strict=True)
        sizes = {word: size for words, x in pairs for word, size in zip(words, x.shape, strict=True)}
        whole = {"key", "group"}.intersection(sizes)
        if sizes.get("group", 1) in (1, sizes.get("head")):
            inputs = [["head" if word == "group" else word for word in words] for words in inputs]
            whole -= {"group"}
        else:  # A shard of the heads would need parts of two groups.
            whole |= {"head"}
        time, outputs = frozenset({"time"}), [output, state][: 1 + self.gives_final]
        return Rule(inputs, outputs, folded=time, ordered=time, whole=frozenset(whole), holds_gradients=True)

    @abstractmethod
    def in_chunks(self, *tensors: Any) -> Pieces:
        """In PyTorch's ops. It gets the five tensors, and where documents start."""

    @abstractmethod
    def by_kernel(self, kernel: Kernel, from_zero: bool, *tensors: Any) -> Pieces:
        """The whole shard as one piece. With `from_zero`, the state before it is known to be zero."""

    def on_shard(self, group: Group, inputs: Tensors) -> Tensors:
        tensors, others = inputs[:5], list(inputs[5:])
        initial, starts = (others.pop(0) if given else None for given in (self.state, self.starts))
        choose = KERNELS.get(self.name) if all(x.numel() for x in tensors) else None
        with torch.autocast(tensors[0].device.type, enabled=False):
            if kernel := choose and choose(*tensors, starts):
                pieces = self.by_kernel(kernel, initial is None and group.size == 1, *tensors, starts)
            else:
                pieces = self.in_chunks(*tensors, starts)
            initial = (
                torch.zeros_like(pieces.increments[:, 0]) if initial is None else group.alike(initial.to(self.dtype))
            )
            before, final = Chain(group, self.is_dense, self.gives_final)(*pieces[:2], initial)
            return [pieces.read(before), final][: 1 + self.gives_final]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        work, shape = partial(self.on_shard, context.group()), inputs[self.like].shape
        # A rank without steps still passes the state on. One without rows or heads has nothing to do with any.
        return work(inputs) if shape[0] and all(shape[2:]) else on_nonempty(context, inputs, work)

    @classmethod
    def dry_run(cls) -> DryRun:
        def results(*args: Any) -> tuple[Tensor, ...]:
            recorded = torch.is_grad_enabled() and any(x.requires_grad for x in arguments.tensors_in(*args))
            dtypes = [args[cls.like].dtype, state_dtype_of(args[:5])][: 1 + args[7]]
            return tuple(torch.empty(0, dtype=dtype, requires_grad=recorded) for dtype in dtypes)

        return at_real_size(results)

    @classmethod
    def on_plain_tensors(cls, *args: Any) -> Tensors:
        tensors = arguments.tensors_in(*args)
        described, _ = arguments.replaced(args, {}, [calls.operand(n, x) for n, x in enumerate(tensors)])
        return cls(*described).on_shard(Group(Communicator(), ()), tensors)

    @classmethod
    def call(
        cls, tensors: Sequence[Tensor], state: Tensor | None, ids: Tensor | None, final: bool, *options: Any
    ) -> Any:
        starts = None if ids is None else ids != torch.cat([ids[:, :1], ids[:, :-1]], 1)[:, : ids.shape[1]]
        args = *tensors, state, starts, bool(final), *options
        results = compiling.as_one_call(_run)(cls, *args)
        return tuple(results) if final else results[0]


def _run(kind: type[LinearRecurrence], *args: Any) -> Any:
    with functions.without_own_modes():
        if any(isinstance(x, DTensor) for x in args):
            return calls.by_name(f"ops.{kind.name}", kind.on_plain_tensors, *args)
        return kind.on_plain_tensors(*args)


def state_dtype_of(tensors: Sequence[Tensor | Operand]) -> torch.dtype:
    return compute_dtype(reduce(torch.promote_types, (x.dtype for x in tensors)))


def check_arguments(name: str, given: Mapping[str, tuple[Any, str]], state: tuple[Any, str], ids: Any) -> None:
    """Each argument comes with the names of its dims. Dims with one name must have one size."""
    optional = {"initial_state": state, "document_ids": (ids, "batch length")}
    sizes: dict[str, int] = {}
    for what, (x, dims) in {**given, **{k: each for k, each in optional.items() if each[0] is not None}}.items():
        require_tensors(name, **{what: x})
        if what == "document_ids":
            require(not (x.is_floating_point() or x.is_complex()), name, f"{what} to be integers", x.dtype, TypeError)
        else:
            require(x.is_floating_point(), name, f"{what} to be floating point", x.dtype, TypeError)
        words = dims.split()
        known = ", ".join(f"{word}={sizes[word]}" if word in sizes else word for word in words)
        fits = x.ndim == len(words) and all(
            sizes.setdefault(*each) == each[1] for each in zip(words, x.shape, strict=True)
        )
        require(fits, name, f"{what} to be [{known}]", list(x.shape))
    heads, groups = sizes.get("heads", 1), sizes.get("groups", 1)
    require(groups > 0 and heads % groups == 0, name, f"a number of groups that divides the {heads} heads", groups)


def for_each_head(x: Tensor, heads: int, dim: int) -> Tensor:
    """`x`, which has groups of heads along `dim`, with each repeated for its heads."""
    return x if x.shape[dim] == heads else x.repeat_interleave(heads // x.shape[dim], dim)


def beside_sharded_heads(grouped: Sequence[Tensor], by_head: Tensor) -> Sequence[Tensor]:
    """Heads can stay sharded once each has its own copy of its group's part."""
    is_sharded = any(isinstance(x, DTensor) and dtensor.shards(x, 2) for x in (*grouped, by_head))
    return [for_each_head(x, by_head.shape[2], 2) if is_sharded and x.shape[2] > 1 else x for x in grouped]
