"""Ops as operators of torch's dispatcher, for torch.compile, export, meta tensors and dispatch modes.

An eager call does not come this way, as the dispatcher would double the cost of a small one. There is
an operator for each graph and form of call, named by their digest, so a redefined op gets a new one
and torch's compile caches cannot confuse the two.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opkiln import _unfused
from opkiln._adapters.torch import autograd, profiling
from opkiln._adapters.torch.names import operator_name, schema_of
from opkiln._adapters.torch.transforms import are_differentiating
from opkiln._dispatch.dispatcher import Dispatcher, by_token
from opkiln._errors import ArgumentError, DataError, as_called, named
from opkiln._graph.shapes import Sizes
from opkiln._language.definition import Definition
from opkiln._runtime.arguments import Arguments, sizes_of
from opkiln._runtime.calls import Call
from opkiln._runtime.recording import Tape

_CAN_MUTATE_LISTS = bool(torch.__version__ >= "2.5")

_is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]

_library = torch.library.Library("opkiln", "FRAGMENT")
_operators: dict[str, "_Operator"] = {}
_registering = threading.Lock()


def _needs_eager_call(values: Sequence[Any]) -> bool:
    """An operator has no rule for DTensors, or for torch.func's derivatives."""
    firsts = [value[0] if isinstance(value, (list, tuple)) and value else value for value in values]
    is_sharded = "DTensor" in [type(each).__name__ for each in firsts if isinstance(each, torch.Tensor)]
    return torch.compiler.is_dynamo_compiling() and (is_sharded or are_differentiating())


def call(dispatcher: Dispatcher, values: Sequence[Any]) -> Any:
    """torch.compile traces this function, so it keeps to plain Python on constants."""
    if _needs_eager_call(values):
        return torch.compiler.disable(lambda: dispatcher.prepare(values)())()
    signature = dispatcher.definition.signature
    structure = signature.structure(values)
    listed = [n for n, value in enumerate(values) if isinstance(value, (list, tuple))]
    results, returns_tuple = _results(dispatcher.token, structure)
    # torch.jit.trace misses a write to the items of a list, and drops the call.
    if listed and (results or not values[listed[0]] or not _CAN_MUTATE_LISTS or _is_jit_tracing()):
        items = [
            call(dispatcher, [item[listed.index(n)] if n in listed else value for n, value in enumerate(values)])
            for item in zip(*[values[n] for n in listed], strict=True)
        ]
        if returns_tuple:
            return tuple([item[number] for item in items] for number in range(results))
        return items if results else None

    passed, schemas = [], []
    for parameter, value in zip(signature.parameters, values, strict=True):
        if parameter.role != "option" and (value is not None or not parameter.optional):
            is_list = isinstance(value, (list, tuple))
            if parameter.role == "scalar" and parameter.kind == "float":
                value = _unfrozen(value) if is_list else _unfrozen([value])[0]
            schemas.append(schema_of(parameter, isinstance(value[0] if is_list else value, torch.Tensor), is_list))
            if parameter.mutable or parameter.role == "scalar" or not results:
                for each in value if is_list else [value]:
                    if isinstance(each, torch.Tensor) and each.requires_grad and torch.is_grad_enabled():
                        raise ArgumentError(
                            f"{dispatcher.definition.name}: '{parameter.name}' needs a gradient, which scalars and ops "
                            "that write in place do not give. Pass it detached, or use torch.no_grad()."
                        )
            passed.append(value)
    name = _register(dispatcher.token, structure, tuple(schemas))
    if _unfused.is_wanted():
        outputs = _keep_whole_for_dynamo() and _expanded(name, *passed)
    else:
        outputs = getattr(torch.ops.opkiln, name)(*passed)
    if not results:
        return None
    if isinstance(outputs, torch.Tensor):
        outputs = (outputs,)
    return tuple(outputs[:results]) if returns_tuple else outputs[0]


def _unfrozen(floats: Sequence[Any]) -> Sequence[Any]:
    """As tensors, if torch.compile has seen one change. It would compile again for each number given to an operator."""
    if not torch.compiler.is_dynamo_compiling():
        return floats
    is_static = getattr(torch.fx.experimental.symbolic_shapes, "has_static_value", None)
    if is_static is None or not [each for each in floats if isinstance(each, float) and not is_static(each)]:
        return floats
    # A product is one of the few uses of a float that torch leaves open.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return [each if isinstance(each, torch.Tensor) else one * each for each in floats]


def _expanded(name: str, *passed: Any) -> Any:
    return _operators[name].expanded(passed, save=False)


def _constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _keep_whole_for_dynamo() -> bool:
    """It cannot read the evaluator's Python. The tracer that follows it sees only the torch ops."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.allow_in_graph(_expanded)
    return True


@_constant
def _results(token: str, structure: tuple[Any, ...]) -> tuple[int, bool]:
    program = by_token[token].definition.program(tuple(structure))
    return len(program.results), program.returns_tuple


@_constant
def _register(token: str, structure: tuple[Any, ...], schemas: tuple[str, ...]) -> str:
    dispatcher = by_token[token]
    name = operator_name(dispatcher, tuple(structure), tuple(schemas))
    define(name, dispatcher, tuple(structure), tuple(schemas))
    _operators[name].callers.add(_as_traced(dispatcher.definition.name))
    return name


def define(name: str, dispatcher: Dispatcher, structure: tuple[Any, ...], schemas: tuple[str, ...]) -> None:
    with _registering:
        if name not in _operators:
            _operators[name] = _Operator(name, dispatcher, structure, schemas)
        _operators[name].dispatcher = dispatcher  # an op that is defined again brings its own hand-written kernels


def define_former(
    name: str, dispatcher: Dispatcher, structure: tuple[Any, ...], schemas: tuple[str, ...], former: Definition
) -> None:
    """For a program that was saved before the op was mended. It gets today's results, in the old operator's form."""
    operator = _operators[_register(dispatcher.token, structure, schemas)]
    program = former.program(structure)

    def forward(*passed: Any) -> Any:
        outputs = getattr(torch.ops.opkiln, operator.name)(*passed)
        results = [outputs] if isinstance(outputs, torch.Tensor) else outputs[: len(program.results)]
        arguments, values = operator._checked(passed)
        unread = _blank_outputs(arguments.for_former(former), values)[len(results) :]  # the old saved reductions
        return operator._returned([*results, *unread])

    with _registering:
        if not hasattr(torch.ops.opkiln, name):
            returns = ", ".join(["Tensor"] * (len(program.results) + len(program.saved)))
            _library.define(f"{name}({operator.declared}) -> ({returns})")
            _library.impl(name, forward, "CompositeImplicitAutograd")


def _blank_outputs(arguments: Arguments, values: Sequence[Any]) -> list[Any]:
    tensors, lead = arguments.tensors(values), values[arguments.definition.signature.lead]
    made, sizes = arguments.buffers[len(tensors) :], arguments.shapes(tensors).tensor_sizes
    return [lead.new_empty(sizes(each.form), dtype=getattr(torch, each.dtype)) for each in made]


def _as_traced(op: str) -> str:
    return as_called(op, [(frame.filename, frame.name) for frame in torch._guards.TracingContext.extract_stack()])


class _Operator:
    """The forward operator returns the results, then the saved reductions."""

    def __init__(self, name: str, dispatcher: Dispatcher, structure: tuple[Any, ...], schemas: tuple[str, ...]) -> None:
        self.name, self.dispatcher = name, dispatcher
        self.callers: set[str] = set()  # of what was traced into it, as a compiled graph runs no composite
        program, signature = dispatcher.definition.program(structure), dispatcher.definition.signature
        tensors, scalars = signature.present(structure, "tensor"), signature.present(structure, "scalar")
        self._positions = sorted(tensors + scalars)  # of the operator's arguments, among the op's
        self._is_differentiable = program.differentiable
        self._order = [*map((tensors + scalars).index, self._positions)]
        self._tensor_slots = [*map(self._positions.index, tensors)]
        self._blank = dispatcher.definition.values(structure, [None] * len(tensors), [None] * len(scalars))

        written = [self._tensor_slots[position] for position in program.updates]
        self.declared = ", ".join(
            (schema.replace("Tensor", f"Tensor(a{slot}!)") if slot in written else schema) + f" arg{slot}"
            for slot, schema in enumerate(schemas)
        )
        returns = ", ".join(["Tensor"] * (len(program.results) + len(program.saved)))
        self._define(name, f"({self.declared}) -> ({returns})", self._forward, self._fake_forward)
        if program.differentiable:
            schema = f"(Tensor?[] tape, int[] wanted, {self.declared}) -> Tensor[]"
            self._define(f"{name}_backward", schema, self._backward, self._fake_backward)
        _library.impl(name, self._recorded, "Autograd")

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

    def passed(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        """The operator's arguments, from the op's tensors and scalars."""
        given = [*tensors, *scalars]
        return [given[number] for number in self._order]

    @staticmethod
    def _returned(outputs: Sequence[Any]) -> Any:
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    def _forward(self, *passed: Any) -> Any:
        values = self._values(passed)
        try:
            with torch.no_grad():
                if self.dispatcher.zipped(values):
                    return self.dispatcher.prepare(values)()
                call = self.dispatcher.plan(values)
                tensors, scalars = call.arguments.tensors(values), call.arguments.scalars(values)
                call.mark_written(tensors)
                return self._returned(profiling.profiled(call.name, partial(call.forward, tensors, scalars, True))())
        except (ArgumentError, DataError) as error:
            op = self.dispatcher.definition.name
            raise named(op, error, as_called("") or " or ".join(sorted(self.callers))) from None

    def expanded(self, passed: Sequence[Any], save: bool) -> Any:
        """What `_forward` computes, as plain torch ops."""
        from opkiln._adapters.torch.expanded import expand

        values = self._values(passed)
        if zipped := self.dispatcher.zipped(values):  # only an op with no results is given lists
            for item in map(zipped.item, range(zipped.count)):
                self.expanded([item[position] for position in self._positions], save)
            return None
        return self._returned(expand(self._checked(passed)[0], values, save))

    def _checked(self, passed: Sequence[Any]) -> tuple[Arguments, Sequence[Any]]:
        def concrete(value: Any) -> Any:
            """A symbolic scalar has no value to check, and no shape depends on one."""
            if isinstance(value, list | tuple):
                return [concrete(each) for each in value]
            return 0 if isinstance(value, torch.SymFloat | torch.SymInt | torch.SymBool) else value

        try:
            with torch.no_grad():
                return self.dispatcher.checked(self._values(concrete(passed)))[0]
        except ArgumentError as error:
            raise named(self.dispatcher.definition.name, error, _as_traced(self.dispatcher.definition.name)) from None

    def _fake_forward(self, *passed: Any) -> Any:
        return self._returned(_blank_outputs(*self._checked(passed)))

    def below_autograd(self, passed: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(torch.ops.opkiln, self.name).default(*passed)

    def _recorded(self, *passed: Any) -> Any:
        """The same autograd.Function as an eager call's, around the two operators."""
        if _unfused.is_decomposing():
            return self.expanded(passed, save=True)
        if not self._is_differentiable:
            return self.below_autograd(passed)
        tensors = [passed[slot] for slot in self._tensor_slots]
        wanted = [n for n, tensor in enumerate(tensors) if tensor.requires_grad] if torch.is_grad_enabled() else []
        if not wanted:
            return self.below_autograd(passed)
        call = _ThroughOperators(self._checked(passed)[0], self)
        # The backward pass must see the value that a scalar has now.
        scalars = [n.clone() if torch.is_tensor(n) else n for n in call.arguments.scalars(self._values(passed))]
        results = autograd.recorder(call.name)((Tape(call, wanted), scalars, sizes_of(tensors)), *tensors)
        saved, call.saved = call.saved, []  # only autograd may keep them, or checkpointing would free nothing
        return self._returned([*results, *saved])

    def _backward(self, tape: Sequence[Any], wanted: Sequence[int], *passed: Any) -> list[Any]:
        values = self._values(passed)
        with torch.no_grad():
            call = self.dispatcher.plan(values)
        inputs, scalars = call.arguments.tensors(values), call.arguments.scalars(values)
        work = partial(call.backward, [*inputs, *tape], scalars, tuple(wanted), sizes_of(inputs))
        gradients: list[Any] = profiling.profiled(call.name, work)()
        return gradients

    def _fake_backward(self, tape: Sequence[Any], wanted: Sequence[int], *passed: Any) -> list[Any]:
        tensors = [passed[self._tensor_slots[position]] for position in wanted]
        return [tensor.new_empty(tensor.shape) for tensor in tensors]


class _ThroughOperators(Call):
    is_traceable = True

    def __init__(self, arguments: Arguments, operator: _Operator) -> None:
        super().__init__(arguments)
        self._operator = operator
        self.saved: list[Any] = []

    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any], save: bool) -> list[Any]:
        outputs = self._operator.below_autograd(self._operator.passed(tensors, scalars))
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else [*outputs]
        self.saved = outputs[len(self.program.results) :]
        return outputs

    def backward(
        self, tensors: Sequence[Any], scalars: Sequence[Any], wanted: tuple[int, ...], sizes: tuple[Sizes, ...]
    ) -> list[Any]:
        device, dtypes = self.arguments.device, self.arguments.variant.dtypes
        # An input that was not kept is needed only for its shape.
        inputs = [
            torch.zeros((), dtype=getattr(torch, dtype), device=device).expand(shape) if tensor is None else tensor
            for tensor, dtype, shape in zip(tensors, dtypes, sizes, strict=False)
        ]
        backward = getattr(torch.ops.opkiln, f"{self._operator.name}_backward")
        return [*backward([*tensors[len(inputs) :]], [*wanted], *self._operator.passed(inputs, scalars))]
