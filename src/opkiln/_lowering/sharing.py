"""Shares generated code among files that compile side by side."""

from collections.abc import Iterable, Mapping


def by_lines(texts: Iterable[str]) -> dict[str, int]:
    """Each text with its cost. Its length would not do: that depends on the names in its comments."""
    return {text: text.count("\n") for text in texts}


def shared_evenly(costs: Mapping[str, int], count: int) -> list[str]:
    """The texts, joined in their own order into at most `count` shares of about one cost."""
    totals, share_of = [0] * min(count, len(costs)), {}
    for text in sorted(costs, key=costs.__getitem__, reverse=True):
        share_of[text] = share = totals.index(min(totals))
        totals[share] += costs[text]
    return ["\n".join(text for text in costs if share_of[text] == share) for share in range(len(totals))]
