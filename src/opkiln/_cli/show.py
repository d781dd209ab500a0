"""`opkiln show`."""

from argparse import Namespace
from pathlib import PurePath

from opkiln._backend.builder import get_builder
from opkiln._named_ops import find_buildable
from opkiln._op import OpLike


def run(options: Namespace) -> None:
    found = find_buildable(options.op)
    files = (
        get_builder(found, options.backend, options.target).render() if isinstance(found, OpLike) else found.render()
    )
    for name, text in files.items():
        if options.all or not isinstance(found, OpLike) or PurePath(name).name.startswith("kernels"):
            print(f"/* ======== {name} ======== */\n{text}")
