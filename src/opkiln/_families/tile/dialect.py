"""Turns a routine into the listings that templates/tile/routine.j2 prints, and sizes their tiles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple, cast

from opkiln._dtypes import SIZES
from opkiln._errors import OpNotImplementedError
from opkiln._families.host import DEVICE_TYPES, HostCode
from opkiln._families.reducers import struct_name
from opkiln._families.tile.arithmetic import Arithmetic, Condition, Number, Scalar, Value, constant
from opkiln._families.tile.listing import Line, Listing, Tile
from opkiln._families.tile.operations import accumulate, compute, reduced
from opkiln._families.tile.transfers import lane_bytes, narrow, raw_tile, widened
from opkiln._graph.nodes import ELEMENT, ROW, UNIFORM
from opkiln._graph.primitives import REDUCERS
from opkiln._lowering.instructions import Instruction
from opkiln._lowering.schedule import Kernel, Loop, Routine, Store

# These agree with templates/tile/primitives.h.
_ROW_TILE_BYTES = 128 * 8
_CHIP_BYTES = 8192
_SPARE_BYTES = 256  # left over, for a chip that needs a small buffer of another kind
_LANE_MULTIPLE = 64
_MOST_LANES = 16384
_MOST_PAIRED_LANES = 8128


class Region(NamedTuple):
    """An operand's part of a copy's buffer."""

    operand: int
    name: str
    start: int  # in bytes for each lane; for an operand with one value per row, in bytes
    size: int
    lanes: int
    loops: int = 0  # a bit for each loop that reads it


class Sweep(NamedTuple):
    before: list[Line]
    loads: list[Region]
    body: list[Line]
    stores: list[Region]
    after: list[Line]


class KernelCode:
    def __init__(
        self, routine: Routine, kernel: Kernel, slots: dict[Instruction, int], natives: Collection[str]
    ) -> None:
        self._routine, self._slots, self._natives = routine, slots, natives
        self._listing = listing = Listing()
        self._values: dict[Instruction, Value] = {}
        self._rows = Arithmetic(listing, ROW)
        self.runs_once = kernel.level == UNIFORM
        bodies = [loop.whole_body for loop in kernel.loops]  # a long row could not stay on the chip
        self.loads = self._load_regions(bodies)

        for each in kernel.uniform:
            self._values[each] = self._uniform(each)
        self._running = {total: self._start_reduction(total, "core.all_rows") for total in kernel.totals}
        self.job_start = listing.section()
        with listing.loop():
            self._compute(self._rows, kernel.before)
            self.sweeps = [self._sweep(n, loop, bodies[n]) for n, loop in enumerate(kernel.loops)]
            for total in kernel.row_totals:
                accumulate(self._rows, total, self._running[total], self._number(total.inputs[0]))
            self.rows_end = listing.section()
            self.row_stores = self._regions([store.operand for store in kernel.stores], "o")
            for store, region in zip(kernel.stores, self.row_stores, strict=True):
                self._store(self._rows, store, region)
            self.row_puts = listing.section()
        for total in kernel.totals:
            listing.add(f"core.store_total<{struct_name(total)}>({routine.totals[total]}, {{}});", self._running[total])
        self.job_end = listing.section()
        self.pools = listing.allocate()

    def _regions(self, numbers: list[int], prefix: str) -> list[Region]:
        regions, start = [], 0
        for number in numbers:
            operand = self._routine.operands[number]
            name = prefix + operand.name[1:]
            regions.append(Region(number, name, start, SIZES[operand.buffer.dtype], operand.lanes))
            start += lane_bytes(operand) if operand.level == ELEMENT else _ROW_TILE_BYTES
        return regions

    def _load_regions(self, bodies: list[list[Instruction]]) -> list[Region]:
        read = [{each.attribute[0] for each in body if each.op == "load"} for body in bodies]
        return [
            region._replace(loops=sum(1 << loop for loop, numbers in enumerate(read) if region.operand in numbers))
            for region in self._regions(sorted(set().union(*read)), "i")
        ]

    def _number(self, instruction: Instruction) -> Number:
        return cast(Number, self._values[instruction])

    def _uniform(self, instruction: Instruction) -> Scalar:
        """Whatever the host did not work out is computed once, in one lane, and read back."""
        type, name = instruction.type, instruction.name
        if instruction.op == "splat" and instruction not in self._slots:
            return constant(type, instruction.inputs[0].attribute)
        declared = f"const {DEVICE_TYPES[type]} {name} ="
        if instruction.op == "splat":
            read = f"core.job.value_{'i64' if type == 'i64' else 'i32'}({self._slots[instruction]})"
            self._listing.add(f"{declared} {f'okl_as_float({read})' if type == 'f32' else read};")
        elif instruction.is_total:
            self._listing.add(
                f"{declared} core.total<{struct_name(instruction)}>({self._routine.totals[instruction]});"
            )
        else:
            once = Arithmetic(self._listing, UNIFORM)
            self._compute(once, [instruction])
            value = self._values[instruction]
            value = once.flags(value) if isinstance(value, Condition) else value
            if isinstance(value, Scalar) and type != "bool":
                return value
            read = f"core.first_lane<{'float' if type == 'bool' else DEVICE_TYPES[type]}>({{}})"
            self._listing.add(f"{declared} {read}{' > 0.5f' * (type == 'bool')};", once.tile(value))
        return Scalar(type, name)

    def _compute(self, m: Arithmetic, instructions: list[Instruction]) -> None:
        for value in instructions:
            if value.op == "load":
                operand = self._routine.operands[value.attribute[0]]
                raw = raw_tile(m, operand)
                self._listing.add(
                    f"core.load_rows<{SIZES[operand.buffer.dtype]}>({value.attribute[0]}, {{}}, {m.span});", raw
                )
                [self._values[value]] = widened(m, operand, raw)
            elif value.op == "copy_number":
                call = f"core.job.copy_number(core.first_row() + lane, {', '.join(map(str, value.attribute))})"
                self._values[value] = m.each_lane("i64", call, [])
            elif value.op == "column":
                self._values[value] = column = m.new("i32")
                self._listing.add(
                    "core.number_columns({});" if m.level == ELEMENT else f"chip.fill({{}}, 0, {m.count});", column
                )
            else:
                self._values[value] = compute(m, value, [self._values[source] for source in value.inputs])

    def _start_reduction(self, reduction: Instruction, span: str) -> Tile:
        rows = Arithmetic(self._listing, ROW)
        rows.span, rows.count = span, f"{span}.count"
        return rows.tile(constant(reduction.type, REDUCERS[reduction.op].start(reduction.type == "f32")))

    def _store(self, m: Arithmetic, store: Store, region: Region) -> None:
        values = [(each, self._values[each]) for each in store.values]
        narrow(m, store.operand, self._routine.operands[store.operand], values, region.name)

    def _sweep(self, number: int, loop: Loop, body: list[Instruction]) -> Sweep:
        listing = self._listing
        for reduction in loop.reductions:
            if not reduction.is_total:
                self._values[reduction] = self._running[reduction] = self._start_reduction(reduction, "core.rows")
        before = listing.section()
        loads = [region for region in self.loads if region.loops >> number & 1]
        stores = self._regions([store.operand for store in loop.stores], "o")
        with listing.loop():
            self._step(loop, body, {region.operand: region for region in loads}, stores)
        lines = listing.section()
        self._compute(self._rows, loop.after)
        return Sweep(before, loads, lines, stores, listing.section())

    def _step(self, loop: Loop, body: list[Instruction], loads: dict[int, Region], stores: list[Region]) -> None:
        """A value is widened just before its first use and stored as soon as it is known, so that few are live."""
        m = Arithmetic(self._listing, ELEMENT)
        lanes_of: dict[int, list[Value]] = {}

        def fetch(instructions: tuple[Instruction, ...]) -> None:
            for each in instructions:
                if each.op == "load" and each.level == ELEMENT:
                    number, lane = each.attribute
                    if number not in lanes_of:
                        operand = self._routine.operands[number]
                        lanes_of[number] = widened(m, operand, raw_tile(m, operand, loads[number].name))
                    self._values[each] = lanes_of[number][lane]

        computed = dict.fromkeys(each for each in body if each.op != "load")

        def ready_after(values: tuple[Instruction, ...]) -> Instruction | None:
            return max((each for each in values if each in computed), key=lambda each: each.index, default=None)

        reductions, stored = defaultdict(list), defaultdict(list)
        for reduction in loop.reductions:
            reductions[ready_after(reduction.inputs)].append(reduction)
        for store, region in zip(loop.stores, stores, strict=True):
            stored[ready_after(store.values)].append((store, region))

        for instruction in [None, *computed]:
            if instruction:
                fetch(instruction.inputs)
                self._compute(m, [instruction])
            for reduction in reductions[instruction]:
                fetch(reduction.inputs)
                part = reduced(m, reduction, self._number(reduction.inputs[0]), self._natives)
                accumulate(self._rows, reduction, self._running[reduction], part)
            for store, region in stored[instruction]:
                fetch(store.values)
                self._store(m, store, region)

    def _bytes_per_lane(self, regions: list[Region]) -> int:
        return sum(lane_bytes(self._routine.operands[region.operand]) for region in regions)

    def buffer_bytes(self, lanes: int) -> tuple[int, int, int]:
        """One of the two buffers for copies in, one of the two for copies out, and the tiles between them."""
        stored = [self._bytes_per_lane(sweep.stores) * lanes for sweep in self.sweeps]
        work = _CHIP_BYTES + self.pools["r"] * _ROW_TILE_BYTES + (4 * self.pools["t"] + 8 * self.pools["w"]) * lanes
        return (
            max(self._bytes_per_lane(self.loads) * lanes, 128),
            max(len(self.row_stores) * _ROW_TILE_BYTES, 128, *stored),
            work,
        )

    def memory_bytes(self, lanes: int) -> int:
        copies_in, copies_out, work = self.buffer_bytes(lanes)
        return 2 * copies_in + 2 * copies_out + work + _SPARE_BYTES

    def tiles(self, lanes: int) -> list[tuple[str, int]]:
        """Each slot's name, and where it lies in the work buffer."""
        placed, start = [], _CHIP_BYTES
        for pool, size in (("r", _ROW_TILE_BYTES), ("t", 4 * lanes), ("w", 8 * lanes)):
            placed += [(f"{pool}{slot}", start + slot * size) for slot in range(self.pools[pool])]
            start += self.pools[pool] * size
        return placed


class TileCode:
    """`lanes` is how many elements a step takes: the most for which every kernel fits on the chip."""

    def __init__(self, routine: Routine, host: HostCode, memory_bytes: int, natives: Collection[str]) -> None:
        self.kernels = [KernelCode(routine, kernel, host.slots[n], natives) for n, kernel in enumerate(routine.kernels)]
        most = _MOST_PAIRED_LANES if any(operand.lanes > 1 for operand in routine.operands) else _MOST_LANES
        for lanes in range(most, 0, -_LANE_MULTIPLE):
            needed = max(kernel.memory_bytes(lanes) for kernel in self.kernels)
            if needed <= memory_bytes:
                self.lanes = lanes
                return
        raise OpNotImplementedError(
            f"it keeps so many values at once that even its smallest tiles need {needed} bytes on the chip, "
            f"which has {memory_bytes}. Split it into several ops"
        )
