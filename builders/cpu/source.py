"""Renders a library's C files."""

import re

from opkiln._build import templates
from opkiln._lowering.library import LibrarySource

from .dialect import VectorC


def units(source: LibrarySource, count: int) -> dict[str, str]:
    """The routines, shared evenly among `count` files that can compile side by side."""
    routines = [
        templates.render(
            "vector/routine.c.j2",
            symbol=export.symbol,
            title=re.sub(r"[^\w ,=:'.-]", "?", export.title, flags=re.ASCII),
            routine=export.routine,
            c=VectorC(export.routine),
        )
        for export in source.routines
    ]
    shares: list[list[str]] = [[] for _ in range(min(count, len(routines)))]
    for routine in sorted(routines, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(routine)
    return {
        f"kernels{number}.c": "\n".join(['#include "kernel.h"\n', *sorted(share, key=routines.index)])
        for number, share in enumerate(shares)
    }
