"""Powers of integers, as multiplications."""

from opkiln._graph.nodes import Graph, Node

_EXPONENT_BITS = 6  # only 0, 1 and -1 have a 64th power in 64 bits


def integer_power(graph: Graph, base: Node, exponent: Node) -> tuple[Node, Node]:
    """The power, and the condition under which it has a value among the integers."""

    def apply(op: str, *values: Node | int) -> Node:
        return graph.apply(op, *(graph.const(each, "int") if isinstance(each, int) else each for each in values))

    if exponent.op == "const":
        power = base
        for bit in f"{exponent.constant:b}"[1:]:
            power = apply("mul", power, power)
            power = apply("mul", power, base) if bit == "1" else power
        return power, graph.const(True, "bool")
    most = (1 << _EXPONENT_BITS) - 1
    is_natural = apply("le", 0, exponent)
    is_usual = apply("and", is_natural, apply("le", exponent, most))
    has_any_power = apply("or", apply("eq", apply("abs", base), 1), apply("and", apply("eq", base, 0), is_natural))
    left = apply("where", is_usual, exponent, apply("or", apply("and", exponent, 1), 2))
    power = graph.const(1, "int")
    for _ in range(_EXPONENT_BITS):
        power = apply("mul", power, apply("where", apply("eq", apply("and", left, 1), 1), base, 1))
        left = apply("shift_right", left, 1)
        base = apply("where", apply("eq", left, 0), 1, base)  # a square that is not needed must not overflow
        base = apply("mul", base, base)
    return power, apply("or", is_usual, has_any_power)
