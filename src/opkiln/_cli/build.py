"""`opkiln build`."""

from argparse import Namespace

from opkiln._builder import get_builder
from opkiln._cli import find_op


def run(options: Namespace) -> None:
    builders = [
        get_builder(find_op(name), options.backend, options.target, emulate=options.emulate) for name in options.ops
    ]
    for builder in builders:
        print(builder.build(), flush=True)
