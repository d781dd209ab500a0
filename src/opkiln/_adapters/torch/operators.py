"""Ops as operators of torch's dispatcher, for torch.compile, export, meta tensors and dispatch modes.

An eager call does not come this way, as the dispatcher would double the cost of a small one. There is
an operator for each graph and form of call, named by their digest, so a redefined op gets a new one
and torch's compile caches cannot confuse the two.
"""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opkiln._build.plan import key_of
from opkiln._errors import ArgumentError, DataError
from opkiln._graph import autodiff
from opkiln._op import Op, ops_by_token
from opkiln._runtime.calls import Call
from opkiln._runtime.recording import Tape

_SCALAR_SCHEMAS = {"float": "Scalar", "int": "SymInt", "bool": "bool"}
_LIST_SCHEMAS = {"float": "float[]", "int": "SymInt[]", "bool": "bool[]"}
_CAN_MUTATE_LISTS = bool(torch.__version__ >= "2.5")

_library = torch.library.Library("opkiln", "FRAGMENT")
_operators: dict[str, "_Operator"] = {}
_registering = threading.Lock()


def call(op: Op, values: Sequence[Any]) -> Any:
    """torch.compile traces this function, so it keeps to plain Python on constants."""
    signature = op._definition.signature
    structure = signature.structure(values)
    listed = [n for n, value in enumerate(values) if isinstance(value, (list, tuple))]
    results, returns_tuple = _results(op._token, structure)
    if listed and (results or not values[listed[0]] or not _CAN_MUTATE_LISTS):
        items = [
            call(op, [item[listed.index(n)] if n in listed else value for n, value in enumerate(values)])
            for item in zip(*[values[n] for n in listed], strict=True)
        ]
        if returns_tuple:
            return tuple([item[number] for item in items] for number in range(results))
        return items if results else None

    passed, schemas = [], []
    for parameter, value in zip(signature.parameters, values, strict=True):
        if parameter.role != "option" and (value is not None or not parameter.optional):
            is_list = isinstance(value, (list, tuple))
            if parameter.role == "tensor" or isinstance(value[0] if is_list else value, torch.Tensor):
                schemas.append("Tensor[]" if is_list else "Tensor")
            else:
                schemas.append((_LIST_SCHEMAS if is_list else _SCALAR_SCHEMAS)[parameter.kind])
            if parameter.mutable or parameter.role == "scalar" or not results:
                for each in value if is_list else [value]:
                    if isinstance(each, torch.Tensor) and each.requires_grad and torch.is_grad_enabled():
                        raise ArgumentError(
                            f"{op.__name__}: '{parameter.name}' needs a gradient, which scalars and ops "
                            "that write in place do not give. Pass it detached, or use torch.no_grad()."
                        )
            passed.append(value)
    outputs = getattr(torch.ops.opkiln, _register(op._token, structure, tuple(schemas)))(*passed)
    if not results:
        return None
    if isinstance(outputs, torch.Tensor):
        outputs = (outputs,)
    return tuple(outputs[:results]) if returns_tuple else outputs[0]


def _constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _results(token: str, structure: tuple[Any, ...]) -> tuple[int, bool]:
    program = ops_by_token[token]._definition.program(tuple(structure))
    return len(program.results), program.returns_tuple


@_constant
def _register(token: str, structure: tuple[Any, ...], schemas: tuple[str, ...]) -> str:
    op = ops_by_token[token]
    signature = op._definition.signature
    form = signature.names, tuple(structure), tuple(schemas), op._loaded_by, *map(str, op._replacements.values())
    digest = key_of(op._definition.program(tuple(structure)).digest, *form)
    stem = re.sub(r"[^A-Za-z0-9]+", "_", op.__name__).strip("_")
    name = (stem if stem[:1].isalpha() else f"op{stem}") + f"_{digest[:12]}"
    with _registering:
        if name not in _operators:
            _operators[name] = _Operator(name, op, tuple(structure), tuple(schemas))
        _operators[name].dispatcher = op._dispatcher  # an op that is defined again brings its own hand-written kernels
    return name


class _Operator:
    """The forward operator returns the results, then the saved reductions."""

    def __init__(self, name: str, op: Op, structure: tuple[Any, ...], schemas: tuple[str, ...]) -> None:
        self._name = name
        self._definition = definition = op._definition
        self.dispatcher = op._dispatcher
        self._program = program = definition.program(structure)
        signature = definition.signature
        self._blank: list[Any] = [None] * len(signature.names)
        for position, choice in zip(signature.structural, structure, strict=True):
            if signature.parameters[position].role == "option":
                self._blank[position] = choice
        tensors = signature.present(structure, "tensor")
        self._positions = sorted(tensors + signature.present(structure, "scalar"))
        self._tensor_slots = [self._positions.index(position) for position in tensors]

        written = [self._tensor_slots[position] for position in program.updates]
        declared = [
            (schema.replace("Tensor", f"Tensor(a{slot}!)") if slot in written else schema) + f" arg{slot}"
            for slot, schema in enumerate(schemas)
        ]
        returns = ", ".join(["Tensor"] * (len(program.results) + len(program.saved)))
        self._define(name, f"({', '.join(declared)}) -> ({returns})", self._forward, self._fake_forward)
        if program.differentiable:
            schema = f"(Tensor?[] tape, int[] wanted, {', '.join(declared)}) -> Tensor[]"
            self._define(f"{name}_backward", schema, self._backward, self._fake_backward)
            torch.library.register_autograd(
                f"opkiln::{name}", self._differentiate, setup_context=self._record, lib=_library
            )

    @staticmethod
    def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"opkiln::{name}", fake, lib=_library)

    def _values(self, passed: Sequence[Any]) -> list[Any]:
        """The op's own arguments."""
        values = self._blank.copy()
        for position, value in zip(self._positions, passed, strict=True):
            values[position] = value
        return values

    def _plan(self, values: Sequence[Any]) -> Call:
        return self.dispatcher.plan(self.dispatcher.adapter(values), values)

    @staticmethod
    def _returned(outputs: Sequence[Any]) -> Any:
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    def _forward(self, *passed: Any) -> Any:
        values = self._values(passed)
        try:
            with torch.no_grad():
                if zipped := self.dispatcher.zipped(values):
                    return self.dispatcher.prepare(zipped)()
                planned = self._plan(values)
                arguments = planned.arguments
                return self._returned(planned.forward(arguments.tensors(values), arguments.scalars(values), True))
        except (ArgumentError, DataError) as error:
            raise self.dispatcher.named(error) from None

    def _fake_forward(self, *passed: Any) -> Any:
        def concrete(value: Any) -> Any:
            """A symbolic scalar has no value to check, and no shape depends on one."""
            if isinstance(value, list | tuple):
                return [concrete(each) for each in value]
            return 0 if isinstance(value, torch.SymFloat | torch.SymInt | torch.SymBool) else value

        with torch.no_grad():
            arguments, values = self.dispatcher.checked(self._values(concrete(passed)))[0]
        lead = values[self._definition.signature.lead]
        made = arguments.buffers[len(arguments.infos) :]
        sizes = arguments.shapes.tensor_sizes
        return self._returned([lead.new_empty(sizes(each.form), dtype=getattr(torch, each.dtype)) for each in made])

    def _record(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        program = self._program
        outputs = [output] if isinstance(output, torch.Tensor) else list(output)
        tensors = [inputs[slot] for slot in self._tensor_slots]
        ctx.wanted = [position for position, tensor in enumerate(tensors) if tensor.requires_grad]
        reads = autodiff.backward(program).reads
        ctx.tape = Tape(program, frozenset().union(*(reads[position] for position in ctx.wanted)))
        ctx.blanks = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        others = [value for slot, value in enumerate(inputs) if slot not in self._tensor_slots]
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in others]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[len(program.results) :])
        ctx.save_for_backward(*ctx.tape.kept(tensors + outputs), *(v for v in others if isinstance(v, torch.Tensor)))

    def _differentiate(self, ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        kept = list(ctx.saved_tensors)
        others = [kept.pop() if value is None else value for value in reversed(ctx.others)]
        tape = ctx.tape.restored(kept, cotangents)
        # An input that was not kept is needed only for its shape.
        tensors = [
            torch.zeros((), dtype=dtype, device=device).expand(shape) if tensor is None else tensor
            for tensor, (shape, dtype, device) in zip(tape, ctx.blanks, strict=False)
        ]
        slots = self._tensor_slots
        passed = [tensors[slots.index(n)] if n in slots else others.pop() for n in range(len(self._positions))]
        if torch.is_grad_enabled():
            found = self._backward(tape[len(tensors) :], ctx.wanted, *passed, again=True)
        else:
            found = getattr(torch.ops.opkiln, f"{self._name}_backward")(tape[len(tensors) :], ctx.wanted, *passed)
        gradients: list[Any] = [None] * len(passed)
        for position, gradient in zip(ctx.wanted, found, strict=True):
            gradients[slots[position]] = gradient
        return tuple(gradients)

    def _backward(self, tape: Sequence[Any], wanted: Sequence[int], *passed: Any, again: bool = False) -> list[Any]:
        values = self._values(passed)
        with torch.no_grad():
            planned = self._plan(values)
        arguments = planned.arguments
        tensors = [*arguments.tensors(values), *tape]
        scalars = arguments.numbers(arguments.scalars(values))
        return (planned.plain if again else planned).backward(tensors, scalars, tuple(wanted))

    def _fake_backward(self, tape: Sequence[Any], wanted: Sequence[int], *passed: Any) -> list[Any]:
        tensors = [passed[self._tensor_slots[position]] for position in wanted]
        return [tensor.new_empty(tensor.shape) for tensor in tensors]
