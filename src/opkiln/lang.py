"""The op language. Import it as `from opkiln import lang as kl`; docs/language.md is its manual."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from opkiln import _dtypes
from opkiln._errors import TraceError, suggest
from opkiln._graph import limits as _limits
from opkiln._graph import primitives as _table
from opkiln._graph.nodes import ELEMENT, ROW, UNIFORM, Node, Shape
from opkiln._language import values as _values
from opkiln._language.values import BoolTensor, Flag, InOut, IntPerRow, IntTensor, PerRow, Tensor, Value

__all__ = [  # noqa: RUF022 (grouped by topic)
    "Tensor", "InOut", "IntTensor", "BoolTensor", "PerRow", "IntPerRow", "Flag", "Value",
    "float32", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64",
    "clamp", "where", "cast", "require", "mean",
    "columns", "width", "take", "per_row", "split", "concat", "unpair", "pair",
]  # fmt: skip

float32, float16, bfloat16 = "float32", "float16", "bfloat16"
int8, uint8, int16, int32, int64 = "int8", "uint8", "int16", "int32", "int64"

if TYPE_CHECKING:  # type checkers cannot see what _publish makes

    def _unary(x: Value) -> Tensor: ...
    def _binary(a: Value, b: Value) -> Tensor: ...
    def _reduction(x: Value, axis: int | None = -1) -> Tensor: ...

    exp = expm1 = log = log1p = tanh = erf = sigmoid = sin = cos = sqrt = rsqrt = _unary
    abs = sign = floor = round = stop_gradient = _unary
    minimum = maximum = _binary
    sum = amax = amin = _reduction

    def __getattr__(name: str) -> Callable[..., Tensor]: ...


def _check_last_axis(x: Value, function: str) -> None:
    if isinstance(x, Tensor) and x._last_axis == "dropped" and x._node.level == ROW:
        raise TraceError(
            f"kl.{function} is along a row, and this value has one element for each row, with no axis for them. "
            "Reduce it with axis=None, or outside the op"
        )


def _publish(name: str) -> None:
    """Make an entry of the table a function of this module."""

    def unary(x: Value) -> Tensor:
        return _values.apply(name, x)

    def binary(a: Value, b: Value) -> Tensor:
        return _values.apply(name, a, b)

    def reduction(x: Value, axis: int | None = -1) -> Tensor:
        if axis is not None and (not isinstance(axis, int) or axis != -1):
            raise TraceError("a reduction takes axis=-1 (the last axis) or axis=None (the whole tensor)")
        [node] = _values.promoted(x, at_least="int")
        if axis is not None:
            _check_last_axis(x, name)
        reduced = _values.current_graph().reduce(name, node, UNIFORM if axis is None else ROW)
        result = _values.selected(reduced, x) if _table.REDUCERS[name].selects else Tensor(reduced)
        result._last_axis = "kept" if reduced.level == ROW else None
        return result

    function: Callable[..., Tensor]
    if name in _table.REDUCERS:
        function = reduction
        axes = "It reduces the last axis and keeps it, or with `axis=None` the whole tensor to no axes."
        function.__doc__ = f"{_table.REDUCERS[name].doc}\n\n{axes}"
    else:
        function = unary if len(_table.PRIMITIVES[name].vjp) == 1 else binary
        function.__doc__ = _table.PRIMITIVES[name].doc
    function.__name__ = function.__qualname__ = name
    globals()[name] = function
    __all__.append(name)


for _name in [*(name for name, entry in _table.PRIMITIVES.items() if entry.doc), *_table.REDUCERS]:
    _publish(_name)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Tensor:
    """`x` held within the bounds. On a bound, `x` keeps the whole gradient, and a NaN gets none, as in torch."""
    held: Tensor = _values.snapshot(x) if isinstance(x, Tensor) else Tensor(_values.node_of(x))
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
    _condition(condition, "where")
    return _values.apply("where", condition, a, b)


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
        return _values.apply("ne", x, 0)
    [node] = _values.promoted(x, at_least=kind)
    result = _values.derived(_values.current_graph().add("cast", node, attribute=rule, kind=kind), x)
    result._storage, result._is_cast = rule, True
    return result


def require(x: Value, condition: Value, message: str) -> Tensor:
    """`x`, if the condition holds everywhere. Else the CPU raises DataError, and a device gives NaN.

    It holds also if its result is not used.
    """
    [node] = _values.promoted(x, at_least="float")
    # What a C string cannot carry is spelt out, so that a kernel and the fallback say the same.
    text = str(message).encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    _limits.check_message(text)
    graph = _values.current_graph()
    checked = graph.add("require", node, _condition(condition, "require"), attribute=text)
    graph.requirements.append(checked)
    is_float = _values.kind_of(x) == "float"
    passed = checked if is_float else graph.like(_values.node_of(x), checked)
    result = _values.selected(passed, x, by=[condition] if checked.level > node.level else [])
    result._among_floats = None if is_float else checked
    return result


def mean(x: Value, axis: int | None = -1) -> Tensor:
    """The sum over `axis`, divided by the number of its terms."""
    if axis is not None:
        _check_last_axis(x, "mean")
    return sum(x, axis) / _extent("count_of" if axis is None else "width_of", x)


def _extent(op: str, x: Value) -> Tensor:
    extent = _values.current_graph().add(op, _values.node_of(x), kind="int", shape=Shape())
    return Tensor(extent)


def width(x: Value) -> Tensor:
    """The length of the last axis of `x`, as an integer."""
    _check_last_axis(x, "width")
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
    result = _values.selected(sum(where(columns(x) == index, x, 0))._node, x)
    result._last_axis = "kept"
    return result


def per_row(x: Value) -> Tensor:
    """Return a reduction without its last axis of length 1, in the shape that a PerRow argument has."""
    node = _values.node_of(x)
    if node.level != ROW or not isinstance(x, Tensor):
        raise TraceError("kl.per_row needs one value per row, such as kl.sum(x)")
    result = _values.selected(node, x)
    result._last_axis, result._among_floats = "dropped", x._among_floats
    return result


def _cut(x: Value, count: int, paired: bool, function: str) -> tuple[Tensor, ...]:
    node = _with_columns(x, function)
    graph = _values.current_graph()
    parts = [graph.add("part", node, attribute=(part, (count, paired))) for part in range(count)]
    assert isinstance(x, Tensor)
    return x._parts(parts, (count, paired))


def _join(parts: tuple[Value, ...], paired: bool, function: str) -> Tensor:
    if len(parts) < 2:
        raise TraceError(f"kl.{function} takes two or more values, each as its own argument")
    _limits.check_parts(len(parts))
    nodes = _values.promoted(*parts, at_least="bool")
    joined = _values.current_graph().add("join", *nodes, attribute=(len(nodes), paired))
    result = _values.selected(joined, *parts)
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
