"""What a node can be. The value of each member is its name in listings and in generated code."""

from enum import Enum


class Symbol(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python, and every node and instruction is hashed

    def __str__(self) -> str:
        return str(self._value_)


class Kind(Symbol):
    """The nodes that are not pointwise. Each comment starts with the field of `Node` that reads the attribute."""

    CONST = "const"  # literal
    SCALAR = "scalar"  # index: a number passed at run time
    PART = "part"  # index: one part of the state of a fold

    # In a traced graph
    INPUT = "input"  # index: a tensor's memory
    ARANGE = "arange"  # the numbers 0, 1, 2...
    WINDOW = "window"  # place: its argument, read there
    SCATTER = "scatter"  # place: zeros, with its argument written there; the gradient of a window
    REARRANGE = "rearrange"  # sources: permute and broadcast
    CAT = "cat"  # index: its arguments, joined along that dim
    FOLD = "fold"  # over: the state of a fold

    # From `segment` on
    DOMAIN_FOLD = "domain_fold"  # fold: its state over the reduced dims of the domain
    LOAD_AT = "load_at"  # address: an element of memory
    POSITION_AT = "position_at"  # address: the index that such an element would have

    # From `stage` on
    LOAD = "load"  # index: an element of memory, through that access of the stage
    POSITION = "position"  # index: the index that such an element would have

    # In the code of a fold, and in a loop nest
    ARGUMENT = "argument"  # index: stands for an argument of `lift` or `merge`
    REDUCE = "reduce"  # combiner: of all the elements of a tile
    FIRST = "first"  # the first element of a tile
    COUNT = "count"  # the number of elements in a tile
    READ = "read"  # slot: a value that the loop nest keeps


class Primitive(Symbol):
    """The pointwise nodes, which broadcast as in PyTorch."""

    CAST, DETACH, SELECT, PHILOX = "cast", "detach", "select", "philox"
    ROUND = "round"  # drops the bits that `Node.narrow_dtype` lacks
    CHAIN = "chain"  # a product in which zero beats infinity
    ADD, SUB, MUL, DIV, NEG, ABS, COPYSIGN = "add", "sub", "mul", "div", "neg", "abs", "copysign"
    QUOTIENT, FMOD, POW, INTEGER_POW, SQRT, HYPOT = "quotient", "fmod", "pow", "integer_pow", "sqrt", "hypot"
    MAX, MIN, AT_LEAST, AT_MOST = "max", "min", "at_least", "at_most"
    EQ, NE, LT, LE = "eq", "ne", "lt", "le"
    AND, OR, XOR, NOT, INVERT = "and", "or", "xor", "not", "invert"
    FLOOR, CEIL, TRUNC, NEARBYINT = "floor", "ceil", "trunc", "nearbyint"
    EXP, EXP2, EXPM1, LOG, LOG2, LOG10, LOG1P = "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"
    SIN, COS, TAN, ASIN, ACOS, ATAN, ATAN2 = "sin", "cos", "tan", "asin", "acos", "atan", "atan2"
    SINH, COSH, TANH, ASINH, ACOSH, ATANH = "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"
    ERF, ERFC, LGAMMA = "erf", "erfc", "lgamma"


# Named alike in PyTorch and in C's math library.
MATH_FUNCTIONS = frozenset(
    {Primitive.COPYSIGN, Primitive.SQRT, Primitive.HYPOT, Primitive.ERF, Primitive.ERFC, Primitive.LGAMMA}
    | {Primitive.EXP, Primitive.EXP2, Primitive.EXPM1, Primitive.LOG, Primitive.LOG2, Primitive.LOG10, Primitive.LOG1P}
    | {Primitive.SIN, Primitive.COS, Primitive.TAN, Primitive.ASIN, Primitive.ACOS, Primitive.ATAN, Primitive.ATAN2}
    | {Primitive.SINH, Primitive.COSH, Primitive.TANH, Primitive.ASINH, Primitive.ACOSH, Primitive.ATANH}
)
ROUNDINGS = (Primitive.FLOOR, Primitive.CEIL, Primitive.TRUNC, Primitive.NEARBYINT)
ACCESSES = (Kind.LOAD, Kind.POSITION)
TILE_REDUCTIONS = (Kind.REDUCE, Kind.FIRST, Kind.COUNT)
