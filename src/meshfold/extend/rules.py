"""`meshfold.rule`: check what a user states about an op or any other kernel, and put it into effect."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from meshfold._torch import dispatch, spellings
from meshfold.dtensor import handlers, keys
from meshfold.engine import registry
from meshfold.engine.dry_run import at_real_size
from meshfold.extend import interception
from meshfold.extend.callables import Ruled
from meshfold.extend.custom_op import CustomOp, rehearse_custom
from meshfold.extend.stated import NAMED_FOLDS, Halo, Statement, widths
from meshfold.folds import Fold, RuleError
from meshfold.kernel.user_code import user_kernel
from meshfold.mesh.plan.rule import Term, parse

_ARGUMENT = re.compile(r"(?:^|(?<=,))\s*(\w+)\s*:")


def _checked(terms: list[Term], count: int, what: str) -> list[Term]:
    terms = terms if count or any(terms) else []
    if len(terms) != count:
        raise RuleError(f"the pattern needs a term for each of the {count} {what}, got {len(terms)}")
    for words in terms:
        if twice := [word for word in words if word != "1" and words.count(word) > 1]:
            raise RuleError(f"{twice[0]!r} stands twice in {' '.join(words)!r}")
    return terms


def _names(given: str | Sequence[str]) -> frozenset[str]:
    return frozenset(given.replace(",", " ").split() if isinstance(given, str) else given)


def _check_dims(statement: Statement) -> None:
    known = {word for words in statement.inputs.values() for word in words} - {"1"}
    if unknown := {*statement.whole, *statement.folded, *statement.halo, *statement.exchange.values()} - known:
        raise RuleError(f"no argument has a dim called {min(unknown)!r}")
    if both := statement.whole & statement.folded:
        raise RuleError(f"{min(both)!r} cannot be both whole and folded")
    if bound := (statement.whole | statement.folded).intersection(statement.halo):
        raise RuleError(f"{min(bound)!r} has a halo, so it can be neither whole nor folded")
    if bound := statement.whole.intersection(statement.exchange.values()):
        raise RuleError(f"{min(bound)!r} is split in exchange for another dim, so it cannot be whole")
    if "..." in {*statement.halo, *statement.exchange, *statement.exchange.values()}:
        raise RuleError("a halo and an exchange need dims with names, not '...'")
    for n, words in enumerate(statement.outputs):
        if "..." in words and "..." not in known:
            raise RuleError(f"output {n} has '...', but no argument does")
        if lacking := known - statement.whole - statement.folded - set(words):
            raise RuleError(f"output {n} lacks {min(lacking)!r}, so that dim must be listed as whole or folded")
        if isinstance(statement.by, Fold) and (kept := statement.folded.intersection(words)):
            raise RuleError(f"a Fold makes all outputs from its state, so output {n} cannot keep {min(kept)!r}")
    for name in statement.mutated:
        if lacking := known - statement.whole - set(statement.inputs[name]):
            raise RuleError(f"the op writes to {name}, which lacks {min(lacking)!r}, so that dim must be whole")
    if idle := [name for name in statement.folded if all(name in words for words in statement.outputs)]:
        raise RuleError(f"{min(idle)!r} is folded, but no output lacks it")


def _check_options(statement: Statement) -> None:
    by = statement.by
    if not (isinstance(by, Fold) or (isinstance(by, str) and by in NAMED_FOLDS)):
        raise RuleError(f"by must be a meshfold.Fold or one of {', '.join(NAMED_FOLDS)}; got {by!r}")
    if by != "sum" and not statement.folded:
        raise RuleError("by is given, but no dim is folded")
    if unknown := statement.linear - statement.inputs.keys():
        raise RuleError(f"linear names {min(unknown)!r}, which is not among the tensors {list(statement.inputs)}")
    if unknown := frozenset(statement.mutated) - statement.inputs.keys():
        raise RuleError(f"writes names {min(unknown)!r}, which is not among the tensors {list(statement.inputs)}")
    if statement.halo and statement.mutated:
        raise RuleError("an op that writes to an argument cannot have a halo")
    for each in statement.halo.values():
        if not callable(each):
            widths(each)
    if statement.linear and (statement.mutated or by not in ("sum", "mean")):
        raise RuleError(
            "a Partial operand cannot pass through an op that writes to an argument, or folds by other than a sum"
        )


def _stated(
    name: str,
    pattern: str,
    *,
    whole: str | Sequence[str] = (),
    folded: str | Sequence[str] = (),
    by: str | Fold = "sum",
    linear: str | Sequence[str] = (),
    may_fail: bool = False,
    halo: Mapping[str, Halo] | None = None,
    exchange: Mapping[str, str] | None = None,
    writes: str | Sequence[str] = (),
) -> Statement:
    """Terms that name no argument are listed under their numbers."""
    arguments = _ARGUMENT.findall(pattern.partition("->")[0]) if isinstance(pattern, str) else []
    left, right = parse(_ARGUMENT.sub("", pattern, count=len(arguments)) if arguments else pattern)
    if arguments and len(set(arguments)) != len(left):
        raise RuleError("either no term names its argument, or each names another")
    if not (isinstance(halo, Mapping | None) and isinstance(exchange, Mapping | None)):
        raise RuleError('halo and exchange are dicts, as in halo={"time": (3, 0)} and exchange={"time": "head"}')
    inputs = dict(zip(arguments or map(str, range(len(left))), left, strict=True))
    lift = user_kernel(by.lift) if isinstance(by, Fold) and by.lift is not None else None
    options = _names(folded), by, _names(linear), may_fail, dict(halo or {}), dict(exchange or {}), lift
    return Statement(name, inputs, right, sorted(_names(writes)), _names(whole).union(exchange or ()), *options)


def _declare_op(op: dispatch.Overload, statement: Statement) -> None:
    name = statement.name
    if (name in registry.REGISTRY and registry.is_built_in(name)) or name.startswith("meshfold::"):
        raise RuleError("meshfold has its own rule for it")
    if (returns := dispatch.fresh_tensors_returned(op)) is None:
        raise RuleError("the op must return only tensors, and no list or view")
    if statement.mutated:
        raise RuleError("the op's schema says what it writes, so writes cannot")
    tensors = [each.name for each in dispatch.parameters(op) if each.holds_tensors]
    terms = [*statement.inputs.values()]
    if "0" not in statement.inputs:
        if statement.inputs.keys() != set(tensors):
            raise RuleError(f"the pattern names {list(statement.inputs)}, but the tensor arguments are {tensors}")
        terms = [statement.inputs[each] for each in tensors]
    inputs = dict(zip(tensors, _checked(terms, len(tensors), f"tensor arguments {tensors}"), strict=True))
    outputs = _checked([*statement.outputs], returns, "outputs")
    statement = replace(statement, inputs=inputs, outputs=outputs, mutated=dispatch.mutated_names(op))
    _check_dims(statement)
    _check_options(statement)
    registry.op(op.name(), dry_run=at_real_size(partial(rehearse_custom, op)))(partial(CustomOp, op, statement))
    handlers.add(registry.REGISTRY[op.name()])
    keys.clear_caches()


def _ruled(statement: Statement, signature: inspect.Signature | None = None) -> Ruled:
    for terms in (statement.inputs.values(), statement.outputs):
        _checked([*terms], len(terms), "tensors")
    if "0" in statement.inputs and (statement.linear or statement.mutated):
        raise RuleError("linear and writes need terms that name their arguments, as in 'x: row column -> row'")
    takes_any = not signature or any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if signature and not takes_any and "0" not in statement.inputs:
        unknown = statement.inputs.keys() - signature.parameters.keys()
        if unknown:
            raise RuleError(f"the pattern names {min(unknown)!r}, but the arguments are {list(signature.parameters)}")
    if statement.mutated and not any(statement.outputs):
        statement = replace(statement, outputs=[])
    _check_dims(statement)
    _check_options(statement)
    return Ruled(statement)


def ruled(name: str, pattern: str, **options: Any) -> Ruled:
    """For adapters: the way to run kernels of this pattern, which data cannot make raise. The options are `rule`'s."""
    return Ruled(_ruled(_stated(name, pattern, **options)).statement, never_fails=True)


def rule(
    op: object,
    pattern: str,
    *,
    whole: str | Sequence[str] = (),
    folded: str | Sequence[str] = (),
    by: str | Fold = "sum",
    linear: str | Sequence[str] = (),
    may_fail: bool = False,
    halo: Mapping[str, Halo] | None = None,
    exchange: Mapping[str, str] | None = None,
    writes: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """Say what each dim of a kernel is, so that it runs on DTensors while meshfold is enabled.

    `op` is a `torch.library` op, an `autograd.Function` or any other function. It gets each rank's local tensors. The
    result is `op` under the rule, to call in place of a function that is no module's global.

    pattern: a term for each tensor argument and each output, as in `"... k, k n -> ... n"`. Terms may name their
        arguments, as in `"x: ... k, weight: k n -> ... n"`.
    whole: dims that must not be split. Dims that are neither whole nor folded are free: shards pass through.
    folded: dims that may be split if the ranks' results are then merged `by` "sum", "mean", "prod", "max", "min",
        "logsumexp" or a `Fold`.
    linear: arguments in which the op is linear, so that a `Partial` one stays so.
    may_fail: whether data can make the op raise on one rank of an accelerator. All then do, and the host waits at
        each call. On the CPU they always do.
    halo: for dims along which an output reads its neighbours, how many: a number, a pair of those before and after,
        or a function that gives either for the op's arguments.
    exchange: for dims that must be whole, a free dim to split instead, as in `{"time": "head"}`. The results are
        sharded as the arguments were.
    writes: the arguments that a function changes in place.

    A malformed rule raises `RuleError`. A second rule for an op replaces the first.
    """
    overload = None if interception.can_take(op) else spellings.overload_of(op)
    name = dispatch.op_name(overload) if overload else interception.name_of(op)
    options = {"whole": whole, "folded": folded, "by": by, "linear": linear, "may_fail": may_fail}
    try:
        statement = _stated(name, pattern, halo=halo, exchange=exchange, writes=writes, **options)  # type: ignore[arg-type]
        if overload is None:
            return interception.intercept(op, _ruled(statement, interception.signature_of(op)))
        _declare_op(overload, statement)
    except RuleError as error:
        raise RuleError(f"bad rule for {name}: {error}") from None
    return overload
