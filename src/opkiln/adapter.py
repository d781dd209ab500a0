"""All that an adapter for another framework needs. docs/adapters.md is the guide."""

from opkiln._adapters import Adapter, Device, TensorInfo, adapter_for
from opkiln._graph.plain_ops import PlainOps
from opkiln._runtime.recording import Recording
from opkiln._runtime.staging import Shim, Stage

__all__ = ["Adapter", "Device", "PlainOps", "Recording", "Shim", "Stage", "TensorInfo", "adapter_for"]
