"""A process's view of the stand-in devices. Importing this makes them usable."""

import ctypes
import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from opkiln.builders.npu import NPUOpBuilder, installation

from npu.stand_in import operators

BUILT = Path(os.environ["STAND_IN_CANN"])

_emulator = ctypes.CDLL("libruntime.so")
_emulator.okl_emulator_get.restype = ctypes.c_int64


def install_driver(folder):
    """In place of the files under /dev and /usr/local/Ascend/driver."""
    NPUOpBuilder.device_nodes = f"..{folder}/{Path(NPUOpBuilder.device_nodes).name}"
    installation.DRIVER_VERSION_FILE = str(Path(folder, "version.info"))


def counter(name):
    return _emulator.okl_emulator_get(name.encode(), ctypes.c_int64(0))


def set_counter(name, value):
    _emulator.okl_emulator_set(name.encode(), ctypes.c_int64(value))


@contextmanager
def watching():
    """Afterwards, how many kernels were launched, and which of the vendor's operators ran."""
    seen, launches, operators_before = SimpleNamespace(), counter("launches"), Counter(operators.ran)
    yield seen
    seen.launches, seen.operators = counter("launches") - launches, operators.ran - operators_before
