"""A planned call that runs as a kernel. All that depends only on shapes is worked out here, once."""

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from opkiln._dtypes import SIZES
from opkiln._errors import ArgumentError
from opkiln._graph.buffers import Buffer, buffers
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import Call
from opkiln._runtime.layout import dense_strides, make_layout
from opkiln._runtime.library import Function, Launcher, Library

SCALAR_FORMATS = {"float": "d", "int": "q", "bool": "?7x"}
ONE = ctypes.c_int64(1)

_LARGE_OUTPUT = 8 << 20
_MOST_BACKWARD_LAYOUTS = 16


class KernelCall(Call):
    def __init__(self, arguments: Arguments, library: Library, launcher: Launcher) -> None:
        super().__init__(arguments)
        self._library = library
        self._variant = arguments.definition.describe(arguments.variant)
        self.function = library.function(self._variant, "forward")
        self.launcher = launcher
        self._addresses = arguments.adapter._addresses
        inputs, results = len(arguments.infos), len(arguments.program.results)
        made = arguments.buffers[inputs:]
        self.allocators = [self._allocator(buffer) for buffer in made[:results]]
        self._all_allocators = self.allocators + [self._allocator(buffer) for buffer in made[results:]]
        self.unsaved = [0] * len(made[results:])
        strides = [info.strides for info in arguments.infos] + [self._dense(buffer) for buffer in made]
        guide = self.written[0] if self.written else inputs if made[0].form.shape.columns else 0
        self._layout = make_layout(self.function, arguments.buffers, strides, arguments.shapes, guide)
        self.layout_address = ctypes.addressof(self._layout)
        self.pack = self._packer(len(strides))
        self._backward_layouts: dict[Any, Any] = {}

    def _packer(self, addresses: int) -> Any:
        scalars = "".join(SCALAR_FORMATS[kind] for kind in self.arguments.program.scalars)
        return struct.Struct(f"={1 + addresses}Q{scalars}").pack

    def _dense(self, buffer: Buffer) -> tuple[int, ...]:
        return dense_strides(self.arguments.shapes.tensor_sizes(buffer.form), SIZES[buffer.dtype])

    def _allocator(self, buffer: Buffer) -> Any:
        adapter, sizes = self.arguments.adapter, self.arguments.shapes.tensor_sizes(buffer.form)
        allocate = adapter.allocator(sizes, buffer.dtype, self.arguments.device)
        size, launcher = math.prod(sizes) * SIZES[buffer.dtype], self.launcher
        if size < _LARGE_OUTPUT:
            return allocate

        def allocate_large() -> Any:
            tensor = allocate()
            launcher.prepare_output(adapter._addresses([tensor])[0], size)
            return tensor

        return allocate_large

    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any], save: bool) -> list[Any]:
        outputs = []
        for allocate in self._all_allocators if save else self.allocators:
            outputs.append(allocate())
        addresses = self._addresses((*tensors, *outputs))
        if 0 in addresses:
            for tensor, label in zip(tensors, self.arguments.labels, strict=True):
                self.arguments.adapter.check_memory(tensor, label)
        if self.check_overlap:
            self.check_overlap(addresses[: len(tensors)])
            self.arguments.adapter.mark_written([tensors[position] for position in self.written])
        if not save:
            addresses += self.unsaved
        self.launcher.launch(self.function, ONE, self.pack(self.layout_address, *addresses, *scalars))
        return outputs

    @cached_property
    def _backward(self) -> tuple[Function, list[Buffer], Any]:
        passed = buffers(self.arguments.program, self.arguments.variant.dtypes, "backward")
        return self._library.function(self._variant, "backward"), passed, self._packer(len(passed))

    def reads(self, wanted: Sequence[int]) -> frozenset[int]:
        return super().reads(wanted) | self._backward[0].reads(wanted)

    def backward(self, tensors: Sequence[Any], scalars: Sequence[float], wanted: tuple[int, ...]) -> list[Any]:
        adapter = self.arguments.adapter
        function, _, pack = self._backward
        # Hooks and checkpointing may hand back saved tensors in another layout.
        key = adapter.fingerprint(tensors)
        planned = self._backward_layouts.get((key, wanted)) or self._plan_backward(tensors, wanted)
        if planned is None:
            return self.plain.backward(tensors, scalars, wanted)
        if key is not None:
            if len(self._backward_layouts) >= _MOST_BACKWARD_LAYOUTS:
                self._backward_layouts.clear()
            self._backward_layouts[key, wanted] = planned
        layout, slots, allocators, template = planned
        gradients = [allocate() for allocate in allocators]
        present = [tensor for tensor in tensors if tensor is not None]
        found = self._addresses(present + gradients)
        if 0 in found:
            for tensor in present:
                adapter.check_memory(tensor, "a tensor saved for the backward pass")
        addresses = template.copy()
        for slot, address in zip(slots, found, strict=True):
            addresses[slot] = address
        self.launcher.launch(function, ONE, pack(ctypes.addressof(layout), *addresses, *scalars))
        return gradients

    def _plan_backward(self, tensors: Sequence[Any], wanted: tuple[int, ...]) -> Any:
        arguments = self.arguments
        function, passed, _ = self._backward
        strides: list[tuple[int, ...] | None] = [None] * len(passed)
        slots = [position for position, tensor in enumerate(tensors) if tensor is not None]
        for position in slots:
            buffer = passed[position]
            info = arguments.adapter.describe(tensors[position], repr(buffer.name))
            if info.plain_only:
                return None
            expected = (buffer.dtype, arguments.shapes.tensor_sizes(buffer.form), arguments.device)
            if (info.dtype, info.sizes, info.device) != expected:
                raise ArgumentError(
                    f"{arguments.definition.name}: the backward pass needs {buffer.name!r} to be {expected}, "
                    f"but it has become {info.dtype, info.sizes, info.device}."
                )
            strides[position] = info.strides
        floats = arguments.float_positions
        made = [len(tensors) + floats.index(position) for position in wanted]
        for position in made:
            strides[position] = self._dense(passed[position])
        layout = make_layout(function, passed, strides, arguments.shapes, made[0])
        template = [self.launcher.absent_address] * len(tensors) + [0] * len(floats)
        return layout, slots + made, [self._allocator(passed[position]) for position in made], template
