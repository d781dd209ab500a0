"""`opkiln wheel`."""

from argparse import Namespace

from opkiln import _registry
from opkiln._build import output
from opkiln._named_ops import find_buildable
from opkiln._wheel import kernels, selection
from opkiln._wheel.archive import Archive


def run(options: Namespace) -> None:
    ops = [find_buildable(name) for name in options.ops or _registry.names(_registry.OPS)]
    targets = selection.shared_out(options.backend or ["cpu"], options.target or [])
    archive = Archive.new(options.name or "-".join(["opkiln-prebuilt", *sorted(targets)]))
    output.check(options.out)
    archive.add(kernels.built(ops, targets, options.machine, all_needed=bool(options.ops)))
    print(archive.write(options.out))
