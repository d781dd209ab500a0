"""`opkiln build`."""

from argparse import Namespace

from opkiln._backend.builder import get_builder
from opkiln._errors import ArgumentError
from opkiln._named_ops import find_buildable
from opkiln._op import OpLike


def run(options: Namespace) -> None:
    found = [find_buildable(name) for name in options.ops]
    if options.emulate and not all(isinstance(each, OpLike) for each in found):
        raise ArgumentError("hand-written sources cannot be built for an emulator. Leave out --emulate.")
    builders = [
        get_builder(each, options.backend, options.target, emulate=options.emulate)
        if isinstance(each, OpLike)
        else each._retargeted(options.backend, options.target)
        for each in found
    ]
    for builder in builders:
        print(builder.build(), flush=True)
