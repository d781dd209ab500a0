"""The check that a kernel must pass on the user's device before it is trusted there."""

from collections.abc import Callable, Sequence
from typing import Any

from opkiln._adapters import Adapter
from opkiln._errors import DeviceError, OpkilnError
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import Call
from opkiln._selftest.cases import Case
from opkiln._selftest.memory import Memory
from opkiln._selftest.trial import Kernels, Trial

_CASES = (
    Case("tail", (3, 67), layout="offset", thorough=True),
    Case("many-rows", (211, 13), "rows"),
    Case("long-row", (1, 70_001), "rows", values="heavy-end", large=True),
    Case("aligned-16", (300, 16), "rows"),  # whole vectors, as in a real model, take other paths than ragged rows do
    Case("aligned-128", (67, 128), "rows"),
    Case("aligned-4096", (5, 4096), "rows", large=True),
    Case("long-aligned-row", (1, 40_960), "rows", values="heavy-end", large=True),
    Case("zeros", (6, 41), values="zeros", scalars="default"),
    Case("non-finite", (12, 37), values="non-finite", scalars="flipped"),
    Case("short-list", (70,), items=3),
)


def first_use_failure(
    arguments: Arguments,
    adapter: Adapter,
    plan: Callable[[Sequence[Any]], Call],
    prepare_list: Callable[[Sequence[Any]], Any],
) -> str | None:
    """None if the kernels for this call's variant and device agree with the reference; else what differed.

    They run on made-up tensors, which `adapter` makes. `plan` gives the kernel's Call for such values,
    and `prepare_list` makes a whole call with lists.
    """
    memory = Memory(adapter, arguments.device)
    trial = Trial(arguments.definition, arguments.variant, Kernels(arguments.device, plan, prepare_list), memory)
    for case in _CASES:
        try:
            trial.run(case)
        except DeviceError:
            raise  # perhaps one card's fault, or a passing one, and so no verdict on the kernel
        except OpkilnError as error:
            return f"in the {case.name} case ({trial.arguments}), {str(error).rstrip('.')}."
    if trial.unchecked:
        return f"no made-up arguments gave a finite value for {trial.unchecked[0]}, so it could not be checked."
    return None
