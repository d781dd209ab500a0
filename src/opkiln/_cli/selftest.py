"""`opkiln selftest`."""

import contextlib
import sys
from argparse import Namespace

from opkiln import _selftest
from opkiln._cli import find_op


def _show_progress(text: str) -> None:
    print(f"\r\033[K{text[:79]}", end="", file=sys.stderr, flush=True)


def run(options: Namespace) -> int:
    on_terminal = sys.stderr.isatty()
    try:
        report = _selftest.run(
            {name: find_op(name) for name in options.ops} or None,
            options.backend,
            options.target,
            options.emulate,
            dtypes=options.dtype or (),
            cases=options.case or (),
            quick=options.quick,
            progress=_show_progress if on_terminal else None,
        )
    finally:
        if on_terminal:
            _show_progress("")
    with contextlib.suppress(BrokenPipeError):  # `| head` must not turn a failure into a pass
        print(report.to_json() if options.json else report)
    return 0 if report.passed else 1
