"""Faults of earlier releases' kernels that an op's key does not tell of. A library says which revision it has."""

from typing import NamedTuple

from opkiln._graph.flow import flowing, is_clamp
from opkiln._graph.nodes import ancestors, is_host_cast
from opkiln._graph.program import Program

REVISION = 1  # a library that names none has 0


class Mend(NamedTuple):
    revision: int  # the first without the fault
    fault: str


def mends_of(program: Program) -> list[Mend]:
    gradients = [value for values in (program.gradients or {}).values() for value in values]
    nodes, mends = ancestors(program.roots + gradients), []
    clamps = [*filter(is_clamp, nodes)] if program.differentiable and program.gradients is None else []
    if clamps and not flowing(program.roots).isdisjoint(clamps):
        mends.append(Mend(1, "kl.clamp gives a NaN a gradient"))
    if any(map(is_host_cast, nodes)):
        mends.append(Mend(1, "kl.cast rounds a scalar to float32 before it makes an integer of it"))
    return mends
