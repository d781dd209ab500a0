"""`opkiln.register_operators`: torch looks up a saved program's operators by name, so they must exist first."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import IO

from opkiln import _registry
from opkiln._dispatch.dispatcher import Dispatcher, by_token
from opkiln._errors import ArgumentError, OpkilnError, UnknownNameError

# torch.export and TorchScript write ops.opkiln.NAME, and AOTInductor opkiln::NAME.
_MENTION = re.compile(rb"(?:ops\.opkiln\.|opkiln::)(\w+_[0-9a-f]{12}(?:_as_[tfibTFIB]+)?)(?:_backward)?\b")
_LOSS_MENTION = re.compile(rb"(?:ops\.opkiln\.|opkiln::)(linear_cross_entropy(?:_loop)?)\b")  # not made from a graph
_GRAPH_SUFFIXES = (".json", ".py")


def register_operators(saved: str | os.PathLike[str] | IO[bytes]) -> list[str]:
    """Make the opkiln operators in a saved program known to torch, so that torch can load it. Returns their names.

    `saved` is the path or the open file of a torch.export program, an AOTInductor package or a traced module.
    Catalogue ops are found by themselves; import your own first. Nothing is built, and nothing in the file is run.
    """
    text = b"\n".join(_graphs(saved))
    names, losses = ({name.decode() for name in each.findall(text)} for each in (_MENTION, _LOSS_MENTION))
    if losses:
        import_module("opkiln.kernels.linear_loss_torch")
    for name in sorted(names):
        if not _register(name):
            _import_catalogue()
            if not _register(name):
                raise UnknownNameError(_why_unknown(name))
    return sorted(names | losses)


def _graphs(saved: str | os.PathLike[str] | IO[bytes]) -> Iterator[bytes]:
    """The members of the archive that hold code, and none of the weights."""
    with contextlib.ExitStack() as stack:
        if isinstance(saved, str | os.PathLike):
            file: IO[bytes] = stack.enter_context(Path(saved).open("rb"))
        elif hasattr(saved, "seek"):
            file = saved
            stack.callback(file.seek, file.tell())  # torch reads it next
        else:
            raise ArgumentError(
                f"register_operators: 'saved' is a {type(saved).__name__}, but must be a saved program's path or file."
            )
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = [name for name in archive.namelist() if name.endswith(_GRAPH_SUFFIXES)]
            if not members:
                raise zipfile.BadZipFile("it holds no graph")
            yield from map(archive.read, members)
        except zipfile.BadZipFile as error:
            raise ArgumentError(
                f"register_operators: {saved} cannot be read ({error}). "
                "Give it what torch.export.save, aoti_compile_and_package or torch.jit.save wrote."
            ) from None


def _import_catalogue() -> None:
    for name in _registry.names(_registry.OPS):
        with contextlib.suppress(OpkilnError):  # the report tells of a broken plug-in
            _registry.catalogue_op(name)


def _namesakes(name: str) -> list[Dispatcher]:
    """The newest first."""
    from opkiln._adapters.torch import names

    return [each for each in reversed(list(by_token.values())) if names.stem_of(each) == names.parts(name)[0]]


def _register(name: str) -> bool:
    from opkiln._adapters.torch import names, operators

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
