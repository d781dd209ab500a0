"""A hand-written kernel in the place of a generated one, and a call that runs it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opkiln import _registry
from opkiln._device.opened import opened
from opkiln._dtypes import SIZES
from opkiln._errors import ArgumentError, suggest
from opkiln._language.signature import Signature
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import Call, PlainCall
from opkiln._sources.functions import is_dense

if TYPE_CHECKING:
    from opkiln._runtime.routes import Router


class TensorType(NamedTuple):
    """What `when` sees of a tensor."""

    shape: tuple[int, ...]
    dtype: str


def _asked_for(function: Callable[..., Any], offered: Collection[str], what: str) -> list[str]:
    if not callable(function):
        raise ArgumentError(f"{what} must be a function, not {function!r}.")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise ArgumentError(
            f"{what} has no Python signature. Wrap it in a function that names its arguments."
        ) from None
    names = []
    for each in parameters:
        if each.name in offered and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            names.append(each.name)
        elif each.default is each.empty:
            raise ArgumentError(f"{what} cannot be given {str(each)!r}. {suggest(each.name, offered)}")
    return names


class Replacement:
    def __init__(
        self, signature: Signature, backend: str, function: Callable[..., Any], when: Callable[..., Any] | None
    ) -> None:
        self.function, self.backend, self._when = function, backend, when
        self.names = _asked_for(function, [*signature.names, "out", "stream"], "a hand-written kernel")
        # A route is planned once for all values of the scalars.
        fixed = [each.name for each in signature.parameters if each.role != "scalar"]
        self._conditions = _asked_for(when, fixed, "`when`") if when else []

    def __str__(self) -> str:
        return f"the hand-written {self.backend} kernel {getattr(self.function, '__name__', self.function)}"

    def accepts(self, arguments: Arguments) -> bool:
        if self._when is None:
            return True
        values = _values(arguments, [TensorType(info.sizes, info.dtype) for info in arguments.infos], None)
        named = dict(zip(arguments.definition.signature.names, values, strict=True))
        return bool(self._when(**{name: named[name] for name in self._conditions}))


def _values(arguments: Arguments, tensors: Sequence[Any], scalars: Sequence[Any] | None) -> list[Any]:
    """One for each of the op's parameters."""
    signature = arguments.definition.signature
    choices = zip(signature.structural, arguments.variant.structure, strict=True)
    given = {position: choice for position, choice in choices if signature.parameters[position].role == "option"}
    given |= dict(zip(arguments.tensor_positions, tensors, strict=True))
    given |= dict(zip(arguments.scalar_positions, scalars or (), strict=False))
    return [given.get(position) for position in range(len(signature.names))]


class HandWrittenCall(Call):
    """The kernel sees only contiguous, aligned tensors. The backward pass stays the generated one."""

    def __init__(self, arguments: Arguments, replacement: Replacement, router: Router) -> None:
        super().__init__(arguments)
        self.replacement, self.router = replacement, router
        if arguments.program.results and "out" not in replacement.names:
            raise ArgumentError(f"{replacement} must take `out`, and write the result there.")
        adapter, inputs = arguments.adapter, len(arguments.infos)
        self._allocators = [
            adapter.allocator(arguments.shapes.tensor_sizes(each.form), each.dtype, arguments.device)
            for each in arguments.buffers[inputs:][: len(arguments.program.results)]
        ]
        self._copiers = [adapter.allocator(info.sizes, info.dtype, arguments.device) for info in arguments.infos]
        self._is_dense = [is_dense(info.sizes, info.strides, SIZES[info.dtype]) for info in arguments.infos]
        backend = arguments.device != "cpu" and _registry.load(_registry.BACKENDS, replacement.backend)
        self._device = opened(backend, arguments.device, adapter) if backend else None
        self._generated: Call | None = None

    def generated(self) -> Call:
        """It is built only once a gradient needs it."""
        if self._generated is None:
            call = self.router.kernel(self.arguments)
            if isinstance(call, str):
                self.router.allow_fallback(f"{self.replacement} has no backward pass, and {call}")
                return PlainCall(self.arguments)
            self._generated = call
        return self._generated

    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any], save: bool) -> list[Any]:
        arguments = self.arguments
        adapter, program = arguments.adapter, arguments.program
        for tensor, label in zip(tensors, arguments.labels, strict=True):
            adapter.check_memory(tensor, label)
        if self.check_overlap:
            self.check_overlap(adapter._addresses(tensors))
            adapter.mark_written([tensors[position] for position in self.written])
        saved = []
        if save and program.differentiable:
            generated = self.generated()
            saved = generated.forward(tensors, scalars, True)[len(program.results) :] if program.saved else []
        dense, ops = list(tensors), adapter.plain_ops(arguments.device)
        for position, (tensor, info) in enumerate(zip(tensors, arguments.infos, strict=True)):
            if not self._is_dense[position] or adapter.address(tensor) % SIZES[info.dtype]:
                dense[position] = self._copiers[position]()
                ops.assign(dense[position], tensor)
        results = [allocate() for allocate in self._allocators]
        self._launch(_values(arguments, dense, arguments.numbers(scalars)), results)
        for position in self.written:
            if dense[position] is not tensors[position]:
                ops.assign(tensors[position], dense[position])
        return results + saved

    def _launch(self, values: Sequence[Any], results: Sequence[Any]) -> None:
        device, replacement = self._device, self.replacement
        with device.made_current() if device else contextlib.nullcontext():
            named = {"out": self.arguments.returned(results), "stream": device and device.stream()}
            named |= zip(self.arguments.definition.signature.names, values, strict=True)
            returned = replacement.function(**{name: named[name] for name in replacement.names})
        if returned is not None and returned is not named["out"]:
            raise ArgumentError(f"{replacement} returned a value, which would be lost. Write results into `out`.")

    def reads(self, wanted: Sequence[int]) -> frozenset[int]:
        return (self._generated.reads if self._generated else super().reads)(wanted)

    def backward(self, tensors: Sequence[Any], scalars: Sequence[float], wanted: tuple[int, ...]) -> list[Any]:
        return self.generated().backward(tensors, scalars, wanted)
