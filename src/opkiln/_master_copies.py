"""Steps whose float32 master copy follows what was written to its parameter. Wheels need this without torch.

An element of the copy is kept while it rounds to the parameter's, and takes the parameter's value otherwise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opkiln import _settings
from opkiln import lang as kl
from opkiln._dispatch.dispatcher import Dispatcher
from opkiln._errors import BuildError
from opkiln._interrupts import Action
from opkiln._language.definition import Definition, Variant
from opkiln._op import Op
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import Call


def has_master(update: Definition, variant: Variant) -> bool:
    parameters, present = update.signature.parameters, update.signature.present(variant.structure, "tensor")
    return parameters[0].mutable and any(parameters[n].name == "master" and parameters[n].mutable for n in present[2:])


@functools.cache
def refreshing(update: Definition) -> Op:
    """The update, after the copy's refresh, in the same pass over memory."""
    signature = update.signature

    @functools.wraps(update.function)
    def step(*args: Any, **kwargs: Any) -> Any:
        values = signature.bind(args, kwargs)
        param, master = values[0], values[signature.names.index("master")]
        if master is not None:
            master[...] = kl.where(kl.cast(master, like=param) == param, master, param)
        return update.function(*args, **kwargs)

    step.__name__ = step.__qualname__ = f"{update.name}_with_master"
    return Op(step, update.weights, update.standard)


class _KernelsOnly(Dispatcher):
    _has_announced = False

    def route(self, arguments: Arguments, values: Sequence[Any], takes_vendor: bool) -> Call:
        if not arguments.is_empty and isinstance(reason := self.router.kernel(arguments), str):
            raise BuildError(reason)
        return super().route(arguments, values, takes_vendor)

    def announce_once(self, message: str) -> None:
        if not self._has_announced:
            self._has_announced = True
            _settings.announce(message)


@functools.cache
def _dispatcher(update: Definition) -> _KernelsOnly:
    op = refreshing(update)
    return _KernelsOnly(op, op._definition, {})


class MasterSteps:
    """For one optimizer. `refresh(params, masters)` uses the framework's own ops, where no kernel does both jobs."""

    def __init__(self, update: Op, refresh: Callable[[Sequence[Any], Sequence[Any]], None]) -> None:
        self._update, self._refresh = update, refresh
        self._lacks_kernel = False

    def prepare(self, values: Sequence[Any], may_fuse: bool = True) -> list[Action]:
        """The work of a call with lists that has master copies, checked and built."""
        update, reason = self._update, None
        if may_fuse and not self._lacks_kernel and not update._replacements:
            try:
                return [_dispatcher(update._definition).prepare(values)]
            except BuildError as error:  # an older wheel holds only the update's own kernel
                reason = error
        prepared = update._dispatcher.prepare(values)
        if reason:
            self._lacks_kernel = True
            _dispatcher(update._definition).announce_once(
                f"{update.__name__} compares master weights with their parameters in a pass of its own, "
                f"which is slower: {reason}"
            )
        masters = values[update._definition.signature.names.index("master")]
        return [functools.partial(self._refresh, values[0], masters), prepared]
