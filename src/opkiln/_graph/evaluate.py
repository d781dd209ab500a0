"""Runs a graph as a framework's plain ops: the float64 reference, and the fallback."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkiln._dtypes import DEFAULTS, INTEGER_RANGES, KINDS
from opkiln._errors import DataError
from opkiln._graph.nodes import HOST, REDUCTIONS, ROW, Node, ancestors
from opkiln._graph.numpy_ops import NumPyOps
from opkiln._graph.plain_ops import OPERATORS, PlainOps
from opkiln._graph.program import Form, Program, resolve_dtype
from opkiln._graph.shapes import Shapes, Sizes


class Evaluator:
    """Evaluates nodes of one program for one call, with `arithmetic` as the type of its floats."""

    def __init__(
        self,
        program: Program,
        shapes: Shapes,
        dtypes: Sequence[str],
        ops: PlainOps,
        arithmetic: str,
    ) -> None:
        self._program = program
        self._shapes = shapes
        self._dtypes = dtypes
        self._ops = ops
        self._types = {**DEFAULTS, "float": arithmetic}

    def run(self, roots: Sequence[Node], tensors: Mapping[int, Any], scalars: Sequence[float]) -> dict[Node, Any]:
        # A scalar that the framework is tracing has no value yet, so then nothing is computed on the host.
        is_traced = not all(isinstance(scalar, int | float) for scalar in scalars)
        host = self if is_traced else Evaluator(self._program, self._shapes, self._dtypes, NumPyOps(), "float64")
        nodes = ancestors(roots)
        last_use = {source: node for node in nodes for source in node.inputs if source not in roots}
        values: dict[Node, Any] = {}

        def on_device(node: Node) -> Any:
            if node.level == HOST and not is_traced:
                return self._ops.scalar(values[node].item(), self._types[node.kind])
            return values[node]

        with np.errstate(all="ignore"):
            for node in nodes:
                if node.op == "load":
                    values[node] = self._load(node, tensors[node.attribute[0]])
                elif node.op in ("width", "count", "given"):
                    absent = [position for position, tensor in tensors.items() if tensor is None]
                    extent = self._shapes.extent(node.op, node.attribute, absent)
                    values[node] = host._ops.scalar(extent, host._types[node.kind])
                elif node.level == HOST:
                    values[node] = host._compute(node, [values[source] for source in node.inputs], scalars)
                else:
                    values[node] = self._compute(node, [on_device(source) for source in node.inputs], scalars)
                for source in set(node.inputs):
                    if last_use.get(source) is node:
                        del values[source]
            return {root: on_device(root) for root in roots}

    def assemble(self, parts: Sequence[Any], form: Form, dtype: str) -> Any:
        """The tensor that holds these values. Axes that `form` lacks are summed."""
        sizes = self._shapes.sizes(form.shape)
        fitted = [self._fit(part, sizes) for part in parts]
        if form.parts > 1 and (form.paired or not sizes):
            fitted = [part.reshape((*sizes, 1)) for part in fitted]
        whole = fitted[0] if form.parts == 1 else self._ops.concatenate(fitted)
        return self._ops.fresh(whole.reshape(self._shapes.tensor_sizes(form)), dtype)

    def _fit(self, value: Any, sizes: Sizes) -> Any:
        padded = (1,) * (value.ndim - len(sizes)) + sizes
        axes = tuple(axis for axis in range(-value.ndim, 0) if padded[axis] == 1 and value.shape[axis] != 1)
        if axes:
            value = self._ops.reduce("sum", value, axes, 0)
        return self._ops.broadcast(value, padded).reshape(sizes)

    def _load(self, node: Node, tensor: Any) -> Any:
        position, part = node.attribute
        form = self._program.forms[position]
        if tensor is None:
            return self._ops.broadcast(self._ops.scalar(0, self._types[node.kind]), self._shapes.sizes(form.shape))
        tensor = self._ops.astype(tensor, self._types[node.kind])  # first, as MindSpore cannot slice all 16-bit ones
        if form.per_row:
            tensor = tensor.reshape(self._shapes.sizes(form.shape))
        elif form.paired:
            tensor = tensor[..., part::2]
        elif form.parts > 1:
            width = tensor.shape[-1] // form.parts
            tensor = tensor[..., part * width : (part + 1) * width]
        return tensor

    def _compute(self, node: Node, inputs: list[Any], scalars: Sequence[float]) -> Any:
        ops, shapes, dtype = self._ops, self._shapes, self._types[node.kind]
        if node.op in OPERATORS:
            return ops.operate(node.op, *inputs)
        if node.op in REDUCTIONS:
            return self._reduce(node, inputs[0])
        match node.op:
            case "const":
                return ops.scalar(node.constant, dtype)
            case "scalar":
                value = scalars[node.attribute]
                return ops.scalar(value, dtype) if isinstance(value, int | float) else ops.astype(value, dtype)
            case "column":
                sizes = shapes.sizes(node.shape)
                return ops.broadcast(ops.arange(sizes[-1]), sizes) if sizes else ops.scalar(0, dtype)
            case "expand":
                return ops.broadcast(inputs[0], shapes.sizes(node.shape))
            case "to_float":
                return ops.astype(inputs[0], dtype)
            case "cast":
                return self._cast(node, inputs[0])
            case "require":
                if ops.is_visibly_false(inputs[1]):
                    raise DataError(node.attribute)
                return ops.apply("where", inputs[1], inputs[0], ops.scalar(float("nan"), dtype))
        return ops.apply(node.op, *inputs)

    def _reduce(self, node: Node, value: Any) -> Any:
        if value.ndim == 0:
            return value
        identity = reduction_identity(node.op, node.kind)
        if node.level == ROW:
            return self._ops.reduce(node.op, value, (-1,), identity)
        return self._ops.reduce(node.op, value, tuple(range(value.ndim)), identity).reshape(())

    def _cast(self, node: Node, value: Any) -> Any:
        ops = self._ops
        storage = resolve_dtype(node.attribute, self._dtypes)
        if node.inputs[0].kind == "float" and KINDS[storage] == "int":
            return self._saturated(value, storage)
        return ops.astype(ops.astype(value, storage), self._types[node.kind])

    def _saturated(self, value: Any, storage: str) -> Any:
        ops = self._ops
        low, high = INTEGER_RANGES[storage]
        inside = (value > float(low)) & (value < float(high))
        whole = ops.astype(ops.apply("where", inside, value, ops.scalar(0, self._types["float"])), "int64")
        whole = ops.apply("where", value <= float(low), ops.scalar(low, "int64"), whole)
        return ops.apply("where", value >= float(high), ops.scalar(high, "int64"), whole)


def reduction_identity(op: str, kind: str) -> float:
    if op == "sum":
        return 0
    highest = float("inf") if kind == "float" else 2**63 - 1
    return highest if op == "amin" else -highest - 1
