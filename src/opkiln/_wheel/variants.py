"""Which variants of an op a wheel holds: the standard precisions, with every choice of its options."""

from collections.abc import Iterator, Mapping
from typing import Any

from opkiln import _settings
from opkiln._errors import TraceError
from opkiln._language.definition import _STANDARD_PRECISIONS, Definition, Variant
from opkiln._language.signature import Structure

_MOST_STRUCTURES = 32


def packed_variants(definition: Definition) -> list[Variant]:
    structures = [each for each in definition.signature.structures() if _traces(definition, each)]
    if len(structures) > _MOST_STRUCTURES:
        _settings.announce(
            f"the options of {definition.name} have {len(structures)} combinations, so only its standard variants "
            "are prebuilt. List those that matter in @opkiln.op(standard=...)."
        )
        structures = []
    others = [
        variant
        for structure in structures
        for declared in definition.standard or [{}]
        for variant in _precisions(definition, structure, declared)
    ]
    return list(dict.fromkeys([*definition.standard_variants, *others]))


def _traces(definition: Definition, structure: Structure) -> bool:
    try:
        definition.program(structure)
    except TraceError:  # the op refuses this combination
        return False
    return True


def _precisions(definition: Definition, structure: Structure, declared: Mapping[str, Any]) -> Iterator[Variant]:
    signature = definition.signature
    choices = dict(declared)
    weights = list(definition._default_weights() if definition.weights is None else definition.weights)
    for position, choice in zip(signature.structural, structure, strict=True):
        parameter = signature.parameters[position]
        if parameter.role == "option":
            choices[parameter.name] = choice
        else:
            choices[parameter.name] = (choices.get(parameter.name) or True) if choice else None
        if parameter.mutable and parameter.default is None:  # further state, such as AMSGrad's
            weights.append(parameter.name)
    for data, weight in _STANDARD_PRECISIONS:
        # To an optimizer, `master` is the float32 copy of a 16-bit parameter.
        if data != weight or not ("master" in weights and choices.get("master")):
            yield definition._standard_variant(choices, weights, data, weight)
