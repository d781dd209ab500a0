"""The tile family: a core copies a tile into on-chip memory, makes one call for each operation, and copies out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opkiln._build import templates
from opkiln._errors import OpNotImplementedError
from opkiln._families import Family
from opkiln._graph.nodes import ancestors

if TYPE_CHECKING:
    from opkiln._language.definition import Definition
    from opkiln._lowering.library import Export, LibrarySource

# An op this small needs under 64 KiB even if no value, forward or backward, ever gives up its tile.
_SURELY_FITS_NODES, _SURELY_FITS_BYTES = 120, 180_000


@dataclass(frozen=True, kw_only=True)
class TileFamily(Family):
    memory_bytes: int  # what a core's kernel may use of on-chip memory

    folder = "tile"

    def _prelude(self, source: LibrarySource) -> list[str]:
        from opkiln._families.host import HostCode

        has_sums = any(HostCode(export.routine).has_sums for export in source.routines)
        return ['#include "kernel.h"'] + ['#include "sums.h"'] * has_sums

    def _pieces(self, source: LibrarySource) -> dict[str, int]:
        from opkiln._lowering.sharing import by_lines

        return by_lines(map(self._routine, source.routines))

    def _routine(self, export: Export) -> str:
        from opkiln._families.host import HostCode
        from opkiln._families.tile.dialect import TileCode
        from opkiln._lowering import c_text

        host = HostCode(export.routine)
        return templates.render(
            "tile/routine.j2",
            symbol=export.symbol,
            title=c_text.comment(export.title),
            routine=export.routine,
            host=host,
            code=TileCode(export.routine, host, self.memory_bytes),
        )

    def _lacks(self, definition: Definition) -> str | None:
        if reason := super()._lacks(definition):
            return reason
        variant = definition.standard_variants[0]
        size = len(ancestors(definition.program(variant.structure).roots))
        if size <= _SURELY_FITS_NODES and self.memory_bytes >= _SURELY_FITS_BYTES:
            return None
        from opkiln._families.host import HostCode
        from opkiln._families.tile.dialect import TileCode
        from opkiln._lowering.library import lower

        try:
            for export in lower(definition, [variant]).routines:
                TileCode(export.routine, HostCode(export.routine), self.memory_bytes)
        except OpNotImplementedError as error:
            return str(error)
        return None
