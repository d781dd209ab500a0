"""The SIMT family: many threads, each with a few elements. docs/simt.md describes its kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opkiln._build import templates
from opkiln._build.plan import key_of
from opkiln._families import Family

if TYPE_CHECKING:
    from opkiln._lowering.library import Export, LibrarySource

_DIGEST = "@digest@"


@dataclass(frozen=True, kw_only=True)
class SimtFamily(Family):
    units: int = 2

    folder = "simt"

    def _prelude(self, source: LibrarySource) -> list[str]:
        return ['#include "sum.h"']

    def _routine(self, export: Export) -> str:
        from opkiln._families.host import HostCode
        from opkiln._families.simt.design import Design
        from opkiln._families.simt.kernel import KernelCode
        from opkiln._lowering.c_text import comment, identifier

        routine = export.routine
        design, host = Design(routine, export.weights), HostCode(routine)
        stem = f"okl_{identifier(export.title.partition(':')[0])}_{_DIGEST}"
        kernels = [
            [KernelCode(design, host, number, stem, general) for general in design.versions(kernel)]
            for number, kernel in enumerate(routine.kernels)
        ]
        context = {"routine": routine, "design": design, "host": host, "kernels": kernels}
        text = templates.render("simt/routine.j2", symbol=export.symbol, title=comment(export.title), **context)
        # SYCL finds kernels by name across all the libraries of a process.
        return text.replace(_DIGEST, key_of(text)[:10])
