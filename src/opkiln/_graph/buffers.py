"""Which tensors a kernel is passed, and in what order. This is part of the C ABI (templates/abi.h)."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from opkiln._dtypes import DEFAULTS
from opkiln._graph.program import Form, Program, resolve_dtype

Direction = Literal["forward", "backward"]


class Buffer(NamedTuple):
    role: Literal["input", "cotangent", "result", "saved", "gradient"]
    name: str
    form: Form
    dtype: str

    @property
    def operands(self) -> int:
        """How many strided views of it a kernel gets: one for each block of a split last axis."""
        return 1 if self.form.paired else self.form.parts


def buffers(program: Program, dtypes: Sequence[str], direction: Direction) -> list[Buffer]:
    """Forward: inputs, results, saved. Backward: inputs, cotangents, results, saved, gradients."""
    inputs = [
        Buffer("input", tensor.name, tensor.form, dtype) for tensor, dtype in zip(program.inputs, dtypes, strict=True)
    ]
    results = [
        Buffer("result", f"result{number}", result.form, resolve_dtype(result.dtype, dtypes))
        for number, result in enumerate(program.results)
    ]
    saved = [
        Buffer("saved", f"saved{number}", Form(program.domain.at(node.level)), DEFAULTS[node.kind])
        for number, node in enumerate(program.saved)
    ]
    if direction == "forward":
        return inputs + results + saved
    cotangents = [each._replace(role="cotangent", name=f"grad_{each.name}") for each in results]
    gradients = [
        each._replace(role="gradient", name=f"grad_{each.name}")
        for each, tensor in zip(inputs, program.inputs, strict=True)
        if tensor.kind == "float"
    ]
    return inputs + cotangents + results + saved + gradients
