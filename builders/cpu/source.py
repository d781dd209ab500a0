"""Renders a library's C files."""

from opkiln._build import templates
from opkiln._lowering import c_text
from opkiln._lowering.library import LibrarySource
from opkiln._lowering.sharing import by_lines, shared_evenly

from .dialect import VectorC


def units(source: LibrarySource, count: int) -> dict[str, str]:
    """The routines, shared evenly among `count` files that can compile side by side."""
    routines = [
        templates.render(
            "vector/routine.c.j2",
            symbol=export.symbol,
            title=c_text.comment(export.title),
            routine=export.routine,
            c=VectorC(export.routine),
        )
        for export in source.routines
    ]
    shares = shared_evenly(by_lines(routines), count)
    return {f"kernels{number}.c": f'#include "kernel.h"\n\n{share}' for number, share in enumerate(shares)}
