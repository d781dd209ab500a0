"""`opkiln wheel`."""

import os
from argparse import Namespace
from pathlib import Path

from opkiln import _registry
from opkiln._cli import find_buildable
from opkiln._errors import BuildError
from opkiln._wheel import kernels, selection
from opkiln._wheel.archive import Archive


def _ready(folder: Path) -> Path:
    """Found out before the build, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"the folder {folder} cannot be made: {error.strerror}. Give another to --out.") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise BuildError(f"the folder {folder} cannot be written. Give another to --out.")
    return folder


def run(options: Namespace) -> None:
    ops = [find_buildable(name) for name in options.ops or _registry.names(_registry.OPS)]
    targets = selection.shared_out(options.backend or ["cpu"], options.target or [])
    archive = Archive.new(options.name or "-".join(["opkiln-prebuilt", *sorted(targets)]))
    folder = _ready(options.out)
    archive.add(kernels.built(ops, targets, options.machine, all_needed=bool(options.ops)))
    print(archive.write(folder))
