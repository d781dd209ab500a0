"""The release's toy chip, with a header that has every call of its own."""

from pathlib import Path

from opkiln_toy import SCRATCHPAD_BYTES, ToyOpBuilder

import opkiln
from opkiln import lang as kl
from opkiln.backend import Emulator, TileFamily


class BareOpBuilder(ToyOpBuilder):
    backend = "bare"

    def family(self):
        size = SCRATCHPAD_BYTES[self.target]
        macros = (("TOY_SCRATCHPAD_BYTES", size),)
        return TileFamily(header=Path(__file__).with_name("bare.h"), suffix=".cpp", memory_bytes=size, macros=macros)

    def emulator(self):
        toy = super().emulator()
        return Emulator(toy.folder, toy.cores, flags=("-fwrapv",))


@opkiln.op(standard=[{"x": kl.float32, "index": kl.int32}])
def other_functions(x: kl.Tensor, index: kl.IntTensor):
    """What the release's language has, and its catalogue does not use."""
    size = kl.abs(x) + 1
    smooth = kl.sin(x) + kl.cos(x) + kl.expm1(-size) + kl.log1p(size) + size**x
    whole = kl.floor(x) + ((index & 7 | 8) << 2) + kl.maximum(index, kl.columns(x))
    return smooth, whole + kl.amin(x), kl.amax(x, axis=None)
