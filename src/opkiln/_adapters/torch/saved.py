"""Defines the operators that a saved program's text mentions."""

import contextlib
import re
from importlib import import_module

from opkiln import _registry
from opkiln._adapters.torch import names, operators
from opkiln._dispatch.dispatcher import Dispatcher, by_token
from opkiln._errors import OpkilnError, UnknownNameError

# torch.export and TorchScript write ops.opkiln.NAME, and AOTInductor opkiln::NAME.
_MENTION = re.compile(rb"(?:ops\.opkiln\.|opkiln::)(\w+_[0-9a-f]{12}(?:_as_[tfibTFIB]+)?)(?:_backward)?\b")
_LOSS_MENTION = re.compile(rb"(?:ops\.opkiln\.|opkiln::)(linear_cross_entropy(?:_loop)?)\b")  # not made from a graph


def register_mentioned(text: bytes) -> list[str]:
    ops, losses = ({name.decode() for name in each.findall(text)} for each in (_MENTION, _LOSS_MENTION))
    if losses:
        import_module("opkiln.kernels.linear_loss_torch")  # which defines them
    for name in sorted(ops):
        if not _register(name):
            _import_catalogue()
            if not _register(name):
                raise UnknownNameError(_why_unknown(name))
    return sorted(ops | losses)


def _import_catalogue() -> None:
    for name in _registry.names(_registry.OPS):
        with contextlib.suppress(OpkilnError):  # the report tells of a broken plug-in
            _registry.catalogue_op(name)


def _namesakes(name: str) -> list[Dispatcher]:
    """The newest first."""
    return [each for each in reversed(list(by_token.values())) if names.stem_of(each) == names.parts(name)[0]]


def _register(name: str) -> bool:
    for dispatcher in _namesakes(name):
        former = dispatcher.definition.former
        if form := names.form_of(name, dispatcher, dispatcher.definition):
            operators.define(name, dispatcher, *form)
            return True
        if former and (form := names.form_of(name, dispatcher, former[0])):
            operators.define_former(name, dispatcher, *form, former[0])
            return True
    return False


def _why_unknown(name: str) -> str:
    start = f"register_operators: the program calls opkiln::{name}, but"
    if not (namesakes := _namesakes(name)):
        return f"{start} no op of that name is defined. Import the module that defines it first."
    return (
        f"{start} the op {namesakes[0].op.__name__} here differs from the one that was saved: in its maths, its "
        "arguments, its hand-written gradient or kernels, or the builder that loaded it. "
        "Define it as it was, or export the program again."
    )
