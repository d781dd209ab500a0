"""The extension in src/binder. Where one of these returns None, it has written nothing, and Python must look."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from opkiln._runtime.tables import Entry, Kernel, Reader, Table

_Sizes = tuple[tuple[int, ...], ...]

def call(table: Table, otherwise: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
    """A whole call. One that the table cannot serve goes to `otherwise(args, kwargs)`."""

def prepare(table: Table, values: tuple[Any, ...], tracked: int, /) -> object | None:
    """All of a call but its writes. `tracked` has a bit for each tensor argument whose write autograd hears of."""

def finish(prepared: object, /) -> Any: ...
def recognise(table: Table, values: tuple[Any, ...], /) -> list[Entry | bytes | None] | None:
    """For each item: its entry, if it has one and its shapes fit; else its key, if it can be read."""

def run(
    reader: Reader,
    items: tuple[tuple[Kernel, Sequence[Any], Sequence[Any]], ...],
    made: tuple[int, ...],
    sizes: _Sizes | None,
    /,
) -> list[Any] | Literal[False] | None:
    """Launches each kernel on its tensors and scalars, and returns the buffers at `made` for each item in turn.

    A forward pass has been checked already. A backward one is checked here, against its inputs' `sizes`.
    False says that a device's kernel cannot be told of so many axes. Nothing is launched then either.
    """

def dense_layout(descriptor: bytes, sizes: _Sizes, present: tuple[bool, ...], /) -> tuple[int, ...] | None: ...
def find_overlap(reader: Reader, tensors: tuple[Any, ...], written: tuple[bool, ...], /) -> tuple[int, int] | None:
    """The numbers of a written tensor and of one that shares its memory, which may be itself."""

def pool_address() -> int:
    """Of an okl_parallel that any thread may call."""
