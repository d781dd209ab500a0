"""Calls that a framework makes later, from its own compiled code, through a shim (templates/shims/opkiln_shim.h)."""

from __future__ import annotations

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opkiln._build import snapshots, templates
from opkiln._build.plan import key_of
from opkiln._dtypes import SIZES
from opkiln._graph.buffers import Buffer, Direction, buffers
from opkiln._runtime.calls import Call
from opkiln._runtime.kernel_call import SCALAR_FORMATS
from opkiln._runtime.layout import dense_strides, make_layout

if TYPE_CHECKING:
    from opkiln._runtime.arguments import Arguments
    from opkiln._runtime.library import Function, Launcher, Library

_LITERAL, _ADDRESS, _ZEROS = 0, 1, 2
_READ_AS = {"float32": 3, "float64": 4, "int32": 5, "int64": 6}

_Key = tuple[Direction, int, tuple[int, ...], tuple[int, ...]]  # what `StagedCall._plan` takes


class Stage(NamedTuple):
    """One call of a shim. It takes the ticket, then the operands, and fills the outputs; all are dense."""

    name: str
    ticket: Any  # a NumPy array of int32, to pass as a constant
    operands: list[Any]
    outputs: list[tuple[tuple[int, ...], str]]  # the shape and dtype of each
    dtypes: list[str]  # what the kernel reads each operand as
    saved: int  # so many of the last outputs are only for a backward stage
    plain: Callable[..., list[Any]]  # from operands to outputs, as plain ops
    fall_back: Callable[[str], None]  # takes the reason why `plain` replaces the kernel, and warns once or raises


class Shim:
    """A framework's entry point, built from a C file that includes "opkiln_shim.h". One serves every op."""

    _adding = threading.Lock()  # threads that race to make a shim get the same library

    def __init__(self, name: str, source: Path | str, include_dirs: Iterable[Path | str] = ()) -> None:
        from opkiln._sources.builder import SourceBuilder

        folders = [templates.path("abi.h").parent, templates.path("shims"), *include_dirs]
        builder = SourceBuilder(name, source, backend="cpu", target="baseline", include_dirs=folders)
        while True:
            with contextlib.suppress(snapshots.Changed):  # which building it again mends
                self.path = snapshots.lasting_copy(builder._obtain(verbose=False)[1])
                break
        self.library = ctypes.CDLL(str(self.path))
        self._known: set[int] = set()

    def _add(self, kernel: int, function: Function, launcher: Launcher) -> None:
        pool, threads = launcher.own_threads()
        with self._adding:
            if kernel not in self._known:
                words = ctypes.c_int64(kernel), function.call, ctypes.c_void_p(pool), ctypes.c_int64(threads)
                if self.library.okl_shim_add(*words):
                    raise MemoryError
                self._known.add(kernel)


class _Plan(NamedTuple):
    name: str
    kernel: int
    sources: list[tuple[int, int | None]]  # for each buffer; None stands for the next output
    layout: list[int]
    outputs: list[tuple[tuple[int, ...], str]]
    dtypes: list[str]  # of the tensors among the operands
    saved: int


class StagedCall(Call):
    def __init__(
        self, arguments: Arguments, library: Library, launcher: Launcher, fall_back: Callable[[str], None]
    ) -> None:
        super().__init__(arguments)
        self._library, self._launcher, self._fall_back = library, launcher, fall_back
        self._shim = arguments.adapter.shim()
        self._variant = arguments.definition.describe(arguments.variant)
        self._plans: dict[_Key, _Plan] = {}

    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any], save: bool) -> list[Any]:
        count = len(self.arguments.buffers) if save else len(tensors) + len(self.arguments.program.results)
        return self._stage("forward", tensors, scalars, tuple(range(len(tensors), count)))

    def reads(self, wanted: Sequence[int]) -> frozenset[int]:
        return super().reads(wanted) | self._library.function(self._variant, "backward").reads(wanted)

    def backward(self, tensors: Sequence[Any], scalars: Sequence[Any], wanted: tuple[int, ...]) -> list[Any]:
        floats = self.arguments.float_positions
        return self._stage("backward", tensors, scalars, tuple(len(tensors) + floats.index(n) for n in wanted))

    def _stage(
        self, direction: Direction, tensors: Sequence[Any], scalars: Sequence[Any], made: tuple[int, ...]
    ) -> list[Any]:
        import numpy as np

        given = tuple(slot for slot, tensor in enumerate(tensors) if tensor is not None)
        key = (direction, len(tensors), given, made)
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(*key))
        operands = [tensors[slot] for slot in given]
        numbers = self.arguments.numbers(scalars)
        pairs = zip(self.arguments.program.scalars, numbers, strict=True)
        scalar_sources = [self._scalar(kind, value, operands) for kind, value in pairs]
        first_output = 1 + len(operands)
        sources = [
            (kind, first_output + made.index(slot) if value is None else value)
            for slot, (kind, value) in enumerate(plan.sources)
        ] + scalar_sources
        header = (plan.kernel, first_output + len(made), len(sources), len(plan.layout))
        ticket = np.array([*header, *(word for source in sources for word in source), *plan.layout], np.int64)
        adapter = self.arguments.adapter
        dtypes = plan.dtypes + [adapter.describe(each, "a scalar").dtype for each in operands[len(given) :]]
        plain = partial(self._as_plain_ops, key, [None if adapter.owns(each) else each for each in numbers])
        call = plan.name, ticket.view(np.int32), operands, plan.outputs
        return list(adapter.stage(Stage(*call, dtypes, plan.saved, plain, self._fall_back)))

    def _as_plain_ops(self, key: _Key, literals: list[Any], *operands: Any) -> list[Any]:
        direction, inputs, given, made = key
        remaining = iter(operands)
        tensors = [next(remaining) if slot in given else None for slot in range(inputs)]
        scalars = [next(remaining) if each is None else each for each in literals]
        if direction == "forward":
            return self.plain.forward(tensors, scalars, len(made) > len(self.arguments.program.results))
        floats = self.arguments.float_positions
        return self.plain.backward(tensors, scalars, tuple(floats[slot - inputs] for slot in made))

    def _scalar(self, kind: str, value: Any, operands: list[Any]) -> tuple[int, int]:
        """A scalar that is itself traced joins the operands."""
        adapter = self.arguments.adapter
        if not adapter.owns(value):
            return _LITERAL, struct.unpack("=q", struct.pack(f"={SCALAR_FORMATS[kind]}", value))[0]
        ops, dtype = adapter.plain_ops(self.arguments.device), adapter.describe(value, "a scalar").dtype
        family = "float" if kind == "float" else "int"
        if kind == "bool":
            value, dtype = ops.astype(value, "bool"), "bool"
        if dtype not in (f"{family}32", f"{family}64"):
            value, dtype = ops.astype(value, f"{family}32"), f"{family}32"
        operands.append(value)
        return _READ_AS[dtype], len(operands)

    def _plan(self, direction: Direction, inputs: int, given: tuple[int, ...], made: tuple[int, ...]) -> _Plan:
        arguments = self.arguments
        function = self._library.function(self._variant, direction)
        identity = key_of(self._library.entry.manifest["library_digest"], self._variant, direction)
        self._shim._add(kernel := int(identity[:15], 16), function, self._launcher)
        passed = buffers(arguments.program, arguments.variant.dtypes, direction)

        def sizes(buffer: Buffer) -> tuple[int, ...]:
            return arguments.shapes.tensor_sizes(buffer.form)

        def source(slot: int) -> tuple[int, int | None]:
            if slot in given:
                return _ADDRESS, 1 + given.index(slot)
            return (_ADDRESS, None) if slot in made else (_ZEROS if slot < inputs else _LITERAL, 0)

        strides = [
            dense_strides(sizes(buffer), SIZES[buffer.dtype])
            if direction == "forward" or slot in given + made
            else None
            for slot, buffer in enumerate(passed)
        ]
        guide = made[0] if direction == "backward" or passed[made[0]].form.shape.columns else 0
        return _Plan(
            arguments.definition.name + ("_backward" if direction == "backward" else ""),
            kernel,
            [source(slot) for slot in range(len(passed))],
            list(make_layout(function, passed, strides, arguments.shapes, guide)),
            [(sizes(passed[slot]), passed[slot].dtype) for slot in made],
            [passed[slot].dtype for slot in given],
            sum(passed[slot].role == "saved" for slot in made),
        )
