"""Spells one version of one kernel, for templates/simt/routine.j2."""

from collections.abc import Iterable

from opkiln._dtypes import SIZES
from opkiln._families.host import HostCode, dtype_name
from opkiln._families.simt.design import Design
from opkiln._families.simt.expressions import TYPES, arithmetic, constant
from opkiln._graph.nodes import ELEMENT, REDUCTIONS, UNIFORM
from opkiln._lowering.instructions import Instruction
from opkiln._lowering.schedule import Store


class KernelCode:
    """The vector version moves aligned packs of columns. The general one moves single elements, at any strides."""

    def __init__(self, design: Design, host: HostCode, number: int, stem: str, general: bool) -> None:
        self.kernel = kernel = design.routine.kernels[number]
        self._operands = operands = design.routine.operands
        self._general = general
        self._value_slots = host.slots[number]
        self.name = host.operand_name
        self.title = f"{stem}_{'general' if general else 'vector'}{number}"
        self.pack, self.slots = (1, design.general_slots) if general else (design.pack, design.slots)
        self.most_threads = "OKL_LARGEST_BLOCK" if design.whole_rows else "OKL_USUAL_BLOCK"
        self.sweeps = design.sweeps(kernel)
        self.summed = [n for n in (design.gradients if general else design.summed) if n in kernel.writes]
        self.staged_sums = self.slots * max(map(self.count, self.summed), default=0)
        self.earlier_totals = [each for each in kernel.uniform if each.is_total]
        together = [self.earlier_totals, kernel.totals, *(sweep.row_reductions for sweep in self.sweeps)]
        self.most_folds = max(map(len, together))
        self.row_operands = kernel.row_operands
        self.rewrites_row_value = any(store.operand in kernel.reads for store in kernel.stores)
        first = next((each for each in operands if each.level == ELEMENT and "float" in each.buffer.dtype), None)
        self._quick = first is not None and first.buffer.dtype != "float32"

    def count(self, number: int) -> int:
        """The elements of an operand in one slot."""
        return self.pack * self._operands[number].lanes

    def _dtype(self, number: int) -> str:
        return dtype_name(self._operands[number].buffer.dtype)

    def _given(self, number: int) -> str:
        return f"worker.address({number}) != 0"

    def first_address(self, number: int) -> str:
        if number in self.summed:
            return f"worker.own_terms({number}, {self._operands[number].lanes})"
        return f"worker.address({number})"

    def _pieces(self, number: int, size: int | None = None) -> list[str]:
        """The addresses of a slot's accesses: one pack, or each lane."""
        operand, row = self._operands[number], f"{self.name(number)}_row"
        if not self._general:
            return [f"{row} + (column + offset) * {(size or SIZES[operand.buffer.dtype]) * operand.lanes}"]
        even = f"{row} + (column + offset) * worker.column_stride({number})"
        return [even, f"{even} + worker.lane_stride({number})"][: operand.lanes]

    def _piece_count(self, number: int) -> int:
        return 1 if self._general else self.count(number)

    def packs(self) -> list[str]:
        return [
            f"okl_pack<{self._dtype(n)}, {self._piece_count(n)}> {self.name(n)}[slots][{len(self._pieces(n))}];"
            for n in sorted(self.kernel.reads)
            if self._operands[n].level == ELEMENT
        ]

    def loads(self, numbers: Iterable[int], condition: str = "") -> list[str]:
        return [
            f"{self.name(number)}[slot][{piece}].load({address}, {condition}(offset < left) & ({self._given(number)}));"
            for number in numbers
            for piece, address in enumerate(self._pieces(number))
        ]

    def early_loads(self, numbers: Iterable[int]) -> list[str]:
        return self.loads(numbers, "!streams & ")

    def prefetches(self, numbers: Iterable[int]) -> list[str]:
        has_next = "(worker.rank == 1) & (first_row + worker.team + worker.row_step() < worker.rows)"
        return [
            f"okl_prefetch({self._pieces(number)[0]} + worker.row_step() * worker.stride({number}, 0), "
            f"{has_next} & (offset < left) & ({self._given(number)}));"
            for number in numbers
            if not self._general
        ]

    def fold_type(self, reduction: Instruction) -> str:
        return f"okl_fold<OKL_{reduction.op.upper()}, {TYPES[reduction.type]}>"

    def folds(self, reductions: Iterable[Instruction]) -> str:
        return ", ".join(f"{each.name}_fold" for each in reductions)

    def define(self, instructions: Iterable[Instruction]) -> list[str]:
        return [f"const {TYPES[each.type]} {each.name} = {self._expression(each)};" for each in instructions]

    def _expression(self, instruction: Instruction) -> str:
        if instruction.op in REDUCTIONS:
            return f"{instruction.name}_fold.value"
        match instruction.op:
            case "load":
                return self._loaded(*instruction.attribute)
            case "column":
                return "(int32_t)column + offset + n"
            case "splat" if instruction in self._value_slots:
                word = f"worker.value_{'i64' if instruction.type == 'i64' else 'i32'}({self._value_slots[instruction]})"
                return f"okl_float({word})" if instruction.type == "f32" else word
            case "splat":
                return constant(instruction.inputs[0].attribute, instruction.type)
        return arithmetic(instruction, self._quick)

    def _single_address(self, number: int) -> str:
        return f"worker.address({number})" if self._operands[number].level == UNIFORM else f"{self.name(number)}_row"

    def _loaded(self, number: int, lane: int) -> str:
        operand = self._operands[number]
        if operand.level != ELEMENT:
            return f"okl_load_one<{self._dtype(number)}>({self._single_address(number)}, {self._given(number)})"
        if self._general:
            return f"{self.name(number)}[slot][{lane}][0]"
        return f"{self.name(number)}[slot][0][{self._element(number, lane)}]"

    def _element(self, number: int, lane: int) -> str:
        return "n" if self._operands[number].lanes == 1 else f"2 * n + {lane}"

    def results(self, stores: Iterable[Store]) -> list[str]:
        return [f"{TYPES[values[0].type]} {self.name(number)}_new[{self.count(number)}];" for number, values in stores]

    def set_results(self, stores: Iterable[Store]) -> list[str]:
        return [
            f"{self.name(number)}_new[{self._element(number, lane)}] = {value.name};"
            for number, values in stores
            for lane, value in enumerate(values)
        ]

    def store(self, store: Store) -> list[str]:
        number = store.operand
        name, count = self.name(number), self._piece_count(number)
        lines = []
        for piece, (address, terms) in enumerate(zip(self._pieces(number), self._pieces(number, 4), strict=True)):
            new = f"{name}_new" + f" + {piece}" * piece
            plain = f"okl_store<{self._dtype(number)}, {count}>({new}, {address}, {self._given(number)});"
            if number not in self.summed:
                lines.append(plain)
                continue
            sums = f"{name}_sums[slot]" + f" + {piece}" * piece
            lines += [
                f"if (worker.mode({number}) == OKL_IN_PLACE) {plain}",
                f"else worker.add_terms<{count}>({number}, {new}, {sums}, {terms}, streams, first_row);",
            ]
        return lines

    def store_one(self, store: Store, condition: str) -> str:
        number = store.operand
        arguments = f"{store.values[0].name}, {self._single_address(number)}, {condition} && {self._given(number)}"
        return f"okl_store_one<{self._dtype(number)}>({arguments});"
