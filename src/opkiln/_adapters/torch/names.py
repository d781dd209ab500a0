"""The names of operators. Saved programs hold them, so their recipe must not change.

A name is the op's, a digest of its graph and form of call, and then, unless the call has only the usual schemas,
a letter for each. The first release wrote no letters, so its unusual forms are found by trying them.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import combinations, islice

from opkiln._build.plan import key_of
from opkiln._dispatch.dispatcher import Dispatcher
from opkiln._errors import TraceError
from opkiln._language.definition import Definition
from opkiln._language.signature import Parameter, Signature, Structure

Schemas = tuple[str, ...]  # the type of each argument that is present

_SCALAR_SCHEMAS = {"float": "Scalar", "int": "SymInt", "bool": "bool"}
_LIST_SCHEMAS = {"float": "float[]", "int": "SymInt[]", "bool": "bool[]"}
_LETTERS = dict(
    zip(["Tensor", *_SCALAR_SCHEMAS.values(), "Tensor[]", *_LIST_SCHEMAS.values()], "tfibTFIB", strict=True)
)
_SCHEMAS = {letter: schema for schema, letter in _LETTERS.items()}
_MOST_TRIES = 100_000


def schema_of(parameter: Parameter, is_tensor: bool, is_list: bool) -> str:
    if is_tensor or parameter.role == "tensor":
        return "Tensor[]" if is_list else "Tensor"
    return (_LIST_SCHEMAS if is_list else _SCALAR_SCHEMAS)[parameter.kind]


def stem_of(dispatcher: Dispatcher) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", dispatcher.op.__name__).strip("_")
    return stem if stem[:1].isalpha() else f"op{stem}"


def _digest_of(dispatcher: Dispatcher, graph: str, structure: Structure, schemas: Schemas) -> str:
    kernels = map(str, dispatcher.replacements.values())
    return key_of(graph, dispatcher.definition.signature.names, structure, schemas, dispatcher.loaded_by, *kernels)[:12]


def operator_name(dispatcher: Dispatcher, structure: Structure, schemas: Schemas) -> str:
    definition = dispatcher.definition
    name = f"{stem_of(dispatcher)}_{_digest_of(dispatcher, definition.program(structure).digest, structure, schemas)}"
    if schemas == tuple(schema_of(each, False, False) for each in _passed(definition.signature, structure)):
        return name
    return f"{name}_as_{''.join(_LETTERS[schema] for schema in schemas)}"


def parts(name: str) -> tuple[str, str, str]:
    """Its stem, digest and letters."""
    [found] = re.findall(r"^(\w+)_([0-9a-f]{12})(?:_as_([tfibTFIB]+))?$", name)
    return found[0], found[1], found[2]


def form_of(name: str, dispatcher: Dispatcher, definition: Definition) -> tuple[Structure, Schemas] | None:
    """The call of that definition which has this name, if any has."""
    _, digest, letters = parts(name)
    graphs = {}
    for structure in definition.signature.structures():
        with contextlib.suppress(TraceError):
            graphs[structure] = definition.program(structure).digest
    forms = _forms(definition.signature, list(graphs), letters)
    return next((form for form in forms if _digest_of(dispatcher, graphs[form[0]], *form) == digest), None)


def _passed(signature: Signature, structure: Structure) -> list[Parameter]:
    positions = sorted(signature.present(structure, "tensor") + signature.present(structure, "scalar"))
    return [signature.parameters[position] for position in positions]


def _forms(signature: Signature, structures: Sequence[Structure], letters: str) -> Iterator[tuple[Structure, Schemas]]:
    """Those that a name with these letters may stand for, the likeliest first."""
    if letters:
        return ((structure, tuple(_SCHEMAS[letter] for letter in letters)) for structure in structures)
    every = (
        (structure, schemas)
        for changes in range(2 * len(signature.names) + 1)
        for structure in structures
        for schemas in _varied(_passed(signature, structure), changes)
    )
    return islice(every, _MOST_TRIES)


def _varied(parameters: Sequence[Parameter], changes: int) -> Iterator[Schemas]:
    """The schemas that are so many changes from a call with no list, or from one with a list for every tensor."""
    is_written = any(each.mutable for each in parameters)  # only then does an operator take lists
    switches = [(n, "tensor") for n, each in enumerate(parameters) if each.role == "scalar"]
    switches += [(n, "list") for n in range(len(parameters)) if is_written]
    for changed in combinations(switches, changes):
        for has_lists in (False, True) if is_written else (False,):
            yield tuple(
                schema_of(
                    each, (n, "tensor") in changed, ((n, "list") in changed) != (has_lists and each.role == "tensor")
                )
                for n, each in enumerate(parameters)
            )
