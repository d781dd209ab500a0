"""Runs an op's function on symbolic values, and collects what it computed into a Program."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opkiln._dtypes import DEFAULTS
from opkiln._errors import TraceError
from opkiln._graph import limits
from opkiln._graph.nodes import ELEMENT, ROW, UNIFORM, Graph, Node, Shape
from opkiln._graph.parts import Parts
from opkiln._graph.program import DtypeRule, Form, Input, Output, Program
from opkiln._language.signature import Parameter, Signature, Structure
from opkiln._language.values import RowResult, Tensor, active_graph, node_of

_CORE = str(Path(__file__).parent.parent)


def trace(
    function: Callable[..., Any],
    gradient: Callable[..., Any] | None,
    signature: Signature,
    structure: Structure,
) -> Program:
    token = active_graph.set(Graph())
    try:
        return _Trace(signature, structure).run(function, gradient)
    except Exception as error:
        raise _located(error, function) from error
    finally:
        active_graph.reset(token)


def _located(error: Exception, function: Callable[..., Any]) -> TraceError:
    """The same failure, as an error that points at the user's line."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_CORE)]
    code = function.__code__
    own = [frame for frame in frames if frame.filename == code.co_filename] or frames
    if isinstance(error, TraceError):
        own, problem = frames, f"{error}."
    else:
        problem = f"{type(error).__name__}: {error}"
        if isinstance(error, TypeError | AttributeError):
            problem += "\nInside an op, use only Python's arithmetic and the functions of opkiln.lang."
    if own:
        place = f"{own[-1].filename}:{own[-1].lineno}\n    {own[-1].line}".rstrip()
    else:
        place = f"{code.co_filename}:{code.co_firstlineno}"
    kind = type(error) if isinstance(error, TraceError) else TraceError
    return kind(f"op {function.__name__!r} cannot be traced: {problem}\n  at {place}")


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    if returned is None:
        return ()
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def _level(tensor: Parameter) -> int:
    return UNIFORM if tensor.is_device_scalar else ROW if tensor.per_row else ELEMENT


class _Trace:
    def __init__(self, signature: Signature, structure: Structure) -> None:
        self._signature = signature
        self._structure = structure
        self._graph = graph = active_graph.get()
        self._tensors = [signature.parameters[n] for n in signature.present(structure, "tensor")]
        self._scalars = [signature.parameters[n] for n in signature.present(structure, "scalar")]
        self._loads = [
            graph.load(n, 0, tensor.kind, Shape(1 << n, 1 << n).at(_level(tensor)))
            for n, tensor in enumerate(self._tensors)
        ]
        self._alike: list[tuple[Node, Node]] = []

    def _arguments(self) -> dict[str, Any]:
        signature = self._signature
        arguments: dict[str, Any] = dict.fromkeys(signature.names)
        for position, choice in zip(signature.structural, self._structure, strict=True):
            if signature.parameters[position].role == "option":
                arguments[signature.names[position]] = choice
        for position, tensor in enumerate(self._tensors):
            if tensor.is_device_scalar:
                arguments[tensor.name] = Tensor(self._graph.add("stop_gradient", self._loads[position]))
            else:
                arguments[tensor.name] = tensor.annotation(self._loads[position], position)
        for position, scalar in enumerate(self._scalars):
            arguments[scalar.name] = Tensor(self._graph.add("scalar", attribute=position, kind=scalar.kind))
        return arguments

    def run(self, function: Callable[..., Any], gradient: Callable[..., Any] | None) -> Program:
        arguments = self._arguments()
        returned = self._signature.apply(function, list(arguments.values()))
        limits.check_results(len(_as_tuple(returned)))
        results = [value if isinstance(value, Tensor) else Tensor(node_of(value)) for value in _as_tuple(returned)]
        nodes = [node_of(result) for result in results]
        updates = {
            position: node_of(arguments[tensor.name])
            for position, tensor in enumerate(self._tensors)
            if tensor.mutable and node_of(arguments[tensor.name]) is not self._loads[position]
        }
        if not results and not updates:
            raise TraceError("it returns nothing and assigns nothing. Assign with name[...] = value")
        self._alike += [(self._loads[position], node) for position, node in updates.items()]
        returns_tuple = isinstance(returned, tuple | list)
        gradients = self._gradients(gradient, nodes, returns_tuple) if gradient else {}

        roots = [*nodes, *updates.values(), *gradients.values()]
        parts = Parts([*self._loads, *roots], self._alike)
        limits.check_reductions(value for root in roots for value in parts.of(root))
        inputs = [
            Input(tensor.name, tensor.kind, Form(load.shape, *parts.cut(load), tensor.per_row), n in updates)
            for n, (tensor, load) in enumerate(zip(self._tensors, self._loads, strict=True))
        ]
        outputs = [
            Output(
                parts.of(node),
                Form(node.shape, *parts.cut(node), type(result) is RowResult),
                self._dtype(result),
            )
            for result, node in zip(results, nodes, strict=True)
        ]

        def cut_like_inputs(values: dict[int, Node]) -> dict[int, tuple[Node, ...]]:
            return {n: parts.of(node, inputs[n].form.parts) for n, node in values.items()}

        return Program(
            parts.graph,
            inputs,
            [scalar.kind for scalar in self._scalars],
            outputs,
            cut_like_inputs(updates),
            cut_like_inputs(gradients) if gradient else None,
            returns_tuple,
        )

    def _dtype(self, result: Tensor) -> DtypeRule:
        if result._is_cast and result._storage is not None:
            return result._storage
        kind = result._node.kind
        floats = [position for position, tensor in enumerate(self._tensors) if tensor.is_float_tensor]
        return floats[0] if kind == "float" and floats else DEFAULTS[kind]

    def _gradients(self, gradient: Callable[..., Any], results: Sequence[Node], as_tuple: bool) -> dict[int, Node]:
        def loads(first: int) -> Any:
            nodes = [self._graph.load(first + n, 0, node.kind, node.shape) for n, node in enumerate(results)]
            self._alike += zip(nodes, results, strict=True)
            return tuple(map(Tensor, nodes)) if as_tuple else Tensor(nodes[0])

        if any(tensor.mutable for tensor in self._tensors):
            raise TraceError("an op that writes in place cannot have a gradient")
        arguments = self._arguments()
        wanted = list(inspect.signature(gradient).parameters)[2:]
        if unknown := [name for name in wanted if name not in arguments]:
            raise TraceError(f"its gradient asks for {unknown[0]!r}, which is not an argument of the op")
        count = len(self._tensors)
        values = _as_tuple(gradient(loads(count), loads(count + len(results)), **{n: arguments[n] for n in wanted}))
        names = [each.name for each in self._signature.parameters if each.is_float_tensor]
        if len(values) != len(names):
            raise TraceError(f"its gradient must return one value, or None, for each of: {', '.join(names)}")
        by_name = dict(zip(names, values, strict=True))
        gradients = {
            position: self._graph.convert(node_of(by_name[tensor.name]), "float")
            for position, tensor in enumerate(self._tensors)
            if by_name.get(tensor.name) is not None
        }
        self._alike += [(self._loads[position], node) for position, node in gradients.items()]
        return gradients
