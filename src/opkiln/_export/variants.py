"""Which variants of an op an exported library holds. C cannot compile a missing one at its first call."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from opkiln._dtypes import KERNEL_FLOATS, KINDS
from opkiln._errors import ArgumentError, TraceError, suggest
from opkiln._language.definition import _STANDARD_PRECISIONS, Definition, Variant
from opkiln._language.signature import REQUIRED, Parameter, Structure


def _with_structure(definition: Definition, structure: Structure) -> Iterator[Variant]:
    signature = definition.signature
    weights = [*(definition._default_weights() if definition.weights is None else definition.weights)]
    # Optional state, such as a master copy, stays float32 beside 16-bit data, as the other state does.
    weights += [each.name for each in signature.parameters if each.optional and each.mutable]
    for standard in definition.standard or [{}]:
        choices = dict(standard)
        for position, choice in zip(signature.structural, structure, strict=True):
            parameter = signature.parameters[position]
            if parameter.role == "option":
                choices[parameter.name] = choice
            elif not choice:
                choices[parameter.name] = None
            elif choices.get(parameter.name) is None:
                choices[parameter.name] = True
        for precision in _STANDARD_PRECISIONS:
            yield definition._standard_variant(choices, weights, *precision)


def _traces(definition: Definition, structure: Structure) -> bool:
    try:
        definition.program(structure)
    except TraceError:  # the op refuses this mix of options
        return False
    return True


def usual(definition: Definition, dtypes: Sequence[str]) -> list[Variant]:
    """The standard variants, for every mix of options. With `dtypes`, only those whose data has one of them."""
    variants = list(definition.standard_variants)
    for variant in variants:
        definition.program(variant.structure)
    for structure in definition.signature.structures():
        if _traces(definition, structure):
            variants += _with_structure(definition, structure)

    def is_wanted(variant: Variant) -> bool:
        return not dtypes or next((each in dtypes for each in variant.dtypes if each in KERNEL_FLOATS), True)

    return list(filter(is_wanted, dict.fromkeys(variants)))


def _value(parameter: Parameter, word: str | None) -> Any:
    name = parameter.name
    if parameter.role == "option":
        if word is None and parameter.default is not REQUIRED:
            return parameter.default
        for choice in parameter.choices:
            if word in (repr(choice), str(choice)):
                return choice
        raise ArgumentError(f"{name!r} must be one of {', '.join(map(repr, parameter.choices))}.")
    if parameter.optional and word in (None, "None"):
        return None
    if parameter.role == "scalar":
        if word != ("given" if parameter.optional else None):
            raise ArgumentError(f"{name!r} is a run-time value. Leave it out, or if it is optional write {name}=given.")
        return True
    dtypes = [dtype for dtype, kind in KINDS.items() if kind == parameter.kind and dtype != "float64"]
    if word not in dtypes:
        raise ArgumentError(f"{name!r} needs one of these dtypes: {', '.join(dtypes)}.")
    return word


def parsed(definition: Definition, text: str) -> Variant:
    """The reverse of `Definition.describe`. Options may be left at their defaults."""
    signature = definition.signature
    pairs = (pair.partition("=") for pair in re.split(r",(?=\s*\w+\s*=)", text))
    words = {name.strip(): word.strip() for name, _, word in pairs}
    for name in words:
        if name not in signature.names:
            raise ArgumentError(f"it has no argument {name!r}. {suggest(name, signature.names)}")
    values = [_value(parameter, words.get(parameter.name)) for parameter in signature.parameters]
    structure = signature.structure(values)
    return Variant(structure, tuple(values[position] for position in signature.present(structure, "tensor")))
