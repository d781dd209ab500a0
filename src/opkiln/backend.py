"""All that a backend for a new chip needs. docs/backends.md is the guide."""

from opkiln._backend.device_builder import DeviceOpBuilder
from opkiln._backend.emulation import Emulator, shipped_emulator
from opkiln._build.toolchains import Toolchain, program_output
from opkiln._errors import CannotBuildError
from opkiln._families.simt import SimtFamily
from opkiln._families.tile import TileFamily
from opkiln._runtime.vendor import VendorOp
from opkiln._settings import setting

__all__ = [
    "CannotBuildError",
    "DeviceOpBuilder",
    "Emulator",
    "SimtFamily",
    "TileFamily",
    "Toolchain",
    "VendorOp",
    "program_output",
    "setting",
    "shipped_emulator",
]
