"""Float arguments that are given as tensors on the device.

Reading one on the host would wait for the device, and a captured graph would keep its old value. Such a call
goes to a specialised definition instead, whose kernel reads those arguments itself.
"""

from collections.abc import Sequence
from typing import Any

from opkiln._dtypes import KERNEL_FLOATS
from opkiln._language.signature import Signature
from opkiln._runtime.adapter import Adapter


def names_on(device: str, signature: Signature, adapter: Adapter, values: Sequence[Any]) -> frozenset[str]:
    """The float arguments whose value, or each entry of whose list, a kernel on that device can read."""

    def is_readable(value: Any) -> bool:
        if not adapter.owns(value) or adapter.device(value) != device:
            return False
        info = adapter.describe(value, "a scalar")
        return not info.sizes and info.dtype in KERNEL_FLOATS and not (info.needs_gradient or info.staged)

    return frozenset(
        parameter.name
        for parameter, value in zip(signature.parameters, values, strict=True)
        if parameter.role == "scalar" and parameter.kind == "float"
        if all(map(is_readable, value if isinstance(value, list | tuple) else [value]))
    )
