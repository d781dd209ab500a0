"""The SIMT family: many threads, each with a few elements."""

from dataclasses import dataclass

from opkiln._families import Family


@dataclass(frozen=True, kw_only=True)
class SimtFamily(Family):
    folder = "simt"
