"""Cambricon's architectures. A library is built for one, and serves all its cards."""

import re
from typing import NamedTuple

from opkiln import UnknownNameError


class Target(NamedTuple):
    number: int  # __BANG_ARCH__
    nram_kib: int  # of a core
    cores: int  # of a typical card. A device's own count comes first

    @property
    def name(self) -> str:
        return f"mtp_{self.number}"


# The sizes of 613 and 617 are not published. They get the least that any MLU core has, which the compiler checks.
_TARGETS = {
    each.name: each for each in (Target(372, 768, 32), Target(592, 512, 48), Target(613, 384, 48), Target(617, 384, 48))
}
_CARDS = {r"mlu3(65|70)\b.*": "mtp_372", r"mlu5\d\d\b.*": "mtp_592"}


def find(name: str) -> Target | None:
    """For an architecture or a card, in any letter case."""
    short = name.strip().lower()
    short = next((target for card, target in _CARDS.items() if re.fullmatch(card, short)), short)
    return _TARGETS.get(short) or _TARGETS.get(f"mtp_{short}")


def named(name: str) -> Target:
    target = find(name)
    if target is None:
        raise UnknownNameError(
            f"there is no mlu target named {name!r}. The choices are: {', '.join(_TARGETS)}, "
            "or a card such as MLU370-X8 or MLU590."
        )
    return target
