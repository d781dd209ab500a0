"""A kernel's calls in order, and the sharing of on-chip memory among their tiles by liveness."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from opkiln._graph.nodes import ELEMENT


@dataclass(eq=False)
class Tile:
    """A value in on-chip memory, with a lane for each element of a step, or for each of its rows."""

    type: str
    level: int
    is_wide: bool = False  # 8 bytes for each lane, instead of 4
    name: str = ""  # a tile that lies in a copy's buffer has one from the start

    @property
    def pool(self) -> str:
        return "r" if self.level != ELEMENT else "w" if self.is_wide else "t"


class Line(NamedTuple):
    """`text` has a {} for each of `parts`."""

    text: str
    parts: tuple[Tile | str | int, ...]
    may_overwrite_input: bool

    @property
    def tiles(self) -> list[Tile]:
        return [part for part in self.parts if isinstance(part, Tile)]

    def __str__(self) -> str:
        return self.text.format(*(part.name if isinstance(part, Tile) else part for part in self.parts))


class Listing:
    def __init__(self) -> None:
        self._lines: list[Line] = []
        self._loops: list[range] = []
        self._section_start = 0

    def add(self, text: str, *parts: Tile | str | int, may_overwrite_input: bool = False) -> None:
        self._lines.append(Line(text, parts, may_overwrite_input))

    def section(self) -> list[Line]:
        """The lines since the last section."""
        lines, self._section_start = self._lines[self._section_start :], len(self._lines)
        return lines

    @contextlib.contextmanager
    def loop(self) -> Iterator[None]:
        start = len(self._lines)
        yield
        self._loops.append(range(start, len(self._lines)))

    def _last_uses(self) -> dict[Tile, int]:
        first: dict[Tile, int] = {}
        last: dict[Tile, int] = {}
        for number, line in enumerate(self._lines):
            for tile in line.tiles:
                first.setdefault(tile, number)
                # A value from outside a loop is needed again in its next round.
                rounds = [loop.stop for loop in self._loops if number in loop and first[tile] not in loop]
                last[tile] = max(number, last.get(tile, 0), *rounds)
        return {tile: number for tile, number in last.items() if not tile.name}

    def allocate(self) -> dict[str, int]:
        """Names every tile after a slot that is free for its whole life. Returns how many slots each pool has."""
        last = self._last_uses()
        held: dict[str, Tile] = {}
        sizes = {"t": 0, "w": 0, "r": 0}
        for number, line in enumerate(self._lines):
            for tile in line.tiles:
                if tile.name:
                    continue
                ended = number + line.may_overwrite_input
                held = {name: holder for name, holder in held.items() if last[holder] >= ended}
                slot = next(slot for slot in count() if f"{tile.pool}{slot}" not in held)
                tile.name = f"{tile.pool}{slot}"
                held[tile.name] = tile
                sizes[tile.pool] = max(sizes[tile.pool], slot + 1)
        return sizes
