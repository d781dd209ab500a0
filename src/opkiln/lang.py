"""The op language. Import it as `from opkiln import lang as kl`; docs/language.md is its manual."""

from typing import TYPE_CHECKING, Annotated, TypeAlias

from opkiln import _dtypes
from opkiln._errors import TraceError, suggest
from opkiln._graph import limits as _limits
from opkiln._graph.nodes import ELEMENT, ROW, UNIFORM, Node, Shape
from opkiln._language import values as _values
from opkiln._language.values import BoolTensor, InOut, IntPerRow, IntTensor, PerRow, Tensor, Value

__all__ = [  # noqa: RUF022 (grouped by topic)
    "Tensor", "InOut", "IntTensor", "BoolTensor", "PerRow", "IntPerRow", "Flag", "Value",
    "float32", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64",
    "exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos", "sqrt", "rsqrt",
    "abs", "sign", "floor", "round", "minimum", "maximum", "clamp", "where",
    "cast", "stop_gradient", "require",
    "sum", "mean", "amax", "amin",
    "columns", "width", "take", "per_row", "split", "concat", "unpair", "pair",
]  # fmt: skip

Flag: TypeAlias = Annotated[bool, "opkiln.Flag"]
"""A bool that is a run-time value: changing it never rebuilds. Use it in `where`."""

float32, float16, bfloat16 = "float32", "float16", "bfloat16"
int8, uint8, int16, int32, int64 = "int8", "uint8", "int16", "int32", "int64"


def _floating(op: str, x: Value) -> Tensor:
    return _values.arithmetic(op, x, at_least="float")


def exp(x: Value) -> Tensor:
    return _floating("exp", x)


def expm1(x: Value) -> Tensor:
    return _floating("expm1", x)


def log(x: Value) -> Tensor:
    return _floating("log", x)


def log1p(x: Value) -> Tensor:
    return _floating("log1p", x)


def tanh(x: Value) -> Tensor:
    return _floating("tanh", x)


def erf(x: Value) -> Tensor:
    return _floating("erf", x)


def sigmoid(x: Value) -> Tensor:
    return _floating("sigmoid", x)


def sin(x: Value) -> Tensor:
    return _floating("sin", x)


def cos(x: Value) -> Tensor:
    return _floating("cos", x)


def sqrt(x: Value) -> Tensor:
    return _floating("sqrt", x)


def rsqrt(x: Value) -> Tensor:
    return _floating("rsqrt", x)


def abs(x: Value) -> Tensor:
    return _values.arithmetic("abs", x)


def sign(x: Value) -> Tensor:
    """-1, 0 or 1. NaN gives 0, as in torch."""
    return _values.arithmetic("sign", x)


def _whole(op: str, x: Value) -> Tensor:
    node = _values.node_of(x)
    return _floating(op, x) if node.kind == "float" else Tensor(node)


def floor(x: Value) -> Tensor:
    return _whole("floor", x)


def round(x: Value) -> Tensor:
    """The nearest whole number; halves go to the even one."""
    return _whole("round", x)


def minimum(a: Value, b: Value) -> Tensor:
    """The smaller value, or NaN if either is. A tie splits the gradient."""
    return _values.arithmetic("minimum", a, b)


def maximum(a: Value, b: Value) -> Tensor:
    """The larger value, or NaN if either is. A tie splits the gradient."""
    return _values.arithmetic("maximum", a, b)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Tensor:
    """`x` held within the bounds. On a bound, `x` keeps the whole gradient, as in torch."""
    held = Tensor(_values.node_of(x))
    if min is not None:
        held = where(held >= min, held, maximum(held, min))
    if max is not None:
        held = where(held <= max, held, minimum(held, max))
    return held


def _condition(value: Value, function: str) -> Node:
    node = _values.node_of(value)
    if node.kind != "bool":
        raise TraceError(f"kl.{function} needs a comparison as its condition, such as x != 0")
    return node


def where(condition: Value, a: Value, b: Value) -> Tensor:
    """`a` where the condition holds, else `b`. The branch not taken adds exactly zero to a gradient."""
    graph = _values.current_graph()
    return Tensor(graph.where(_condition(condition, "where"), *_values.promoted(a, b, at_least="bool")))


def cast(x: Value, dtype: str | None = None, *, like: Tensor | None = None) -> Tensor:
    """Round to `dtype`, or to the dtype of the argument `like`. Returned as it is, it has that dtype.

    A float becomes an integer by dropping its fraction and saturating; NaN becomes 0.
    """
    if (dtype is None) == (like is None):
        raise TraceError("kl.cast takes either a dtype, such as kl.float16, or like=argument")
    rule: str | int | None
    if like is not None:
        rule, kind = getattr(like, "_storage", None), _values.node_of(like).kind
        if rule is None:
            raise TraceError("like= needs a tensor argument or a cast, as computed values have no dtype")
    elif dtype in (*_dtypes.KERNEL_FLOATS, *_dtypes.INTEGER_RANGES):
        rule, kind = dtype, _dtypes.KINDS[dtype]
    else:
        raise TraceError(f"kl.cast cannot make {dtype!r}. Use a dtype of opkiln.lang, such as kl.float16")
    if kind == "bool":
        return _values.arithmetic("ne", x, 0)
    [node] = _values.promoted(x, at_least=kind)
    return Tensor(_values.current_graph().add("cast", node, attribute=rule, kind=kind), rule, is_cast=True)


def stop_gradient(x: Value) -> Tensor:
    return _values.arithmetic("stop_gradient", x, at_least="bool")


def require(x: Value, condition: Value, message: str) -> Tensor:
    """`x`, if the condition holds everywhere. Else the CPU raises DataError, and a device gives NaN."""
    [node] = _values.promoted(x, at_least="float")
    # What a C string cannot carry is spelt out, so that a kernel and the fallback say the same.
    text = str(message).encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    _limits.check_message(text)
    return Tensor(_values.current_graph().add("require", node, _condition(condition, "require"), attribute=text))


def _reduce(op: str, x: Value, axis: int | None) -> Tensor:
    if axis is not None and (not isinstance(axis, int) or axis != -1):
        raise TraceError("a reduction takes axis=-1 (the last axis) or axis=None (the whole tensor)")
    [node] = _values.promoted(x, at_least="int")
    return Tensor(_values.current_graph().reduce(op, node, UNIFORM if axis is None else ROW))


def sum(x: Value, axis: int | None = -1) -> Tensor:
    """Reduce the last axis and keep it, or with `axis=None` reduce the whole tensor to no axes."""
    return _reduce("sum", x, axis)


def mean(x: Value, axis: int | None = -1) -> Tensor:
    return sum(x, axis) / _extent("count_of" if axis is None else "width_of", x)


def amax(x: Value, axis: int | None = -1) -> Tensor:
    return _reduce("amax", x, axis)


def amin(x: Value, axis: int | None = -1) -> Tensor:
    return _reduce("amin", x, axis)


def _extent(op: str, x: Value) -> Tensor:
    extent = _values.current_graph().add(op, _values.node_of(x), kind="int", shape=Shape())
    return Tensor(extent)


def width(x: Value) -> Tensor:
    """The length of the last axis of `x`, as an integer."""
    return _extent("width_of", x)


def _with_columns(x: Value, function: str) -> Node:
    node = _values.node_of(x)
    if node.level != ELEMENT:
        raise TraceError(f"kl.{function} needs a value with a last axis, not a scalar or a reduction")
    return node


def columns(x: Value) -> Tensor:
    """Each element's index along the last axis of `x`."""
    return Tensor(_values.current_graph().add("column_of", _with_columns(x, "columns"), kind="int"))


def take(x: Value, index: Value) -> Tensor:
    """From each row of `x`, the element at that row's `index`; 0 where the index is out of range."""
    node = _values.node_of(index)
    if node.kind != "int" or node.level == ELEMENT:
        raise TraceError("kl.take needs one integer per row as its index, such as a kl.IntPerRow argument")
    return sum(where(columns(x) == index, x, 0))


def per_row(x: Value) -> Tensor:
    """Return a reduction without its last axis of length 1, in the shape that a PerRow argument has."""
    node = _values.node_of(x)
    if node.level != ROW or not isinstance(x, Tensor):
        raise TraceError("kl.per_row needs one value per row, such as kl.sum(x)")
    return _values.RowResult(node, x._storage, x._is_cast)


def _cut(x: Value, count: int, paired: bool, function: str) -> tuple[Tensor, ...]:
    node = _with_columns(x, function)
    graph = _values.current_graph()
    parts = (graph.add("part", node, attribute=(part, (count, paired))) for part in range(count))
    return tuple(Tensor(part, getattr(x, "_storage", None)) for part in parts)


def _join(parts: tuple[Value, ...], paired: bool, function: str) -> Tensor:
    if len(parts) < 2:
        raise TraceError(f"kl.{function} takes two or more values, each as its own argument")
    _limits.check_parts(len(parts))
    nodes = _values.promoted(*parts, at_least="bool")
    joined = _values.current_graph().add("join", *nodes, attribute=(len(nodes), paired))
    casts = {part._storage if isinstance(part, Tensor) and part._is_cast else None for part in parts}
    storage = casts.pop() if len(casts) == 1 else None
    result = Tensor(joined, storage, is_cast=storage is not None)
    _with_columns(result, function)
    return result


def split(x: Value, parts: int) -> tuple[Tensor, ...]:
    """Cut the last axis into equal blocks."""
    if not isinstance(parts, int) or parts < 2:
        raise TraceError("kl.split needs a constant number of parts, 2 or more")
    _limits.check_parts(parts)
    return _cut(x, parts, False, "split")


def concat(*parts: Value) -> Tensor:
    """Lay values of equal width end to end: the reverse of `split`."""
    return _join(parts, False, "concat")


def unpair(x: Value) -> tuple[Tensor, ...]:
    """The even and the odd elements of the last axis."""
    return _cut(x, 2, True, "unpair")


def pair(even: Value, odd: Value) -> Tensor:
    """Interleave two values: the reverse of `unpair`."""
    return _join((even, odd), True, "pair")


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"opkiln.lang has no {name!r}. {suggest(name, __all__)}")
