"""A call that runs as the chip vendor's own fused op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import Call, PlainCall

Named = Mapping[str, Any]


class VendorOp(NamedTuple):
    """A framework's fused op with the same meaning as one of ours. Each function gets our op's arguments, by name.

    `run` returns what our op would, and the framework differentiates it. `run_many` is for an op that only
    writes in place: it gets all the accepted items of a call with lists.
    """

    name: str
    accepts: Callable[[Named], bool]
    run: Callable[[Named], Any]
    run_many: Callable[[Sequence[Named]], None] | None = None


class VendorCall(PlainCall):
    def __init__(self, arguments: Arguments, vendor: VendorOp) -> None:
        super().__init__(arguments)
        self.vendor = vendor

    def run(self, arguments: Arguments, values: Sequence[Any]) -> Any:
        Call.mark_written(self, arguments.tensors(values))  # fused optimizers do not
        return self.vendor.run(arguments.named(values))


def run_together(items: Sequence[tuple[VendorCall, Sequence[Any]]]) -> list[list[Any]]:
    """The results of each item of a call with lists."""
    groups: dict[VendorOp, list[Named]] = {}
    results = []
    for call, values in items:
        returned = None
        if call.vendor.run_many:
            groups.setdefault(call.vendor, []).append(call.arguments.named(values))
        else:
            returned = call.vendor.run(call.arguments.named(values))
        results.append(list(returned) if isinstance(returned, tuple) else [returned])
    for vendor, group in groups.items():
        assert vendor.run_many
        vendor.run_many(group)
    return results
