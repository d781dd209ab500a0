"""A hand-written kernel in the place of a generated one, and a call that runs it."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from opkiln import _registry
from opkiln._backend.opened import opened
from opkiln._dtypes import SIZES
from opkiln._errors import ArgumentError, suggest
from opkiln._graph.shapes import Sizes, is_dense
from opkiln._language.signature import Signature
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import Call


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
        # Under torch.compile, a scalar may have no value yet.
        fixed = [each.name for each in signature.parameters if each.role != "scalar"]
        self._conditions = _asked_for(when, fixed, "`when`") if when else []

    def __str__(self) -> str:
        return f"the hand-written {self.backend} kernel {getattr(self.function, '__name__', self.function)}"

    def accepts(self, arguments: Arguments, values: Sequence[Any]) -> bool:
        if self._when is None:
            return True
        pairs = zip(arguments.tensors(values), arguments.variant.dtypes, strict=True)
        types = [TensorType(tuple(tensor.shape), dtype) for tensor, dtype in pairs]
        named = arguments.named(
            arguments.definition.values(arguments.variant.structure, types, arguments.scalars(values))
        )
        return bool(self._when(**{name: named[name] for name in self._conditions}))


class HandWrittenCall(Call):
    """The kernel sees only contiguous, aligned tensors. The backward pass stays the `generated` one."""

    def __init__(self, arguments: Arguments, replacement: Replacement, generated: Callable[[], Call]) -> None:
        super().__init__(arguments)
        self.replacement = replacement
        self.generated = generated  # it is built only once a gradient needs it
        if arguments.program.results and "out" not in replacement.names:
            raise ArgumentError(f"{replacement} must take `out`, and write the result there.")
        backend = arguments.device != "cpu" and _registry.load(_registry.BACKENDS, replacement.backend)
        self._device = opened(backend, arguments.device, arguments.adapter) if backend else None

    def _dense(self, tensor: Any, label: str) -> Any:
        adapter = self.arguments.adapter
        info = adapter.describe(tensor, label)
        adapter.check_memory(tensor, label)
        if is_dense(info.sizes, info.strides, SIZES[info.dtype]) and not adapter.address(tensor) % SIZES[info.dtype]:
            return tensor
        copy = adapter.allocator(info.sizes, info.dtype, info.device)()
        adapter.plain_ops(info.device).assign(copy, tensor)
        return copy

    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any], save: bool) -> list[Any]:
        arguments, adapter, program = self.arguments, self.arguments.adapter, self.program
        dense, shapes = [*map(self._dense, tensors, arguments.labels)], arguments.shapes(tensors)
        saved = []
        if save and program.differentiable:
            generated = self.generated()
            saved = generated.forward(tensors, scalars, True)[len(program.results) :] if program.saved else []
        results = [
            adapter.allocator(shapes.tensor_sizes(buffer.form), buffer.dtype, arguments.device)()
            for buffer in arguments.buffers[len(tensors) :][: len(program.results)]
        ]
        self._launch(
            arguments.definition.values(arguments.variant.structure, dense, arguments.numbers(scalars)), results
        )
        for position in program.updates:
            if dense[position] is not tensors[position]:
                adapter.plain_ops(arguments.device).assign(tensors[position], dense[position])
        return results + saved

    def _launch(self, values: Sequence[Any], results: Sequence[Any]) -> None:
        device, replacement = self._device, self.replacement
        with device.made_current() if device else contextlib.nullcontext():
            named = {"out": self.arguments.returned(results), "stream": device and device.stream()}
            named |= self.arguments.named(values)
            returned = replacement.function(**{name: named[name] for name in replacement.names})
        if returned is not None and returned is not named["out"]:
            raise ArgumentError(f"{replacement} returned a value, which would be lost. Write results into `out`.")

    def reads(self, wanted: Sequence[int]) -> frozenset[int]:
        return self.generated().reads(wanted)

    def backward(
        self, tensors: Sequence[Any], scalars: Sequence[Any], wanted: tuple[int, ...], sizes: tuple[Sizes, ...]
    ) -> list[Any]:
        return self.generated().backward(tensors, scalars, wanted, sizes)
