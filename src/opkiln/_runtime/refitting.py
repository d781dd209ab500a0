"""Copies a call's tensors to a layout with fewer axes, since each takes room in a device kernel's one argument."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from opkiln._dtypes import SIZES
from opkiln._graph.buffers import Buffer
from opkiln._graph.nodes import UNIFORM, Node, ancestors
from opkiln._graph.primitives import REDUCERS
from opkiln._graph.shapes import Shapes, Sizes, is_dense
from opkiln._runtime.arguments import Arguments


def tells_copies_by_strides(roots: Iterable[Node]) -> bool:
    """A product over a whole tensor finds a broadcast value's copies by their strides of 0, so they must stay."""
    reducers = (REDUCERS[node.op] for node in ancestors(roots) if node.op in REDUCERS and node.level == UNIFORM)
    return any(each.combine.name != "add" and not each.selects for each in reducers)


def widened(arguments: Arguments, shapes: Shapes) -> Shapes:
    """The shapes in which each input has all of the leading axes, or none. Dense, those merge into one."""
    leading = shapes.domain[:-1]
    sizes = [
        own if tensor.form.per_row or math.prod(own[:-1]) == 1 else (*leading, own[-1])
        for tensor, own in zip(arguments.program.inputs, shapes.given, strict=True)
    ]
    return Shapes(arguments.program, sizes, arguments.labels)


def dense(arguments: Arguments, tensor: Any, buffer: Buffer, sizes: Sizes) -> Any:
    """The tensor itself if it is contiguous and has these sizes, or else a copy that is."""
    adapter, ops = arguments.adapter, arguments.adapter.plain_ops(arguments.device)
    info = adapter.describe(tensor, repr(buffer.name))
    if tuple(info.sizes) == sizes and is_dense(sizes, info.strides, SIZES[buffer.dtype]):
        return tensor
    copy = adapter.allocator(sizes, buffer.dtype, arguments.device)()
    ops.assign(copy, ops.broadcast(ops.apply("stop_gradient", tensor), sizes))
    return copy


def narrowed(arguments: Arguments, output: Any, buffer: Buffer, sizes: Sizes) -> Any:
    """Undoes the widening: a gradient's terms are added up, and a result's copies are all equal."""
    wide: Sequence[int] = tuple(output.shape)
    if wide == sizes:
        return output
    ops, lacking = arguments.adapter.plain_ops(arguments.device), len(wide) - len(sizes)
    padded = (1,) * lacking + sizes
    if buffer.role == "gradient":
        axes = tuple(axis for axis in range(-len(wide), 0) if padded[axis] != wide[axis])
        output = ops.reduce("sum", ops.astype(output, "float32"), axes, 0) if axes else output
    return ops.fresh(output[(0,) * lacking + tuple(map(slice, sizes))], buffer.dtype)
