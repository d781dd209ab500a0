"""Compares an op's backward pass with its formula, and a hand-written formula with the derived one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln._check.findings import Findings, difference
from opkiln._errors import DataError
from opkiln._graph import autodiff
from opkiln._graph.program import Program
from opkiln._op import Op
from opkiln._runtime.arguments import Arguments, sizes_of
from opkiln._runtime.calls import PlainCall
from opkiln._runtime.recording import Recording, Tape
from opkiln._runtime.vendor import VendorCall
from opkiln._verify.bounds import Bounded, BoundedEvaluator
from opkiln._verify.tolerance import FORMATS


class Formulas:
    """One call's gradients in float64. Terms cancel in most, so each comes with a bound on float32's rounding."""

    def __init__(self, arguments: Arguments, values: Sequence[Any]) -> None:
        self._arguments, self._tensors = arguments, arguments.tensors(values)
        self._scalars, self._shapes = arguments.numbers(arguments.scalars(values)), arguments.shapes(self._tensors)

    def random_cotangents(self) -> list[Any]:
        arguments, normal = self._arguments, np.random.default_rng(0).standard_normal
        return [
            arguments.adapter.from_numpy(normal(self._shapes.tensor_sizes(each.form)), each.dtype, arguments.device)
            if each.dtype in FORMATS
            else None
            for each in arguments.buffers[len(self._tensors) :][: len(arguments.program.results)]
        ]

    def gradients(
        self, program: Program, wanted: Sequence[int], cotangents: Sequence[Any], results: Sequence[Any] | None = None
    ) -> list[Bounded]:
        """A hand-written gradient reads `results`, which by default are the unrounded ones."""
        adapter, nodes = self._arguments.adapter, autodiff.backward(program).gradients
        if results is None:
            reference = PlainCall(self._arguments, reference=True)
            results = reference.forward(self._tensors, self._scalars, False)
        given = [*self._tensors, *cotangents, *results]
        return BoundedEvaluator(program, self._shapes, self._arguments.variant.dtypes).bounded(
            [(nodes[position], program.inputs[position].form) for position in wanted],
            {slot: adapter.to_numpy(each) if adapter.owns(each) else each for slot, each in enumerate(given)},
            self._scalars,
        )


def compare_backward_pass(op: Op, arguments: Arguments, values: Sequence[Any], findings: Findings) -> None:
    program, adapter, wanted = arguments.program, arguments.adapter, arguments.wanted
    if not wanted or arguments.is_empty:
        return
    if any(arguments.plain_only) or isinstance(op._dispatcher.router.route(arguments, values, True), VendorCall):
        findings.note(f"{op.__name__}: the backward pass is the framework's, and was not compared with the op's own.")
        return
    copies = list(values)
    for position in arguments.tensor_positions:
        copies[position] = adapter.copy(values[position])  # which the framework's autograd does not watch
    tensors, scalars = arguments.tensors(copies), arguments.numbers(arguments.scalars(values))
    recording = Recording(Tape(op._dispatcher.plan(copies), wanted), sizes_of(tensors))
    results, kept = recording.forward(tensors, scalars)
    formulas = Formulas(arguments, copies)
    cotangents = formulas.random_cotangents()
    found = recording.backward(kept, cotangents, scalars)
    references = formulas.gradients(program, wanted, cotangents, results)
    for position, (expected, radius) in zip(wanted, references, strict=True):
        actual = adapter.to_numpy(found[position])
        error = findings.error(actual, expected, arguments.variant.dtypes[position], slack=radius)
        if findings.compare(f"{op.__name__}: the gradient of {arguments.labels[position]}", actual, expected, error):
            findings.gradients.append(program.inputs[position].name)


def _without_hand_written(program: Program) -> Program | None:
    """None if it has no hand-written gradient."""
    if program.gradients is None:
        return None
    return Program(program.graph, program.inputs, program.scalars, program.results, {}, None, program.returns_tuple)


def compare_hand_written(arguments: Arguments, values: Sequence[Any], findings: Findings, warns: bool) -> None:
    """A difference is no error, as it may be the very purpose of the hand-written gradient."""
    program, op = arguments.program, arguments.definition.name
    derived = _without_hand_written(program) if program.differentiable else None
    if derived is None:
        return
    formulas, positions = Formulas(arguments, values), arguments.float_positions
    cotangents = formulas.random_cotangents()
    try:
        found = [] if arguments.is_empty else [formulas.gradients(p, positions, cotangents) for p in (program, derived)]
    except DataError as error:
        findings.note(f"{op}: the hand-written gradient was not compared, as a kl.require may fail: {error}")
        return
    if not found:
        findings.note(f"{op}: the hand-written gradient was not compared on tensors that are empty.")
        return
    for position, written, expected in zip(positions, *found, strict=True):
        what = f"{op}: the hand-written gradient of {arguments.labels[position]}"
        errors = findings.error(written.value, expected.value, "float32", slack=written.radius + expected.radius)
        if words := difference(written.value, expected.value, errors):
            advice = "If that is meant, as in a straight-through estimator, give reference= to test its values."
            is_news = warns and position in arguments.wanted
            findings.note(f"{what} differs from the derived one", f" {words} {advice * warns}".rstrip(), warns=is_news)
        elif (np.isnan(errors) | np.isnan(expected.value)).all():
            findings.note(f"{what} was not compared, as every element is NaN or lost to rounding.")
        else:
            findings.note(f"{what} agrees with the derived one.")
