"""Which variants of an op an exported library holds. C cannot compile a missing one at its first call."""

import re
from collections.abc import Sequence
from typing import Any

from opkiln._dtypes import KERNEL_FLOATS, KINDS
from opkiln._errors import ArgumentError, UnknownNameError, suggest
from opkiln._language.definition import Definition, Variant
from opkiln._language.signature import REQUIRED, Parameter
from opkiln._op import Op
from opkiln._wheel.variants import with_every_option


def chosen(ops: Sequence[Op], dtypes: Sequence[str], extra: Sequence[str]) -> dict[Op, list[Variant]]:
    """`extra` are the texts of --variant."""
    variants = {op: usual(op._definition, dtypes) for op in ops}
    by_name = {op.__name__: op for op in ops}
    for text in extra:
        name, _, words = (part.strip() for part in text.partition(":"))
        if name not in by_name or not words:
            advice = suggest(name, by_name)
            raise UnknownNameError(f"--variant {text!r} must be 'OP: x=DTYPE, ...', for an exported OP. {advice}")
        try:
            variant = parsed(by_name[name]._definition, words)
        except ArgumentError as error:
            raise ArgumentError(f"--variant {text!r}: {error}") from None
        if variant not in variants[by_name[name]]:
            variants[by_name[name]].append(variant)
    for op, found in variants.items():
        if not found:
            raise ArgumentError(f"{op.__name__} has no standard variant for {', '.join(dtypes)}. Name a --variant.")
    return variants


def usual(definition: Definition, dtypes: Sequence[str]) -> list[Variant]:
    """With `dtypes`, only those whose data has one of them."""

    def is_wanted(variant: Variant) -> bool:
        return not dtypes or next((each in dtypes for each in variant.dtypes if each in KERNEL_FLOATS), True)

    return list(filter(is_wanted, with_every_option(definition)))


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
