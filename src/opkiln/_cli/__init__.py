"""The `opkiln` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln import _registry
from opkiln._dtypes import KERNEL_FLOATS
from opkiln._errors import OpkilnError, UnknownNameError
from opkiln._op import OpLike
from opkiln._version import VERSION

if TYPE_CHECKING:
    from opkiln._sources.builder import SourceBuilder

_OP_HELP = "a catalogue name, such as rms_norm, or module:function"
_TARGET_HELP = (
    "a chip, such as Ascend910B1, or for cpu: x86-64, avx2, avx512 or neon (default: the best that this machine has)"
)


def find_op(name: str) -> OpLike:
    op = find_buildable(name)
    if not isinstance(op, OpLike):
        raise UnknownNameError(f"{name} is a SourceBuilder, and this command needs an op's definition.")
    return op


def find_buildable(name: str) -> "OpLike | SourceBuilder":
    module, colon, attribute = name.partition(":")
    if not colon:
        op = _registry.load(_registry.OPS, name) or _registry.load(_registry.SOURCES, name)
        op = op or _registry.catalogue_op(name)
    else:
        if str(Path.cwd()) not in sys.path:  # as `python -m` has it
            sys.path.insert(0, str(Path.cwd()))
        try:
            op = getattr(import_module(module), attribute)
        except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
            if isinstance(error, OpkilnError):
                raise
            raise UnknownNameError(f"{name} cannot be imported: {error}. An op is {_OP_HELP}.") from None
    if isinstance(op, OpLike):
        return op
    from opkiln._sources.builder import as_builder

    if (builder := as_builder(op)) is None:
        raise UnknownNameError(f"{name} is not an op. Decorate the function with @opkiln.op, or name a SourceBuilder.")
    return builder


def _shape(text: str) -> tuple[int, int]:
    rows, _, width = text.lower().partition("x")
    if not (rows.isdecimal() and width.isdecimal() and int(rows) and int(width)):
        raise argparse.ArgumentTypeError(f"{text!r} is not ROWSxWIDTH, such as 512x2048")
    return int(rows), int(width)


def _days(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of days")
    return float(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, above 0 and up to a day")
    return float(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="opkiln", description="Build, inspect, check and time fused ops.")
    top.add_argument("--version", action="version", version=f"opkiln {VERSION}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    report = command("report", "Show which ops are built or can be, and with what.")
    report.add_argument("--backend", metavar="B", help="for the op table, --require and --verify (default: the usual)")
    report.add_argument("--require", metavar="OP", action="append", help="exit with 1 unless this op is compatible")
    report.add_argument("--verify", action="store_true", help="build, load and check the required ops, or else all")
    report.add_argument("--json", action="store_true", help="print the report as JSON")
    report.add_argument("--refresh", action="store_true", help="try every compiler again")
    report.add_argument("--timeout", type=_seconds, default=60, metavar="S", help="for each probe (default: 60)")
    for flag, hidden in (("hide_operator_status", "the op tables"), ("hide_errors_and_warnings", "reasons and fixes")):
        report.add_argument(f"--{flag}", f"--{flag.replace('_', '-')}", action="store_true", help=f"leave out {hidden}")
    build = command("build", "Build ops into the cache, and print each library's path.")
    build.add_argument("ops", nargs="+", metavar="OP", help=_OP_HELP)
    show = command("show", "Print an op's generated source. Needs no compiler.")
    show.add_argument("op", metavar="OP", help=_OP_HELP)
    show.add_argument("--all", action="store_true", help="include the headers and the driver, which all ops share")
    selftest = command("selftest", "Check a backend's kernels against the float64 reference.")
    selftest.add_argument("ops", nargs="*", metavar="OP", help=f"{_OP_HELP} (default: the whole catalogue)")
    for each in (build, show, selftest):
        each.add_argument("--backend", metavar="B", help="default: this machine's")
        each.add_argument("--target", metavar="T", help=_TARGET_HELP)
    build.add_argument("--emulate", action="store_true", help="build for the backend's emulator, which runs on the CPU")
    selftest.add_argument("--emulate", action="store_true", help="run in the backend's emulator, with no device")
    selftest.add_argument("--dtype", choices=KERNEL_FLOATS, action="append", help="default: all")
    selftest.add_argument("--case", metavar="NAME", action="append", help="run only this case, such as long-row")
    selftest.add_argument("--quick", action="store_true", help="only the standard variants, and fewer cases")
    selftest.add_argument("--json", action="store_true", help="print the report as JSON")
    bench = command("bench", "Time ops against eager torch, torch.compile and a memory copy. Needs torch.")
    bench.add_argument("ops", nargs="*", metavar="OP", help=f"{_OP_HELP} (default: the norms, activations and loss)")
    bench.add_argument(
        "--shape", type=_shape, action="append", metavar="ROWSxWIDTH", help="default: 512x2048 and 4096x4096"
    )
    bench.add_argument(
        "--dtype",
        choices=KERNEL_FLOATS,
        action="append",
        help="default: float32 and bfloat16",
    )
    bench.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes seconds for each row"
    )
    bench.add_argument("--device", default="cpu", metavar="D", help="as torch names it, such as cuda (default: cpu)")
    export = command("export", "Write ops as a C library, for programs without Python.")
    export.add_argument("ops", nargs="+", metavar="OP", help=_OP_HELP)
    export.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets include, lib and share folders")
    export.add_argument("--backend", metavar="B", help="default: this machine's")
    export.add_argument("--target", metavar="T", help="a chip, or for cpu the newest tier to hold (default: all)")
    export.add_argument("--name", help="of the library, and the prefix of its functions (default: opkiln_BACKEND)")
    export.add_argument("--dtype", choices=KERNEL_FLOATS, action="append", help="of the data (default: all)")
    export.add_argument("--variant", action="append", help="one more, as in 'rms_norm: x=float16, weight=bfloat16'")
    wheel = command("wheel", "Build ops into a wheel, so that they load with no compiler. Prints its path.")
    wheel.add_argument("ops", nargs="*", metavar="OP", help=f"{_OP_HELP} (default: the whole catalogue)")
    wheel.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the wheel")
    wheel.add_argument("--backend", metavar="B", action="append", help="may be repeated (default: cpu)")
    wheel.add_argument("--target", metavar="T", action="append", help="may be repeated (default for cpu: every tier)")
    wheel.add_argument("--machine", choices=("x86_64", "aarch64"), help="to cross-build for (default: this one)")
    wheel.add_argument("--name", help="of the distribution (default: opkiln-prebuilt-BACKEND)")
    cache = command("cache", "List or empty the cache of built libraries.")
    actions = cache.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="show each entry")
    prune = actions.add_parser("prune", help="remove damaged and unused entries, and failed builds")
    prune.add_argument("--days", type=_days, default=30, help="how long an entry may go unused (default: 30)")
    actions.add_parser("clear", help="remove every entry")
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    code = None
    try:
        code = import_module(f"opkiln._cli.{options.command}").run(options)
        sys.stdout.flush()
    except OpkilnError as error:
        print(f"opkiln: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `opkiln show rms_norm | head`
        sys.stdout = None
    return code or 0
