"""Rules: say what each dim is to an op, and leave the communication to the planner."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from meshfold.folds import RuleError

Term = Sequence[str]  # a word for each dim of a tensor
Labels = tuple[str | None, ...]  # None is a dim of size 1 that stands for nothing, and so is never split


@dataclass(frozen=True)
class Rule:
    """A term for each operand and each output, as in einops: `batch class ..., batch ..., class -> batch ...`.

    Dims with one name are split alike. `1` is a dim of size 1, and `...` is any number of free dims
    (`...1` is the last of them). Named dims and `...` broadcast as in PyTorch. A name that is in none
    of the sets below is free: shards pass through it.

    A *list* is a dim with an entry for some places of the `listed` dims, such as those that a mask picks. If only
    outputs have it, its length depends on values: it counts as 0 here, and the op's forward finds the real one.
    """

    inputs: Sequence[Term]
    outputs: Sequence[Term]
    folded: frozenset[str] = frozenset()  # may be split, if the ranks then merge states
    indexed: frozenset[str] = frozenset()  # may be split for free, but the op must know the global indices
    whole: frozenset[str] = frozenset()  # must not be split
    fetched: frozenset[str] = frozenset()  # of `whole`: bringing these of a smaller operand together is no gather
    ordered: frozenset[str] = frozenset()  # each rank must hold one run of it, in rank order
    becomes: Mapping[str, str] = field(default_factory=dict)  # a small operand's shards split this output dim instead
    follows: Mapping[str, str] = field(default_factory=dict)  # split with a dim of another length: elements move
    listed: frozenset[str] = frozenset()  # a mesh dim that splits one of these shards each of `lists` evenly
    lists: frozenset[str] = frozenset()
    keeps_first: bool = False  # the result is written to the first operand, so the others move to that
    additive: bool = False  # a `Partial` sum may pass through if all operands have it
    linear: frozenset[int] = frozenset()  # operands whose `Partial` sum may pass through to the outputs
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the names that only outputs have
    state_bytes: int = 0  # for each element of the dims that are not folded
    defers_sum: bool = False  # the outputs may stay Partial instead of being merged
    never_deferred: frozenset[str] = frozenset()  # of `folded`: the op needs merges across these for its own work
    holds_gradients: bool = False  # among the outputs, whose size then is no sign of a gather

    def __str__(self) -> str:
        return repr(" -> ".join(", ".join(map(" ".join, side)) for side in (self.inputs, self.outputs)))

    def bind(self, shapes: Sequence[Sequence[int]]) -> "BoundRule":
        if len(inputs := self.inputs) != len(shapes):
            raise RuleError(f"{self} needs a term for each of {len(shapes)} operands")
        extra = [
            len(shape) - len(words) + 1 if "..." in words else 0 for words, shape in zip(inputs, shapes, strict=True)
        ]
        labelled = [_labels(tuple(words), count) for words, count in zip(inputs, extra, strict=True)]

        sizes = dict(self.sizes)
        for labels, shape in zip(labelled, shapes, strict=True):
            if len(labels) != len(shape):
                raise RuleError(f"{self} does not fit an operand of shape {list(shape)}")
            for label, size in zip(labels, shape, strict=True):
                if label and sizes.get(label, 1) == 1:
                    sizes[label] = size
                elif size != 1 and not (label and size == sizes[label]):
                    raise RuleError(f"in {self}, {label or 1} cannot have size {size}")
        results = tuple(_labels(tuple(words), max(extra)) for words in self.outputs)
        found = next(iter(self.lists - sizes.keys()), None)
        sizes |= {found: 0} if found else {}
        named = {label for labels in results for label in labels if label} | self.folded | self.indexed | self.whole
        if unknown := named - sizes.keys():
            raise RuleError(f"{self} gives no size to {', '.join(sorted(unknown))}")
        operands = tuple(
            tuple([x if x and size == sizes[x] else None for x, size in zip(labels, shape, strict=True)])
            for labels, shape in zip(labelled, shapes, strict=True)
        )
        shapes = [tuple(sizes[label] if label else 1 for label in labels) for labels in results]
        return BoundRule(self, self._leaders(operands), self._leaders(results), sizes, tuple(shapes), found)

    def _leaders(self, terms: Sequence[Labels]) -> tuple[Labels, ...]:
        if not self.follows:
            return tuple(terms)
        return tuple(tuple(label and self.follows.get(label, label) for label in labels) for labels in terms)

    def lists_of(self, label: str, labels: Labels) -> list[str]:
        """Those among `labels` that are sharded wherever `label` is split."""
        return [each for each in labels if each in self.lists] if label in self.listed else []

    @property
    def exchanged(self) -> frozenset[str]:
        return frozenset(self.follows.values())


def parse(pattern: str) -> tuple[list[Term], list[Term]]:
    """The terms of the operands and of the outputs, from a pattern such as `"row column, column -> row"`."""
    if not isinstance(pattern, str) or pattern.count("->") != 1:
        raise RuleError(f"the pattern must be a string with one '->', got {pattern!r}")
    words = re.split(r"->|[,\s]", pattern)
    if bad := [word for word in words if not (word.isidentifier() or re.fullmatch(r"1?|\.\.\.\d*", word))]:
        raise RuleError(f"{bad[0]!r} is not a name, 1 or ...")
    left, right = pattern.split("->")
    return [each.split() for each in left.split(",")], [each.split() for each in right.split(",")]


def ellipsis(ndim: int) -> list[str]:
    """The names of the dims that `...` stands for. They count from the right, to broadcast."""
    return [f"...{distance}" for distance in range(ndim, 0, -1)]


@lru_cache(maxsize=1024)
def _labels(words: tuple[str, ...], extra: int) -> Labels:
    spelled = (each for word in words for each in (ellipsis(extra) if word == "..." else [word]))
    return tuple(None if word == "1" else word for word in spelled)


@dataclass(frozen=True)
class BoundRule:
    """A rule for operands of known shapes. A dim that follows another has that one's label."""

    rule: Rule
    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    sizes: Mapping[str, int]
    output_shapes: tuple[tuple[int, ...], ...]
    found: str | None = None  # the list whose length depends on values

    @property
    def takes_list(self) -> bool:
        return any(self.rule.lists.intersection(labels) for labels in self.inputs)


def dim_name(dim: int) -> str:
    return f"d{dim}"


def dim_names(dims: Iterable[int]) -> frozenset[str]:
    return frozenset(map(dim_name, dims))


def term(ndim: int, replaced: Mapping[int, str] | None = None) -> list[str]:
    """`d0 d1 d2`, for an op that takes any number of dims. Replace a dim with "" to drop it."""
    return [word for dim in range(ndim) if (word := (replaced or {}).get(dim, dim_name(dim)))]
