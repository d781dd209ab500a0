"""From ops, backends and targets to the plan of each library that a wheel will hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opkiln import _registry, _settings
from opkiln._build.plan import BuildPlan, Recipe
from opkiln._builder import NotImplementedBuilder, OpBuilder, builder_for
from opkiln._errors import BuildError, CannotBuildError, OpNotImplementedError, UnknownNameError
from opkiln._lowering.library import lower
from opkiln._op import Op, OpLike
from opkiln._sum_of_squares import sum_of_squares
from opkiln._wheel.variants import packed_variants


class Planned(NamedTuple):
    op: str
    recipe: Recipe
    variants: dict[str, str]  # each one's graph digest, by its description
    plan: BuildPlan


def _builder_class(backend: str) -> Any:
    if (found := _registry.load(_registry.BACKENDS, backend)) is None:
        raise UnknownNameError(f"no {backend} backend is installed.")
    return found


def _target(backend: str, name: str) -> str:
    builder: OpBuilder = _builder_class(backend)(sum_of_squares, name)
    return builder.target


def shared_out(backends: Sequence[str], targets: Sequence[str]) -> dict[str, list[str]]:
    """Each target goes to the first of the backends that knows it."""
    chosen: dict[str, list[str]] = {_registry.backend_name(backend): [] for backend in backends}
    for target in targets:
        refusals = []
        for backend, own in chosen.items():
            try:
                own.append(_target(backend, target))
                break
            except UnknownNameError as error:
                refusals.append(str(error))
        else:
            raise UnknownNameError(" ".join(refusals))
    return chosen


def _targets(backend: str, named: Sequence[str], machine: str) -> list[str]:
    names = named or _builder_class(backend)._wheel_targets(machine)
    if not names:
        example = getattr(_builder_class(backend), "example_target", "its chip's name")
        raise CannotBuildError(f"a wheel for {backend} needs a target. Name one, such as {example}.")
    return list(dict.fromkeys(_target(backend, name) for name in names))


def _with_helpers(ops: Sequence[OpLike]) -> list[Op]:
    inner = [op for each in ops for op in each._ops]
    can_clip = any("grad_scale" in op._definition.signature.names for op in inner)
    return list(dict.fromkeys(inner + [sum_of_squares] * can_clip))


def planned(
    ops: Sequence[OpLike], targets: Mapping[str, Sequence[str]], machine: str, all_needed: bool
) -> list[Planned]:
    """Unless `all_needed`, an op that a backend lacks is left out, with a line that says so."""
    places = [(backend, target) for backend, named in targets.items() for target in _targets(backend, named, machine)]
    libraries: list[Planned] = []
    served: dict[tuple[str, str], OpBuilder] = {}
    for op in _with_helpers(ops):
        definition, builders = op._definition, list(_builders(op, places, all_needed))
        variants = packed_variants(definition)
        digests = {definition.describe(each): definition.program(each.structure).digest for each in variants}
        source = lower(definition, variants)
        for builder in builders:
            served[builder.backend, builder.target] = builder
            libraries.append(Planned(definition.name, builder._recipe(op), digests, builder._plan(source)))
    if missing := [f"{backend} ({target})" for backend, target in places if (backend, target) not in served]:
        raise BuildError(f"none of the ops has a kernel for {missing[0]}. Leave that out.")
    for builder in served.values():
        for recipe in builder._support_recipes():
            assert recipe.wanted
            digests = {name: digest for digest, name in recipe.wanted.contents}
            libraries.append(Planned(recipe.wanted.op, recipe, digests, recipe.plan()))
    return libraries


def _builders(op: Op, places: Sequence[tuple[str, str]], needed: bool) -> Iterator[OpBuilder]:
    for backend, target in places:
        builder = builder_for(op, backend, target)
        if not isinstance(builder, NotImplementedBuilder):
            yield builder
        elif needed:
            raise OpNotImplementedError(builder.reason)
        else:
            _settings.announce(f"{op.__name__} is left out for {backend} ({target}): {builder._why}.")
