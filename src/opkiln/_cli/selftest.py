"""`opkiln selftest`."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from opkiln import _registry, _selftest, _settings
from opkiln._backend.builder import OpBuilder, get_builder
from opkiln._named_ops import find_op
from opkiln._selftest.report import Report


def _show_progress(text: str) -> None:
    print(f"\r\033[K{text[:79]}", end="", file=sys.stderr, flush=True)


def _selftest_of(options: Namespace, progress: Callable[[str], None] | None = None) -> Report:
    return _selftest.run(
        {name: find_op(name) for name in options.ops} or None,
        options.backend,
        options.target,
        options.emulate,
        dtypes=options.dtype or (),
        cases=options.case or (),
        quick=options.quick,
        progress=progress,
    )


def _print(report: Any, options: Namespace) -> None:
    with contextlib.suppress(BrokenPipeError):  # `| head` must not turn a failure into a pass
        print(report.to_json() if options.json else report, flush=True)


def _check_nodes(options: Namespace, local_rank: int) -> int:
    """Only a wrong rank fails, so that the launcher too names it, and its node."""
    from opkiln._cluster import node_check

    def builders() -> list[OpBuilder]:
        ops = map(find_op, options.ops or _registry.names(_registry.OPS))
        return [get_builder(op, options.backend, options.target, emulate=options.emulate) for op in ops]

    with node_check.joined() as ranks:
        dtypes = options.dtype or ()
        report = node_check.run(ranks, local_rank, builders, dtypes, options.quick, lambda: _selftest_of(options))
        if ranks.own == 0:
            _print(report, options)
    return 0 if report.findings[ranks.own].passed else 1


def run(options: Namespace) -> int:
    if (local_rank := _settings.local_rank()) is not None:
        return _check_nodes(options, local_rank)
    on_terminal = sys.stderr.isatty()
    try:
        report = _selftest_of(options, _show_progress if on_terminal else None)
    finally:
        if on_terminal:
            _show_progress("")
    _print(report, options)
    return 0 if report.passed else 1
