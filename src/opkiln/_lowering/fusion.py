"""Chooses the additions that absorb a multiplication, as one instruction with one rounding."""

from collections import Counter
from collections.abc import Sequence

from opkiln._graph.nodes import ELEMENT, Node, ancestors


def _absorbing(roots: Sequence[Node]) -> dict[Node, int | None]:
    nodes = ancestors(roots)
    uses = Counter([*roots, *(source for node in nodes for source in node.inputs)])

    def product_of(node: Node) -> int | None:
        # A product that is also used elsewhere stays rounded, so that x*s - amax(x*s) is exactly zero.
        spare = [
            n for n, each in enumerate(node.inputs) if each.op == "mul" and each.level == ELEMENT and uses[each] == 1
        ]
        return spare[-1] if spare else None

    return {node: product_of(node) for node in nodes if node.op in ("add", "sub") and node.kind == "float"}


def fused_products(forward: Sequence[Node], roots: Sequence[Node]) -> dict[Node, int]:
    """For each such addition or subtraction, which input is the product.

    The forward pass's choices hold in the backward pass, which has to compute the very same values again.
    """
    chosen = _absorbing(roots) | _absorbing(forward)
    return {node: position for node, position in chosen.items() if position is not None}
