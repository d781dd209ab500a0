"""Checks one call's arguments against its op, before anything is built or written."""

import copy
import numbers
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from opkiln._dtypes import INTEGER_RANGES, KINDS, Kind
from opkiln._errors import ArgumentError
from opkiln._graph.buffers import Buffer, buffers
from opkiln._graph.plain_ops import PlainOps
from opkiln._graph.shapes import Shapes, Sizes
from opkiln._language.definition import Definition, Variant
from opkiln._runtime import descriptors
from opkiln._runtime.adapter import Adapter, TensorInfo, type_name
from opkiln._runtime.recording import picker

_TENSOR_WORDS = {"float": "a floating-point", "int": "a signed integer or uint8", "bool": "a bool"}
_SCALAR_WORDS = {"float": "a number", "int": "an integer", "bool": "a bool"}
_SCALAR_TYPES: dict[Kind, Callable[[Any], float]] = {"float": float, "int": int, "bool": bool}


def sizes_of(tensors: Sequence[Any]) -> tuple[Sizes, ...]:
    return tuple([tuple(tensor.shape) for tensor in tensors])


def check_scalar(value: Any, kind: Kind, label: str, adapter: Adapter) -> None:
    if adapter.owns(value):
        info = adapter.describe(value, label)
        if info.sizes or (kind != "float" and KINDS.get(info.dtype) == "float"):
            raise ArgumentError(
                f"{label} must be {_SCALAR_WORDS[kind]}, or a tensor of one with no axes, "
                f"not a {info.dtype} tensor of shape {info.sizes}."
            )
        if info.needs_gradient:
            raise ArgumentError(
                f"{label} needs a gradient, which a scalar argument never gets. "
                "Annotate it as kl.Tensor, or pass it detached."
            )
        return
    is_numpy_bool = getattr(value, "dtype", None) == "bool" and not hasattr(value, "__len__")
    if not isinstance(value, numbers.Real if kind == "float" else numbers.Integral) and not is_numpy_bool:
        raise ArgumentError(f"{label} must be {_SCALAR_WORDS[kind]}, not {type_name(value)}.")
    low, high = INTEGER_RANGES["int64"] if kind == "int" else (-(10**308), 10**308)
    if isinstance(value, numbers.Integral) and not low <= int(value) <= high:
        raise ArgumentError(f"{label} is too large for 64 bits.")


class Arguments:
    """A call that has passed its checks. It holds no tensor, and stands for any with its key that is not empty."""

    def __init__(self, definition: Definition, adapter: Adapter, values: Sequence[Any]) -> None:
        self.definition = definition
        self.adapter = adapter
        signature = definition.signature
        structure = signature.structure(values)
        self.program = program = definition.program(structure)
        self.tensor_positions = signature.present(structure, "tensor")
        self.scalar_positions = signature.present(structure, "scalar")
        self.tensors = picker(self.tensor_positions)
        self.scalars = picker(self.scalar_positions)
        self.labels = [repr(tensor.name) for tensor in program.inputs]
        infos = [self._describe(n, value) for n, value in enumerate(self.tensors(values))]
        self.device = infos[self.tensor_positions.index(signature.lead)].device
        for label, info in zip(self.labels, infos, strict=True):
            if info.device != self.device:
                lead = signature.names[signature.lead]
                raise ArgumentError(f"{label} is on {info.device}, but {lead!r} is on {self.device}. Move one.")
        for position, kind in zip(self.scalar_positions, program.scalars, strict=True):
            scalar, label = values[position], repr(signature.names[position])
            check_scalar(scalar, kind, label, adapter)
            if adapter.owns(scalar) and adapter.device(scalar) == "meta" != self.device:
                raise ArgumentError(f"{label} is on the meta device, and has no value. Pass a number.")
        self._domain = Shapes(program, [info.sizes for info in infos], self.labels).domain
        self.variant = Variant(structure, tuple(info.dtype for info in infos))
        self.plain_only = [info.plain_only for info in infos]
        self._special_ops = adapter._special_ops(self.device, self.tensors(values)) if any(self.plain_only) else None
        self.is_staged = any(info.staged for info in infos) or any(map(self._is_traced, self.scalars(values)))
        self.kind = adapter.name, self.device, self.variant, self.is_staged  # all that decides its kernel
        self.float_positions = [n for n, tensor in enumerate(program.inputs) if tensor.kind == "float"]
        self.wanted = tuple(self._wanted(infos))

    def through(self, adapter: Adapter) -> "Arguments":
        """The same, for tensors that another adapter makes."""
        other = copy.copy(self)
        other.adapter = adapter
        return other

    def for_former(self, former: Definition) -> "Arguments":
        other = copy.copy(self)
        other.definition, other.program = former, former.program(self.variant.structure)
        other.buffers = buffers(other.program, self.variant.dtypes, "forward")
        return other

    def shapes(self, tensors: Sequence[Any]) -> Shapes:
        return Shapes(self.program, sizes_of(tensors), self.labels)

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.definition.signature.names, values, strict=True))

    def _describe(self, position: int, value: Any) -> TensorInfo:
        label, tensor = self.labels[position], self.program.inputs[position]
        if not self.adapter.owns(value):
            raise ArgumentError(
                f"{label} must be a {self.adapter.tensor_name}, not {type_name(value)}. "
                "All the tensors of a call must be one framework's."
            )
        info = self.adapter.describe(value, label)
        if KINDS.get(info.dtype) != tensor.kind:
            raise ArgumentError(f"{label} has dtype {info.dtype}, but needs {_TENSOR_WORDS[tensor.kind]} dtype.")
        if tensor.mutable and (info.read_only or info.staged):
            raise ArgumentError(f"{label} is written in place, but {info.read_only or 'is being traced'}.")
        return info

    def _wanted(self, infos: Sequence[TensorInfo]) -> list[int]:
        """The positions of the tensors that get a gradient. A framework that is tracing may ask for any, later."""
        needing = [position for position, info in enumerate(infos) if info.needs_gradient]
        if needing and self.program.updates:
            raise ArgumentError(
                f"{self.labels[needing[0]]} needs a gradient, but an op that writes in place has none. "
                "Call it under no_grad(), or pass the tensor detached."
            )
        is_unknown = self.is_staged or (any(self.plain_only) and self.adapter._hides_gradients())
        return (self.float_positions if is_unknown else needing) if self.program.differentiable else []

    def _is_traced(self, scalar: Any) -> bool:
        return self.adapter.owns(scalar) and self.adapter.describe(scalar, "a scalar").staged

    def numbers(self, scalars: Sequence[Any]) -> list[Any]:
        """As Python's own numbers, but for those that have no value yet."""
        pairs = zip(self.program.scalars, scalars, strict=True)
        return [
            value if self.is_staged and self._is_traced(value) else _SCALAR_TYPES[kind](value) for kind, value in pairs
        ]

    @cached_property
    def buffers(self) -> list[Buffer]:
        return buffers(self.program, self.variant.dtypes, "forward")

    @property
    def plain_ops(self) -> PlainOps:
        return self._special_ops or self.adapter.plain_ops(self.device)

    @property
    def descriptor(self) -> bytes:
        return descriptors.packed(descriptors.words(self.program, self.buffers))

    @property
    def is_empty(self) -> bool:
        return 0 in self._domain

    @property
    def is_recorded(self) -> bool:
        """Whether the op's own backward pass gives its gradients. If not, the framework differentiates plain ops."""
        if not self.wanted or self.is_empty:
            return False
        if any(self.plain_only):
            return self.program.gradients is not None and self.adapter.records_plain_only and not self.is_staged
        return True

    def returned(self, results: Sequence[Any]) -> Any:
        """The results, as the op's function returns them."""
        return tuple(results) if self.program.returns_tuple else results[0] if results else None
