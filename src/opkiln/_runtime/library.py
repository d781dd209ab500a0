"""A loaded library's functions, and the context (templates/abi.h) that they are called with."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from opkiln._build import prebuilt, snapshots
from opkiln._build.obtain import obtain
from opkiln._build.plan import Recipe
from opkiln._errors import BuildError
from opkiln._graph.buffers import Direction
from opkiln._graph.nodes import Shape

NEEDS_WORKSPACE, BAD_CALL, BAD_DATA, DEVICE_ERROR = 1, 2, 3, 4

ZEROS = (ctypes.c_int64 * 2)()


class Context(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_int64),
        ("device", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
        ("parallel", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("workspace", ctypes.c_void_p),
        ("workspace_size", ctypes.c_int64),
        ("workspace_needed", ctypes.c_int64),
        ("error", ctypes.c_char_p),
        ("error_size", ctypes.c_int64),
    )


class Function(NamedTuple):
    """An exported okl_function, with what its manifest says about calling it."""

    call: Any
    extents: list[tuple[str, Shape]]
    item_words: int
    operands: list[list[int]]
    has_rows: bool
    has_columns: bool
    gradient_reads: dict[int, frozenset[int]]

    def reads(self, wanted: Sequence[int]) -> frozenset[int]:
        """A stored library may come from a release that derived its gradients differently."""
        return frozenset().union(*(self.gradient_reads[position] for position in wanted))


class Launcher(ABC):
    """Calls functions for one framework on one device."""

    okl_scan: int | None = None  # the address of that function of templates/scan.c
    absent_address = ctypes.addressof(ZEROS)  # for a tensor that a backward pass is not given

    @abstractmethod
    def launch(self, function: Function, count: Any, items: Any) -> None:
        """Run `count` (a c_int64) items, given as bytes or a ctypes pointer."""

    def own_threads(self) -> tuple[int | None, int]:
        """A parallel-for that any thread may call, and how many threads to give it."""
        return None, 1

    def prepare_output(self, address: int, size: int) -> None:  # noqa: B027
        """Hears of a large new tensor before it is written."""


class Library:
    def __init__(self, recipe: Recipe, verbose: bool = False, mode: int = ctypes.DEFAULT_MODE) -> None:
        while True:
            self.entry = obtain(recipe, verbose)
            try:
                self.handle = snapshots.load(self.entry, mode)
                return
            except OSError as error:
                if self.entry.wheel:
                    prebuilt.pass_over(self.entry, str(error))
                elif not isinstance(error, snapshots.Changed):  # which building it again mends
                    raise BuildError(
                        f"{recipe.title} was built, but cannot be loaded: {error}. If its folder forbids "
                        "running programs, set OPKILN_CACHE_DIR; else run `opkiln cache clear`."
                    ) from error

    def function(self, variant: str, direction: Direction) -> Function:
        export = self.entry.manifest["exports"][variant][direction]
        return Function(
            getattr(self.handle, export["symbol"]),
            [(op, Shape(rows, columns)) for op, rows, columns in export["extents"]],
            export["item_words"],
            export["operands"],
            export["has_rows"],
            export["has_columns"],
            {position: frozenset(reads) for position, reads in export["gradient_reads"]},
        )
