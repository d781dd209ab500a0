"""Describes a call's memory to a kernel, as the layout that templates/abi.h defines."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

from opkiln._dtypes import INTEGER_RANGES, SIZES
from opkiln._errors import ArgumentError
from opkiln._graph.buffers import Buffer
from opkiln._graph.nodes import ELEMENT
from opkiln._graph.shapes import Shapes, Sizes
from opkiln._runtime.library import Function


class _View(NamedTuple):
    strides: list[int]  # for each axis of the domain
    offset: int = 0
    lane_stride: int = 0
    sums: tuple[int, int, int] = (0, 0, 0)


def dense_strides(sizes: Sequence[int], item_size: int) -> Sizes:
    strides = []
    for size in reversed(sizes):
        strides.append(item_size)
        item_size *= max(size, 1)
    return tuple(reversed(strides))


def _views(buffer: Buffer, strides: Sizes | None, shapes: Shapes, domain: Sizes) -> list[_View]:
    form, item_size = buffer.form, SIZES[buffer.dtype]
    if strides is None:
        return [_View([0] * len(domain))] * buffer.operands
    sizes = shapes.sizes(form.shape)
    if not sizes and form.parts > 1:
        sizes = (1,)
    strides += (0,) * (len(sizes) - len(strides))  # a per-row tensor lacks the last axis
    lanes = 2 if form.paired else 1
    step = strides[-1] if sizes else 0
    block = sizes[-1] * step if sizes else 0
    sums = (0, 0, 0)
    if buffer.role == "gradient" and form.shape.level == ELEMENT and math.prod(sizes) < math.prod(domain):
        count = math.prod(sizes) * lanes
        run = count if buffer.operands == 1 else sizes[-1]
        sums, strides, step = (count, run, run * form.parts * item_size), dense_strides(sizes, 4 * lanes), 4
    elif form.paired:
        strides = (*strides[:-1], 2 * step)
    spread = [0] * (len(domain) - len(sizes)) + [s if n > 1 else 0 for n, s in zip(sizes, strides, strict=True)]
    return [_View(spread, part * block, step, sums) for part in range(buffer.operands)]


def _merged(axes: list[int], domain: Sizes, views: list[_View]) -> list[tuple[int, int]]:
    """Each run of axes that every view walks as one: its length, and its innermost axis."""
    runs: list[tuple[int, int]] = []
    for axis in axes:
        size = domain[axis]
        if runs and all(view.strides[runs[-1][1]] == view.strides[axis] * size for view in views):
            size *= runs.pop()[0]
        runs.append((size, axis))
    return runs


def make_layout(
    function: Function, buffers: Sequence[Buffer], strides: Sequence[Sizes | None], shapes: Shapes, guide: int
) -> "ctypes.Array[ctypes.c_int64]":
    """`strides` are in bytes, and None for a buffer that is left out or is one repeated value.

    Axes are visited in the memory order of the buffer at position `guide`.
    """
    domain = shapes.domain or (1,)
    if function.has_columns and domain[-1] > INTEGER_RANGES["int32"][1]:
        raise ArgumentError(f"it uses the column index, so rows must be shorter than 2^31, not {domain[-1]}.")
    grouped = [_views(buffer, each, shapes, domain) for buffer, each in zip(buffers, strides, strict=True)]
    views = [view for group in grouped for view in group]
    last = len(domain) - 1
    keeps_last = function.has_rows or function.has_columns or any(each.form.parts > 1 for each in buffers)
    axes = [axis for axis in range(last + (not keeps_last)) if domain[axis] > 1]
    if all(order := [abs(grouped[guide][0].strides[axis]) for axis in axes]):
        axes = [axis for _, axis in sorted(zip(order, axes, strict=True), reverse=True)]
    runs = _merged(axes, domain, views)
    width, column_axis = (domain[last], last) if keeps_last or not runs else runs.pop()

    words = [width, max(len(runs), 1), *([size for size, _ in runs] or [1])]
    absent = [position for position, each in enumerate(strides) if each is None]
    words += [shapes.extent(op, shape, absent) for op, shape in function.extents]
    for view in views:
        words += [view.offset, view.strides[column_axis], view.lane_stride, *view.sums]
        words += [view.strides[axis] for _, axis in runs] or [0]
    return (ctypes.c_int64 * len(words))(*words)
