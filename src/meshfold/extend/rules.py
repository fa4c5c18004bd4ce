"""`meshfold.rule`: check what a user states about an op, and put it into the table."""

from collections.abc import Sequence
from functools import partial

from meshfold._torch import dispatch, spellings
from meshfold.dtensor import handlers, keys
from meshfold.engine import registry
from meshfold.engine.dry_run import at_real_size
from meshfold.extend.custom_op import NAMED_FOLDS, CustomOp, Statement, rehearse_custom
from meshfold.folds import Fold, RuleError
from meshfold.kernel.user_code import user_kernel
from meshfold.mesh.plan.rule import Term, parse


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
    if unknown := (statement.whole | statement.folded) - known:
        raise RuleError(f"no argument has a dim called {min(unknown)!r}")
    if both := statement.whole & statement.folded:
        raise RuleError(f"{min(both)!r} cannot be both whole and folded")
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
    if statement.linear and (statement.mutated or by not in ("sum", "mean")):
        raise RuleError(
            "a pending sum cannot pass through an op that writes to an argument, or folds by other than a sum"
        )


def rule(
    op: object,
    pattern: str,
    *,
    whole: str | Sequence[str] = (),
    folded: str | Sequence[str] = (),
    by: str | Fold = "sum",
    linear: str | Sequence[str] = (),
    may_fail: bool = False,
) -> None:
    """Say what each dim of a `torch.library` op is, so that it runs on DTensors while meshfold is enabled.

    pattern: a term for each tensor argument and each output, as in `"... k, k n -> ... n"`.
    whole: dims that must not be split. Dims that are neither whole nor folded are free: shards pass through.
    folded: dims that may be split if the ranks' results are then merged `by` "sum", "mean", "prod", "max", "min",
        "logsumexp" or a `Fold`.
    linear: arguments in which the op is linear, so that a `Partial` one stays so.
    may_fail: whether data can make the op raise on one rank. All then do, for one byte of traffic a call.

    A malformed rule raises `RuleError`. A second rule for an op replaces the first.
    """
    overload = spellings.overload_of(op)
    name = dispatch.op_name(overload)
    try:
        if (name in registry.REGISTRY and registry.is_built_in(name)) or name.startswith("meshfold::"):
            raise RuleError("meshfold has its own rule for it")
        left, right = parse(pattern)
        if (returns := dispatch.fresh_tensors_returned(overload)) is None:
            raise RuleError("the op must return only tensors, and no list or view")
        tensors = [each.name for each in dispatch.parameters(overload) if each.holds_tensors]
        inputs = dict(zip(tensors, _checked(left, len(tensors), f"tensor arguments {tensors}"), strict=True))
        outputs, mutated = _checked(right, returns, "outputs"), dispatch.mutated_names(overload)
        lift = user_kernel(by.lift) if isinstance(by, Fold) and by.lift is not None else None
        statement = Statement(
            overload, inputs, outputs, mutated, _names(whole), _names(folded), by, _names(linear), may_fail, lift
        )
        _check_dims(statement)
        _check_options(statement)
    except RuleError as error:
        raise RuleError(f"bad rule for {name}: {error}") from None
    registry.op(overload.name(), dry_run=at_real_size(partial(rehearse_custom, overload)))(partial(CustomOp, statement))
    handlers.add(registry.REGISTRY[overload.name()])
    keys.clear_caches()
