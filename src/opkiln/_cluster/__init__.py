"""Work that the ranks of a job do together. Every rank makes the same collective calls, whatever goes wrong."""

from opkiln._cluster.ranks import Ranks
from opkiln._cluster.sharing import share

__all__ = ["Ranks", "share"]
