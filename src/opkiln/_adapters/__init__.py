"""What opkiln needs from a framework. An adapter is named after the package of its tensor type."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opkiln._errors import ArgumentError

if TYPE_CHECKING:
    from opkiln._graph.evaluate import PlainOps
    from opkiln._op import Op
    from opkiln._runtime.calls import Call


class TensorInfo(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    device: str
    needs_gradient: bool = False
    read_only: str | None = None  # why it may not be written
    plain_only: str | None = None  # why a kernel cannot use its memory


class Adapter(ABC):
    name: str
    tensor_name: str
    address: Callable[[Any], int]

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def describe(self, tensor: Any, label: str) -> TensorInfo: ...

    def device(self, tensor: Any) -> str:
        return "cpu"

    @abstractmethod
    def fingerprint(self, values: Sequence[Any]) -> Hashable:
        """Equal for calls that can share a plan, and None for one whose plan must not be kept.

        This runs at every call, so it has to be quick. Numbers count by type, not by value.
        """

    def matcher(self, tensors: list[Any], okl_scan: int | None) -> Callable[[list[Any]], Any]:
        """Takes other tensors to their addresses if they have the fingerprint of these, and else to None.

        `okl_scan` is the address of that function of templates/scan.c, if it is loaded.
        """
        expected = self.fingerprint(tensors)
        return lambda others: self.addresses(others) if expected and self.fingerprint(others) == expected else None

    def guards(self, tensors: dict[str, Any], constant: Callable[[object], str]) -> list[str] | None:
        """Python conditions that tensors of these names are like these, and need no gradient.

        `constant` gives a value a name to use in them. With None, calls take no shortcut.
        """
        return None

    def addresses(self, tensors: Sequence[Any]) -> list[int]:
        return [*map(self.address, tensors)]

    def check_memory(self, tensor: Any, label: str) -> None:  # noqa: B027
        """Raise if the tensor's memory is gone."""

    def mark_written(self, tensors: Sequence[Any]) -> None:  # noqa: B027
        """Tell the framework about a write that it cannot see."""

    @abstractmethod
    def allocator(self, sizes: tuple[int, ...], dtype: str, device: str) -> Callable[[], Any]:
        """Makes contiguous, uninitialised tensors."""

    @abstractmethod
    def plain_ops(self, device: str) -> PlainOps: ...

    @abstractmethod
    def copy(self, tensor: Any) -> Any:
        """A copy that needs no gradient, with its axes in the same memory order."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Any:
        """The values, with floats as float64."""

    @abstractmethod
    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        """A new contiguous tensor. Floats are rounded on the host."""

    @abstractmethod
    def view(self, flat: Any, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        """A view of a contiguous tensor with one axis. `strides` and `offset` count elements."""

    def differentiable(self, call: Call) -> Callable[[Sequence[Any]], Any]:
        """Like `call.run`, and recorded by the framework's autograd."""
        raise NotImplementedError(f"{self.name} has no gradients")

    def detour(self, op: Op, values: Sequence[Any], pinned: bool) -> Callable[[], Any] | None:
        """Another way to make this call, if the framework is tracing it rather than running it."""
        return None


_by_type: dict[type, Adapter] = {}
_by_name: dict[str, Adapter] = {}


def adapter_for(value: object, label: str) -> Adapter:
    if adapter := _by_type.get(type(value)):
        return adapter
    from opkiln import _registry
    from opkiln._runtime.arguments import type_name

    for package in dict.fromkeys(base.__module__.partition(".")[0] for base in type(value).__mro__[-2::-1]):
        if package not in _by_name and (adapter_class := _registry.load(_registry.ADAPTERS, package)):
            _by_name[package] = adapter_class()
        if package in _by_name and _by_name[package].owns(value):
            return _by_type.setdefault(type(value), _by_name[package])
    raise ArgumentError(f"{label} must be a torch tensor or a NumPy array, not {type_name(value)}.")
