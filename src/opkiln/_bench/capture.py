"""Checks that an op can be recorded in a graph."""

import torch

from opkiln._bench import Workload, directions, tensors
from opkiln._bench.cases import Case
from opkiln._bench.devices import Device
from opkiln._errors import CheckError
from opkiln._op import OpLike


def check_capture(op: OpLike, case: Case, device: Device) -> None:
    """A replay on new data must give the bits that a call gives. A kernel on the wrong stream is not replayed."""
    with device.kernels_of(op):
        for backward in directions(op, case):
            work = Workload(op, case, backward)
            inputs, run = [each.detach() for each in tensors(work.args)], work.of(op)
            new_data = [each * 0.75 if each.is_floating_point() else each.clone() for each in inputs]
            replay, recorded = device.recorded(run)

            torch._foreach_copy_(inputs, new_data)
            replay()
            replayed = [each.clone() for each in tensors(recorded) + inputs]
            torch._foreach_copy_(inputs, new_data)
            called = tensors(run()) + inputs
            try:
                torch.testing.assert_close(replayed, called, rtol=0, atol=0, equal_nan=True)
            except AssertionError as error:
                direction = "backward" if backward else "forward"
                raise CheckError(f"{case.name}, {direction}: a graph's replay differs from a call. {error}") from None
