"""Straight-line Python for repeating an op's last call, as in decoding a token at a time.

On one row, the general path's loops and look-ups take longer than the kernel. The source made here
holds only names that it chooses itself; all else is passed in as constants.
"""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from opkiln._errors import DataError
from opkiln._runtime.kernel_call import ONE, KernelCall

Shortcut = Callable[[tuple[Any, ...]], Any]

_SOURCE = """
def shortcut(args):
    try:
        {arguments}, = args{defaults}
        addresses = match([{tensors}]) if {guards} else None
        if addresses is None or not ({have_memory}):
            return None
        {results}, = {allocations},
        items = pack({words})
    except mismatches:
        return None
    try:
        launch(function, one, items)
    except DataError as error:
        raise named(error) from None
    return {returned}
"""


@lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<opkiln shortcut>", "exec")


def make_shortcut(
    call: KernelCall, values: Sequence[Any], given: int, named: Callable[[Exception], Exception]
) -> Shortcut | None:
    """A function from `given` positional arguments like these to the results, and from any others to None."""
    arguments = call.arguments
    if arguments.device != "cpu" or arguments.program.updates or not all(map(_is_plain, arguments.scalars(values))):
        return None
    namespace: dict[str, Any] = {
        "match": arguments.adapter._matcher(list(arguments.tensors(values)), call.launcher.okl_scan),
        "pack": call.pack,
        "launch": call.launcher.launch,
        "function": call.function,
        "one": ONE,
    }
    namespace |= {"named": named, "DataError": DataError, "call": call}  # the call owns the layout's memory
    namespace["mismatches"] = (ValueError, RuntimeError, OverflowError, struct.error)

    def constant(value: object) -> str:
        name = f"k{len(namespace)}"
        namespace[name] = value
        return name

    names = [f"v{position}" for position in range(len(values))]
    tensors = arguments.tensors(names)
    guards = []
    for position, value in enumerate(values[:given]):
        if position in arguments.scalar_positions:
            guards.append(f"type(v{position}) is {constant(type(value))}")
        elif position not in arguments.tensor_positions:
            guards.append(f"v{position} is {constant(value)}")
    results = [f"r{number}" for number in range(len(call.allocators))]
    inputs = [f"a{number}" for number in range(len(tensors))]
    address = constant(arguments.adapter.address)
    words = [
        constant(call.layout_address),
        *inputs,
        *(f"{address}({name})" for name in results),
        *map(str, call.unsaved),
    ]
    source = _SOURCE.format(
        arguments=", ".join(names),
        defaults=f" + {constant(tuple(values[given:]))}" if given < len(values) else "",
        guards=" and ".join(guards) or "True",
        tensors=", ".join(tensors),
        have_memory=" and ".join(f"({name} := addresses[{number}])" for number, name in enumerate(inputs)),
        results=", ".join(results),
        allocations=", ".join(f"{constant(allocate)}()" for allocate in call.allocators),
        words=", ".join([*words, *arguments.scalars(names)]),
        returned=", ".join(results) + "," * arguments.program.returns_tuple,
    )
    exec(_compiled(source), namespace)
    shortcut: Shortcut = namespace["shortcut"]
    return shortcut


def _is_plain(scalar: object) -> bool:
    return type(scalar) in (float, int, bool)
