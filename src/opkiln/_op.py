"""`opkiln.op` and `opkiln.composite`, and the callables that they make."""

from __future__ import annotations

import functools
import inspect
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, overload

from opkiln._dispatch.dispatcher import Dispatcher
from opkiln._errors import TraceError, composites
from opkiln._graph.mends import Mend
from opkiln._language.definition import Defined, Definition

if TYPE_CHECKING:
    from opkiln._backend.builder import OpBuilder
    from opkiln._dispatch.hand_written import Replacement

Interceptor = Callable[["Op", tuple[Any, ...], dict[str, Any]], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any] | None)

_interceptor: ContextVar[Interceptor | None] = ContextVar("opkiln_interceptor", default=None)
# How torch.compile traces a call. torch's adapter supplies it.
_compiled: dict[str, Callable[..., Any]] = {}


def _load_torch_adapter() -> bool:
    from opkiln import _registry

    _compiled["call"] = _registry.own_adapter("torch")._compiled_call()
    return True


_load_torch_adapter._dynamo_marked_constant = True  # type: ignore[attr-defined]  # so it is run, and not traced


def _call_compiled(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _load_torch_adapter() and _compiled["call"](dispatcher, dispatcher.definition.signature.bind(args, kwargs))


def intercepted(interceptor: Interceptor | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, with each op call inside it going to `interceptor` instead."""
    token = _interceptor.set(interceptor)
    try:
        return function(*args, **kwargs)
    finally:
        _interceptor.reset(token)


class _NotRewritten:
    """What paddle.jit.not_to_static attaches, without importing Paddle. Its source rewriter then leaves ops alone."""

    def need_transform(self, mode: Any) -> bool:
        return bool(mode.name != "AST")

    def need_capture_control_flow(self) -> bool:
        return False


class _Callable:
    """An op, a composite, or either as a builder loaded it."""

    __name__: str
    __parse_method__ = "_parsed_by_mindspore"  # names the method that MindSpore's compiler reads in place of __call__
    ___jit_transform_options___ = _NotRewritten()

    @property
    def _parsed_by_mindspore(self) -> Any:
        if "mindspore" not in sys.modules:  # as when `inspect.getmembers` asks
            return None
        from opkiln import _registry

        function = self._function if isinstance(self, Composite) else None
        return _registry.own_adapter("mindspore")._parsed_method(self, function)

    def __deepcopy__(self, memo: object) -> _Callable:
        return self


class _Loaded(_Callable):
    """Each op inside it goes to a dispatcher whose every call takes the builder's kernel."""

    def __init__(self, op: OpLike, builder: OpBuilder) -> None:
        functools.update_wrapper(self, op, updated=())
        self._op, self._builder = op, builder
        self._dispatchers: dict[Definition, Dispatcher] = {}  # an op's definition changes when it gets a gradient
        made = [*map(self._dispatcher_of, op._ops)]  # now, as a saved program may name them before any call
        self._only = made[0] if isinstance(op, Op) else None

    def _dispatcher_of(self, op: Op) -> Dispatcher:
        if op._definition not in self._dispatchers:
            self._dispatchers[op._definition] = Dispatcher(op, op._definition, {}, self._builder)
        return self._dispatchers[op._definition]

    def _through_builder(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._dispatcher_of(op).call(args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        torch, only, call = sys.modules.get("torch"), self._only, intercepted
        is_compiling = torch is not None and torch.compiler.is_dynamo_compiling()
        if only is not None and only.definition is self._op._ops[0]._definition:
            return _call_compiled(only, args, kwargs) if is_compiling else only.call(args, kwargs)
        if torch is not None and is_compiling:
            call = torch.compiler.disable(intercepted)  # traced, a composite's ops would know nothing of the builder
        return call(self._through_builder, self._op, *args, **kwargs)


class OpLike(_Callable, Defined):
    """What an op and a composite of ops have in common."""

    __qualname__: str
    _ops: tuple[Op, ...]

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """Evaluate in float64, with no kernel. Nothing is assigned: new InOut values follow the results."""
        from opkiln._dispatch.inspection import reference

        return intercepted(lambda op, *given: reference(op._dispatcher, *given), self, *args, **kwargs)

    @abstractmethod
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Which route this call takes, and why. It builds no kernel and assigns nothing."""

    @property
    def _definitions(self) -> list[Definition]:
        return [op._definition for op in self._ops]

    def _pinned(self, builder: OpBuilder) -> Callable[..., Any]:
        return _Loaded(self, builder)

    def __repr__(self) -> str:
        return f"<opkiln op {self.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if getattr(sys.modules.get(self.__module__), self.__qualname__, None) is self:
            return str(self.__qualname__)
        return self._by_value()

    @abstractmethod
    def _by_value(self) -> tuple[Any, ...]: ...


class Op(OpLike):
    """A fused op. Make one with `@opkiln.op`."""

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Sequence[str] | None = None,
        standard: Sequence[Mapping[str, Any]] | None = None,
        gradient: Callable[..., Any] | None = None,
    ) -> None:
        if not hasattr(function, "__code__"):
            raise TraceError(f"@opkiln.op needs a Python function, not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self._ops = (self,)
        self._replacements: dict[str, Replacement] = {}
        self._define(Definition(function, gradient, weights, standard))

    def _define(self, definition: Definition) -> None:
        self._definition = definition
        self._dispatcher = Dispatcher(self, definition, self._replacements)

    def _supersedes(self, function: Callable[..., Any], revision: int, fault: str) -> None:
        """Libraries before that revision have this function's kernels, which serve where none can be built."""
        now = self._definition
        now.former = Definition(function, None, now.weights, now.standard), Mend(revision, fault)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return _call_compiled(self._dispatcher, args, kwargs)
        interceptor = _interceptor.get()
        if interceptor is not None:
            return intercepted(None, interceptor, self, args, kwargs)
        return self._dispatcher.call(args, kwargs)

    def gradient(self, function: _Function) -> _Function:
        """Decorates a hand-written gradient, which replaces the derived one.

        It takes the result's cotangent, the result, and then by name any of the op's arguments. It
        returns a value, or None, for each floating-point tensor argument.
        """
        old = self._definition
        self._define(Definition(old.function, function, old.weights, old.standard))
        return function

    def kernel(self, backend: str, *, when: Callable[..., Any] | None = None) -> Callable[[_Kernel], _Kernel]:
        """Decorates a hand-written kernel, which replaces the generated one on a backend. None brings that back.

        It takes, by name, any of the op's arguments, `out` (the results, to fill) and `stream`. Its tensors are
        contiguous. `when` takes tensors (their `shape` and `dtype`) and compile-time arguments by name, and says
        which calls the kernel is for.
        """
        from opkiln._dispatch.hand_written import Replacement
        from opkiln._registry import backend_name

        name = backend_name(backend)

        def register(function: _Kernel) -> _Kernel:
            if function is None:
                self._replacements.pop(name, None)
            else:
                self._replacements[name] = Replacement(self._definition.signature, name, function, when)
            self._dispatcher.table.entries.clear()
            return function

        return register

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        from opkiln._dispatch.inspection import explain

        return explain(self._dispatcher, args, kwargs)

    def _by_value(self) -> tuple[Any, ...]:
        definition = self._definition
        return Op, (definition.function, definition.weights, definition.standard, definition.gradient)


class Composite(OpLike):
    """A plain function around ops, which builders, `reference`, `explain` and `check` see through."""

    def __init__(self, function: Callable[..., Any], ops: Sequence[OpLike]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._ops = tuple(dict.fromkeys(inner for each in ops for inner in each._ops))
        if (code := getattr(inspect.unwrap(function), "__code__", None)) and hasattr(self, "__name__"):
            composites[code.co_filename, code.co_name] = self.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        from opkiln._dispatch.inspection import on_copies

        lines = []

        def note(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            lines.append(op.explain(*args, **kwargs))
            return on_copies(op._dispatcher, args, kwargs)

        intercepted(note, self, *args, **kwargs)
        return "\n".join(dict.fromkeys(lines))

    def _by_value(self) -> tuple[Any, ...]:
        return Composite, (self._function, self._ops)


@overload
def op(function: Callable[..., Any], /) -> Op: ...


@overload
def op(
    *, weights: Sequence[str] | None = None, standard: Sequence[Mapping[str, Any]] | None = None
) -> Callable[[Callable[..., Any]], Op]: ...


def op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    weights: Sequence[str] | None = None,
    standard: Sequence[Mapping[str, Any]] | None = None,
) -> Any:
    """Turn a function in the op language into a fused op.

    The options choose the standard variants, which are built together. `weights` names the arguments
    that may stay float32 beside 16-bit data. Each mapping in `standard` gives a value to some
    compile-time arguments, or a dtype (or None, for absent) to some tensors.
    """
    if function is None:
        return lambda function: Op(function, weights, standard)
    return Op(function, weights, standard)


def composite(*ops: OpLike) -> Callable[[Callable[..., Any]], Composite]:
    """Decorates a function that calls these ops, with whatever reshaping or checking they need."""
    if not ops or not all(isinstance(each, OpLike) for each in ops):
        raise TraceError("opkiln.composite takes the ops that its function calls: @opkiln.composite(my_op).")
    return lambda function: Composite(function, ops)
