"""Refuses in-place arguments that share memory with themselves or with another argument."""

from collections.abc import Sequence
from typing import Any

from opkiln._errors import ArgumentError
from opkiln._runtime import _binder
from opkiln._runtime.arguments import Arguments


def check_overlap(arguments: Arguments, items: Sequence[Sequence[Any]], has_lists: bool) -> None:
    """`items` holds each item's values."""
    if not arguments.program.updates:
        return
    tensors = tuple(values[position] for position in arguments.tensor_positions for values in items)
    written = tuple(tensor.mutable for tensor in arguments.program.inputs for _ in items)
    if (pair := _binder.find_overlap(arguments.adapter._reader, tensors, written)) is None:
        return
    places = [divmod(index, len(items)) for index in pair]
    if pair[0] == pair[1]:
        position, number = places[0]
        raise ArgumentError(
            f"{f'at index {number} of the lists, ' if has_lists else ''}{arguments.labels[position]} is written in "
            "place, but its elements share memory, as in an expanded tensor. Pass a contiguous copy."
        )
    first, other = (arguments.labels[position] + (f"[{number}]" if has_lists else "") for position, number in places)
    raise ArgumentError(f"{first} is written in place, but shares memory with {other}. Pass a copy of one of them.")
