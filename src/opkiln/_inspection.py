"""`reference` and `explain`: what an op would compute, and how."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from opkiln import _settings
from opkiln._build import cache
from opkiln._build.obtain import look_up
from opkiln._errors import CannotBuildError, DataError, OpNotImplementedError
from opkiln._op import Composite, Op, intercepted
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import PlainCall


def reference(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dispatcher, definition = op._dispatcher, op._definition
    values = dispatcher.bound(args, kwargs)
    try:
        items = [
            PlainCall(arguments, reference=True).forward(arguments.tensors(item), arguments.scalars(item), False)
            for arguments, item in dispatcher.checked(values)
        ]
    except DataError as error:
        raise dispatcher.named(error) from None
    program = definition.program(definition.signature.structure(values))
    count = len(program.results) + len(program.updates)
    outputs = [[item[n] for item in items] for n in range(count)] if dispatcher.zipped(values) else items[0]
    return tuple(outputs) if program.returns_tuple or count > 1 else outputs[0]


def _route(op: Op, arguments: Arguments, values: Sequence[Any]) -> str:
    if arguments.is_empty:
        return "nothing to launch, as the tensors are empty."
    if arguments.device == "meta":
        return "shapes only, as the tensors are on the meta device."
    if replacement := op._dispatcher.router.hand_written(arguments):
        return f"{replacement}{', with the generated backward pass' * arguments.needs_gradient}."
    vendor, comes_first = op._dispatcher.router.vendor_for(arguments) or (None, False)
    if vendor and not vendor.accepts(dict(zip(op._definition.signature.names, values, strict=True))):
        vendor = None
    if vendor and comes_first:
        return f"the vendor's {vendor.name}, which comes first unless OPKILN_PREFER_GENERATED=1 is set."
    try:
        return _kernel(op, arguments)
    except (CannotBuildError, OpNotImplementedError) as error:
        return f"the vendor's {vendor.name}, because {error}" if vendor else _fallback(str(error))


def _kernel(op: Op, arguments: Arguments) -> str:
    builder = op._dispatcher.router.builder(arguments)
    if isinstance(builder, str):
        raise CannotBuildError(builder)
    builder._check_runnable()
    kernel = f"a fused {builder.backend} kernel ({builder.target})"
    if replacement := op._dispatcher.router.replacement(arguments.device):
        kernel = f"{replacement} declines this call, so {kernel}"
    if not builder.run_on_hardware:
        kernel += " that must pass a check at its first use"
    if library := builder._loaded(op, arguments.variant):
        return f"{kernel}, loaded from {library.entry.library}"
    found = look_up(builder._recipe(op, arguments.variant))
    if isinstance(found, cache.Entry):
        return f"{kernel}, {f'prebuilt in {found.wheel}:' if found.wheel else 'cached in'} {found.library}"
    standard = arguments.variant in op._definition.standard_variants
    return f"{kernel}, which the call will compile{'' if standard else ', as this is not a standard variant'}."


def _fallback(reason: str) -> str:
    if _settings.fallback_allowed():
        return f"the fallback to plain framework ops, because {reason}"
    return f"an error, as OPKILN_FALLBACK=0 forbids the fallback, and {reason}"


def explain(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    routes: dict[Any, str] = {}
    counts: Counter[str] = Counter()
    for arguments, values in op._dispatcher.checked(op._dispatcher.bound(args, kwargs)):
        key = (
            arguments.variant,
            arguments.device,
            arguments.is_empty,
            op._dispatcher.router.vendor_for(arguments) and id(values),  # it may take some items only
            op._dispatcher.router.hand_written(arguments),
            *(i.plain_only for i in arguments.infos),
        )
        if key not in routes:
            routes[key] = (
                f"{op.__name__}({op._definition.describe(arguments.variant)}): {_route(op, arguments, values)}"
            )
        counts[routes[key]] += 1
    lines = [line if counts.total() == 1 else f"{count} x {line}" for line, count in counts.items()]
    return "\n".join(lines) or f"{op.__name__}: nothing to launch, as the lists are empty."


def explain_composite(composite: Composite, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    lines = []

    def note(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lines.append(explain(op, args, kwargs))
        # The function needs results of the right dtypes to go on with.
        items = []
        for arguments, values in op._dispatcher.checked(op._dispatcher.bound(args, kwargs)):
            tensors = list(arguments.tensors(values))
            for position in arguments.program.updates:
                tensors[position] = arguments.adapter.copy(tensors[position])
            items.append(arguments.returned(PlainCall(arguments).forward(tensors, arguments.scalars(values), False)))
        if not op._dispatcher.zipped(op._dispatcher.bound(args, kwargs)):
            return items[0]
        return tuple(map(list, zip(*items, strict=True))) if items and isinstance(items[0], tuple) else items

    intercepted(note, composite, *args, **kwargs)
    return "\n".join(dict.fromkeys(lines))
