"""`opkiln.check`: compares what an op's route computes with the float64 reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opkiln._dispatch.inspection import explain
from opkiln._errors import ArgumentError, CheckError
from opkiln._graph import autodiff
from opkiln._graph.nodes import ancestors
from opkiln._graph.program import resolve_dtype
from opkiln._op import Op, OpLike, intercepted
from opkiln._runtime.arguments import Arguments, sizes_of
from opkiln._runtime.calls import PlainCall
from opkiln._runtime.recording import Recording, Tape
from opkiln._runtime.vendor import VendorCall
from opkiln._verify.bounds import BoundedEvaluator
from opkiln._verify.tolerance import FORMATS, float_error


class CheckReport(NamedTuple):
    route: str
    worst: float  # the largest error, as a fraction of its tolerance
    gradients: tuple[str, ...]  # the arguments whose gradients were compared

    def __str__(self) -> str:
        gradients = f", also in the gradients of {', '.join(self.gradients)}" if self.gradients else ""
        return f"passed, with errors up to {self.worst:.2f} of the tolerance{gradients}\n{self.route}"


def check(op: OpLike, /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run the op and compare it with `op.reference`, element by element. Raises CheckError if they differ.

    The gradient of each argument that needs one is compared too. The arguments are left as they were.
    For a composite, every op call inside it is checked.
    """
    if not isinstance(op, OpLike):
        raise ArgumentError(f"opkiln.check needs an op as its first argument, not {op!r}.")
    routes, errors = [], [0.0]
    differentiated: list[str] = []

    def checking(inner: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature = inner._definition.signature
        values = list(inner._dispatcher.bound(args, kwargs))
        items = inner._dispatcher.checked(tuple(values))
        listed = inner._dispatcher.zipped(values) is not None
        for position in signature.positions(lambda parameter: parameter.mutable):
            if items and values[position] is not None:
                copies = [arguments.adapter.copy(item[position]) for arguments, item in items]
                values[position] = copies if isinstance(values[position], list | tuple) else copies[0]
        returned = signature.apply(inner, values)
        routes.append(explain(inner._dispatcher, args, kwargs))
        for number, (arguments, item) in enumerate(items):
            program = arguments.program
            outputs = list(returned) if program.returns_tuple else [returned] * len(program.results)
            outputs += [values[arguments.tensor_positions[position]] for position in program.updates]
            outputs = [each[number] if listed and isinstance(each, list | tuple) else each for each in outputs]
            errors.extend(_compare(arguments, item, outputs, routes[-1]))
            if _has_own_backward(inner, arguments, item):
                errors.extend(_compare_gradients(inner, arguments, item, routes[-1]))
                differentiated.extend(program.inputs[position].name for position in arguments.wanted)
        return returned

    intercepted(checking, op, *args, **kwargs)
    return CheckReport("\n".join(dict.fromkeys(routes)), max(errors), tuple(dict.fromkeys(differentiated)))


def _compare(arguments: Arguments, values: Sequence[Any], outputs: Sequence[Any], route: str) -> list[float]:
    program, adapter = arguments.program, arguments.adapter
    tensors, scalars = arguments.tensors(values), arguments.scalars(values)
    references = PlainCall(arguments, reference=True).forward(tensors, scalars, False)
    positions = [*range(len(tensors), len(tensors) + len(program.results)), *program.updates]
    casts = [node.attribute for node in ancestors(program.roots) if node.op == "cast"]
    roundings = [resolve_dtype(rule, arguments.variant.dtypes) for rule in casts]
    errors = []
    for number, (position, output, reference) in enumerate(zip(positions, outputs, references, strict=True)):
        buffer = arguments.buffers[position]
        actual, expected = adapter.to_numpy(output), adapter.to_numpy(reference) if adapter.has_float64 else reference
        if buffer.dtype in FORMATS:
            error = float_error(actual, expected, buffer.dtype, roundings)
        else:
            # Beside a step, such as a half before rounding, float32 may rightly land on the other side.
            copies = [adapter.copy(tensor) for tensor in tensors]
            in_float32 = adapter.to_numpy(PlainCall(arguments).forward(copies, scalars, False)[number])
            error = np.where((actual == expected) | (actual == in_float32), 0.0, np.inf)
        errors.append(_worst(f"{arguments.definition.name}: {buffer.name!r}", error, actual, expected, route))
    return errors


def _has_own_backward(op: Op, arguments: Arguments, values: Sequence[Any]) -> bool:
    """The framework itself differentiates a vendor's op, and tensors that no kernel can read."""
    if not arguments.wanted or arguments.is_empty or any(arguments.plain_only):
        return False
    return not isinstance(op._dispatcher.router.route(arguments, values, takes_vendor=True), VendorCall)


def _compare_gradients(op: Op, arguments: Arguments, values: Sequence[Any], route: str) -> list[float]:
    program, adapter, wanted = arguments.program, arguments.adapter, arguments.wanted
    copies = list(values)
    for position in arguments.tensor_positions:
        copies[position] = adapter.copy(values[position])  # which the framework's autograd does not watch
    tensors, scalars = arguments.tensors(copies), arguments.numbers(arguments.scalars(values))
    recording, shapes = (
        Recording(Tape(op._dispatcher.plan(copies), wanted), sizes_of(tensors)),
        arguments.shapes(tensors),
    )
    results, kept = recording.forward(tensors, scalars)
    normal = np.random.default_rng(0).standard_normal
    cotangents = [
        adapter.from_numpy(normal(shapes.tensor_sizes(each.form)), each.dtype, arguments.device)
        if each.dtype in FORMATS
        else None
        for each in arguments.buffers[len(tensors) :][: len(program.results)]
    ]
    found = recording.backward(kept, cotangents, scalars)
    gradients = [found[position] for position in wanted]

    # Terms cancel in most gradients, so each element's tolerance grows by a bound on float32's rounding.
    given = [*tensors, *cotangents, *results]
    derived = autodiff.backward(program).gradients
    references = BoundedEvaluator(program, shapes, arguments.variant.dtypes).bounded(
        [(derived[position], program.inputs[position].form) for position in wanted],
        {slot: None if each is None else adapter.to_numpy(each) for slot, each in enumerate(given)},
        scalars,
    )
    errors = []
    for position, gradient, (expected, radius) in zip(wanted, gradients, references, strict=True):
        actual, what = adapter.to_numpy(gradient), f"{op.__name__}: the gradient of {arguments.labels[position]}"
        error = float_error(actual, expected, arguments.variant.dtypes[position], slack=radius)
        errors.append(_worst(what, np.where(np.isinf(radius), 0, error), actual, expected, route))
    return errors


def _worst(what: str, error: Any, actual: Any, expected: Any, route: str) -> float:
    if (error > 1).any():
        index = tuple(map(int, np.unravel_index(np.argmax(error), error.shape)))
        raise CheckError(
            f"{what} differs from the float64 reference in {(error > 1).sum()} of {error.size} elements. "
            f"The worst, at {index}, is {actual[index]} instead of {expected[index]}.\n{route}"
        )
    return float(error.max(initial=0))
