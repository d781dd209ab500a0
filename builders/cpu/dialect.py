"""Spells a routine's instructions in the C of templates/vector."""

import math
import re

from opkiln._dtypes import INTEGER_RANGES, KERNEL_FLOATS, SIZES
from opkiln._graph.nodes import COMPARISONS, ELEMENT, HOST, UNIFORM
from opkiln._lowering.instructions import Instruction
from opkiln._lowering.schedule import Kernel, Loop, Operand, Routine, Store

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shift_left": "<<", "shift_right": ">>"}
_HOST_TYPES = {"f64": "double", "i64": "int64_t", "bool": "int"}
_HOST_HELPERS = frozenset({"maximum", "minimum", "abs", "sign", "round", "rsqrt", "sigmoid"})
_IDENTITIES = {
    "f32": {"sum": "0", "amax": "-OKL_INFINITY", "amin": "OKL_INFINITY"},
    "i64": {"sum": "0", "amax": "INT64_MIN", "amin": "INT64_MAX"},
}


def _literal(value: str | int) -> str:
    if isinstance(value, int):
        return "INT64_MIN" if value == INTEGER_RANGES["int64"][0] else str(value)
    number = float(value)
    if math.isfinite(number):
        return value
    return "OKL_NAN" if math.isnan(number) else "OKL_INFINITY" if number > 0 else "-OKL_INFINITY"


def _word(instruction: Instruction) -> str:
    return "real" if instruction.type in ("f32", "f64") else "integer"


class VectorC:
    """In a loop, `j` is the column. With `tail`, only the first `left` lanes lie inside the row."""

    def __init__(self, routine: Routine) -> None:
        self._routine = routine

    def type(self, instruction: Instruction) -> str:
        return _HOST_TYPES[instruction.type] if instruction.level == HOST else f"okl_{instruction.type}"

    def pointer(self, operand: int) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "_", self._routine.operands[operand].buffer.name)
        return f"p{operand}_{name}"

    def is_optional(self, operand: int) -> bool:
        return self._routine.operands[operand].buffer.role in ("saved", "gradient")

    def expression(self, instruction: Instruction, tail: bool) -> str:
        op, type, attribute = instruction.op, instruction.type, instruction.attribute
        names = [source.name for source in instruction.inputs]
        on_host = instruction.level == HOST
        if op in _INFIX:
            text = f"{names[0]} {_INFIX[op]} {names[1]}"
            too_wide = op in COMPARISONS and not on_host and instruction.inputs[0].type == "i64"
            return f"okl_convert({text}, bool)" if too_wide else text
        if op == "neg":
            return f"-{names[0]}"
        if op == "not":
            return f"{'!' if on_host and type == 'bool' else '~'}{names[0]}"
        if on_host:
            return self._host_expression(instruction, names)
        if instruction.is_total:
            total = f"block->totals[{self._routine.totals.index(instruction)}].{_word(instruction)}"
            return f"okl_splat_{type}({total})"
        match op:
            case "load":
                return self._load(attribute[0], attribute[1], tail)
            case "column":
                return "okl_lane_numbers + (int32_t)(block->first_column + j)"
            case "convert" | "to_float":
                return f"okl_convert({names[0]}, {type})"
            case "narrow":
                return f"okl_from_{attribute}(okl_to_{attribute}({names[0]}))"
            case "saturate":
                low, high = map(_literal, INTEGER_RANGES[attribute])
                return f"okl_saturate_{type}({names[0]}, {low}, {high})"
            case "require":
                return names[0]  # the template reports a failure, and the call raises
        return f"okl_{op}_{type}({', '.join(names)})"

    def _host_expression(self, instruction: Instruction, names: list[str]) -> str:
        match instruction.op:
            case "const":
                return _literal(instruction.attribute)
            case "scalar":
                word = f"block->scalars[{instruction.attribute}].{_word(instruction)}"
                return f"{word} != 0" if instruction.type == "bool" else word
            case "extent":
                return f"block->extents[{instruction.attribute}]"
            case "to_float":
                return f"(double){names[0]}"
            case "where":
                return "{} ? {} : {}".format(*names)
        prefix = "okl_host_" if instruction.op in _HOST_HELPERS else "__builtin_"
        return f"{prefix}{instruction.op}({', '.join(names)})"

    def _vectors(self, number: int, size: int) -> list[tuple[str, str]]:
        """The address and the tail's lane count of each vector that holds the operand's current columns."""
        pointer = self.pointer(number)
        if self._routine.operands[number].lanes == 1:
            return [(f"{pointer} + j * {size}", "left")]
        return [
            (f"{pointer} + 2 * j * {size}", "2 * left"),
            (f"{pointer} + (2 * j + OKL_LANES) * {size}", "2 * left - OKL_LANES"),
        ]

    def _load(self, number: int, lane: int, tail: bool) -> str:
        operand = self._routine.operands[number]
        dtype = operand.buffer.dtype
        if operand.level == UNIFORM:
            return f"okl_load_one({dtype}, block->operands[{number}].first_row)"
        if operand.level != ELEMENT:
            return f"okl_load_one({dtype}, {self.pointer(number)})"
        loads = [
            f"okl_load_few({dtype}, {address}, {count})" if tail else f"okl_load({dtype}, {address})"
            for address, count in self._vectors(number, SIZES[dtype])
        ]
        return loads[0] if len(loads) == 1 else f"okl_unzip({loads[0]}, {loads[1]}, {lane})"

    def stores(self, store: Store, tail: bool) -> list[str]:
        buffer = self._routine.operands[store.operand].buffer
        values = [value.name for value in store.values]
        if len(values) == 2:
            values = [f"okl_zip({values[0]}, {values[1]}, {half})" for half in (0, 1)]

        def write(call: str, first_argument: str, size: int) -> str:
            return " ".join(
                f"{call}_few({first_argument}{address}, {value}, {count});"
                if tail
                else f"{call}({first_argument}{address}, {value});"
                for (address, count), value in zip(self._vectors(store.operand, size), values, strict=True)
            )

        plain = write("okl_store", f"{buffer.dtype}, ", SIZES[buffer.dtype])
        if buffer.role != "gradient":
            return [plain]
        mode = f"{self.pointer(store.operand)}_mode"
        return [
            f"if ({mode} == OKL_STORE) {{ {plain} }}",
            f"else if ({mode} == OKL_ADD) {{ {write('okl_add_to', '', 4)} }}",
        ]

    def store_one(self, store: Store) -> str:
        pointer, dtype = self.pointer(store.operand), self._routine.operands[store.operand].buffer.dtype
        guard = f"if ({pointer}_mode) " if self.is_optional(store.operand) else ""
        return f"{guard}okl_store_one({dtype}, {pointer}, {store.values[0].name});"

    def prefetches(self, kernel: Kernel, loop: Loop) -> list[str]:
        return []

    def identity(self, reduction: Instruction) -> str:
        return _IDENTITIES[reduction.type][reduction.op]

    def wide_type(self, reduction: Instruction) -> str:
        return "double" if reduction.type == "f32" else "int64_t"

    def running(self, reduction: Instruction) -> str:
        """Where a reduction's value so far is held."""
        if reduction.is_total:
            return f"block->partials[{self._routine.totals.index(reduction)}].{_word(reduction)}"
        return f"{reduction.name}_so_far"

    def folded(self, reduction: Instruction, tail: bool) -> str:
        value, type = reduction.inputs[0].name, reduction.type
        if not tail:
            return value
        return f"okl_where_{type}(okl_first_lanes(left), {value}, okl_splat_{type}({self.identity(reduction)}))"

    def operand_entry(self, operand: Operand) -> str:
        dtype = operand.buffer.dtype
        format = f"OKL_{dtype.upper()}" if dtype in KERNEL_FLOATS else "OKL_OTHER"
        return f"{{{operand.position}, {SIZES[dtype]}, {operand.lanes}, {format}, {int(operand.level == ELEMENT)}}}"

    def uses_entry(self, kernel: Kernel) -> str:
        def uses(number: int) -> str:
            flags = ["OKL_READS"] * (number in kernel.reads) + ["OKL_WRITES"] * (number in kernel.writes)
            return " | ".join(flags) or "0"

        return "{" + ", ".join(map(uses, range(len(self._routine.operands)))) + "}"

    def runs_once(self, kernel: Kernel) -> int:
        return int(kernel.level == UNIFORM)
