"""Ops under MindSpore's compiler, which parses Python rather than running it.

An op's call is parsed as one primitive. Once the shapes are known, that runs the op on `Traced` tensors, and
hands the compiler a function of the MindSpore calls that were made, to parse in its place.
"""

import hashlib
import operator
import tempfile
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import MethodType
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from opkiln import ArgumentError
from opkiln.adapter import Recording, Stage

_graph: ContextVar["_Graph | None"] = ContextVar("opkiln_mindspore_graph", default=None)


def ms_dtype(name: str) -> Any:
    return getattr(ms, name)


def _binary(primitive: Any, dtype: Any = None) -> Callable[..., Any]:
    return lambda left, right: elementwise(primitive(), left, right, dtype=dtype)


class Traced:
    """A tensor in a graph, with the methods that the catalogue's composites and the fallback use."""

    __module__ = "mindspore"  # which is how its adapter is found

    def __init__(self, expression: str, shape: Sequence[int], dtype: Any) -> None:
        self.expression, self.shape, self.ndim, self.dtype = expression, tuple(shape), len(shape), dtype

    __truediv__, __and__ = _binary(ops.RealDiv), _binary(ops.LogicalAnd)
    __lt__, __le__, __ne__ = _binary(ops.Less, ms.bool), _binary(ops.LessEqual, ms.bool), _binary(ops.NotEqual, ms.bool)
    __gt__, __ge__ = _binary(ops.Greater, ms.bool), _binary(ops.GreaterEqual, ms.bool)

    def __getitem__(self, index: Any) -> Any:
        return call(operator.getitem, self, index, shape=np.broadcast_to(0, self.shape)[index].shape, dtype=self.dtype)

    def __bool__(self) -> bool:
        raise ArgumentError("a tensor has no value while MindSpore compiles its graph.")

    def reshape(self, shape: tuple[int, ...]) -> Any:
        return self if shape == self.shape else call(ops.reshape, self, shape, shape=shape, dtype=self.dtype)


@cache
def _source_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="opkiln-mindspore-")


class _Graph:
    """The source of one function, while it is traced."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: list[Any] = []

    def _expression(self, value: Any) -> str:
        if isinstance(value, Traced):
            return value.expression
        if isinstance(value, list | tuple):
            items = "".join(f"{self._expression(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, slice):
            return ":".join("" if each is None else str(each) for each in (value.start, value.stop, value.step))
        if value is None or isinstance(value, int) or value is ...:
            return "..." if value is ... else repr(value)
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def add(self, function: Any, arguments: Sequence[Any]) -> str:
        name, words = f"t{len(self._lines)}", [*map(self._expression, arguments)]
        if function is operator.getitem:
            self._lines.append(f"{name} = {words[0]}[{words[1].strip('()')}]")
        else:
            self._lines.append(f"{name} = {self._expression(function)}({', '.join(words)})")
        return name

    def function(self, parameters: str, body: Callable[[], Any]) -> Any:
        token = _graph.set(self)
        try:
            self._lines.append(f"return {self._expression(body())}")
        finally:
            _graph.reset(token)
        lines = [f"def make({', '.join(f'c{n}' for n in range(len(self._constants)))}):\n"]
        lines += [f"    def opkiln_call({parameters}):\n", *(f"        {line}\n" for line in self._lines)]
        source = "".join([*lines, "    return opkiln_call\n"])
        path = Path(_source_folder().name) / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
        path.write_text(source)  # the compiler reads it again, in Python and in C++
        namespace: dict[str, Any] = {"__name__": __name__}
        exec(compile(source, path, "exec"), namespace)
        return namespace["make"](*self._constants)


def call(function: Any, *arguments: Any, shape: Sequence[int], dtype: Any) -> Any:
    """Calls a MindSpore function whose result has this shape and dtype, or adds that call to the graph."""
    graph = _graph.get()
    return Traced(graph.add(function, arguments), shape, dtype) if graph else function(*arguments)


def elementwise(function: Any, *values: Any, dtype: Any = None) -> Any:
    tensors = [value for value in values if hasattr(value, "shape")]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return call(function, *values, shape=shape, dtype=dtype or tensors[-1].dtype)


def constant(tensor: Any) -> Any:
    return call(ops.stop_gradient, tensor, shape=tensor.shape, dtype=tensor.dtype)


def _items(name: str, like: Sequence[Any]) -> list[Any]:
    return [Traced(f"{name}[{n}]", each.shape, each.dtype) for n, each in enumerate(like)]


def staged(stage: Stage, entry_point: str) -> Sequence[Any]:
    shapes, dtypes = zip(*((shape, ms_dtype(dtype)) for shape, dtype in stage.outputs), strict=True)
    is_single = len(shapes) == 1
    types = tuple(map(ms.dtype.TensorType, dtypes))  # with a bare dtype, no axes would mean a number, with no gradient
    declared = (shapes[0], types[0]) if is_single else (shapes, types)
    custom = ops.Custom(entry_point, *declared, func_type="aot")
    custom.add_prim_attr("opkiln", f"{stage.name} {stage.outputs}")  # primitives with equal attributes count as one
    operands = ms.Tensor(stage.ticket), *stage.operands
    if not (graph := _graph.get()):
        return [custom(*operands)] if is_single else list(custom(*operands))
    name = graph.add(custom, operands)
    outputs = [Traced(name, *each) for each in zip(shapes, dtypes, strict=True)]
    return outputs if is_single else _items(name, outputs)


def recorded(recording: Recording, tensors: Sequence[Any], scalars: Sequence[Any]) -> Sequence[Any]:
    """Traces both passes, and calls them as one cell."""
    given = (*tensors, *(scalar for scalar in scalars if hasattr(scalar, "shape")))
    inputs = [Traced(f"x{n}", each.shape, each.dtype) for n, each in enumerate(given)]
    traced_scalars = iter(inputs[len(tensors) :])
    scalars = [next(traced_scalars) if hasattr(scalar, "shape") else scalar for scalar in scalars]
    results: list[Any] = []
    outputs: list[Any] = []
    kept: list[Any] = []

    def forward() -> tuple[Any, ...]:
        results[:], kept[:] = recording.forward(inputs[: len(tensors)], scalars)
        outputs.extend(results + [each for each in kept if not any(each is known for known in inputs + results)])
        return tuple(outputs)

    def backward() -> tuple[Any, ...]:
        passed = dict(zip(map(id, outputs), _items("outputs", outputs), strict=True))
        saved = [passed.get(id(each), each) for each in kept]
        gradients = recording.backward(saved, _items("cotangents", results), scalars)
        gradients += [None] * (len(inputs) - len(gradients))
        pairs = zip(inputs, gradients, strict=True)
        return tuple(elementwise(ops.ZerosLike(), each) if gradient is None else gradient for each, gradient in pairs)

    names = ", ".join(each.expression for each in inputs)
    passes = {
        "construct": _Graph().function(f"self, {names}", forward),
        "bprop": _Graph().function(f"self, {names}, outputs, cotangents", backward),
    }
    cell = type(f"opkiln_{recording.name}", (ms.nn.Cell,), passes)()
    return _items(call(cell, *given, shape=(), dtype=None).expression, results)


def _argument(expression: str, shape: Any, dtype: Any, value: Any) -> Any:
    """What the compiler knows of an argument, as a value that an op takes."""
    if isinstance(dtype, list | tuple):
        parts = zip(shape, dtype, value, strict=True)
        return [_argument(f"{expression}[{n}]", *part) for n, part in enumerate(parts)]
    if hasattr(dtype, "element_type"):
        return Traced(expression, shape, dtype.element_type())
    if value is not None or dtype is None:
        return value
    if dtype in (ms.bool, ms.int32, ms.int64, ms.float32, ms.float64):
        return call(ops.scalar_to_tensor, Traced(expression, (), dtype), dtype, shape=(), dtype=dtype)
    raise ArgumentError(f"an argument of type {dtype} has no value while MindSpore compiles. Make it a constant.")


class _Expand(ops.PrimitiveWithInfer):  # type: ignore[misc]
    def __init__(self, op: Any) -> None:
        super().__init__(f"opkiln_{op.__name__}")
        self.op = op
        self.add_prim_attr("constexpr_prim", True)
        self.add_prim_attr("forbid_reuse_result", True)
        self.add_prim_attr("op_id", id(op))

    def __infer__(self, args: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        def body() -> Any:
            named = zip(kwargs["value"].items(), kwargs["shape"], kwargs["dtype"], strict=True)
            return self.op(
                *_argument("args", args["shape"], args["dtype"], args["value"]),
                **{key: _argument(f"kwargs[{key!r}]", shape, dtype, value) for (key, value), shape, dtype in named},
            )

        return {"dtype": None, "shape": None, "value": None, "fn": (_Graph().function("args, kwargs", body),)}


def parsed_method(op: Any, function: Callable[..., Any] | None) -> Any:
    """What the compiler parses for a call of `op`. A user's composite `function` is MindSpore code already."""
    expand = _Expand(op)

    def expanded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return expand(args, kwargs)

    def parsed(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)  # type: ignore[misc]

    return MethodType(parsed if function and not function.__module__.startswith("opkiln.") else expanded, op)
