"""`opkiln show`."""

from argparse import Namespace
from pathlib import PurePath

from opkiln._builder import get_builder
from opkiln._cli import find_op


def run(options: Namespace) -> None:
    files = get_builder(find_op(options.op), options.backend, options.target).render()
    for name, text in files.items():
        if options.all or PurePath(name).name.startswith("kernels"):
            print(f"/* ======== {name} ======== */\n{text}")
