"""`opkiln report`. It asks the builders the same question that a build does, and imports no framework."""

import platform
from argparse import Namespace
from importlib import metadata
from pathlib import Path

from tabulate import tabulate

from opkiln import _registry, _settings
from opkiln._builder import get_builder
from opkiln._cli import cache
from opkiln._version import VERSION


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _op_state(name: str) -> tuple[bool, str | None]:
    """Whether the op is built, and why it cannot be if it cannot."""
    try:
        builder = get_builder(name)._deviceless()
        return (False, reason) if (reason := builder.reason) else (builder._is_cached(), None)
    except Exception as error:  # a broken plug-in is a finding, and must not end the report
        return False, str(error)


def _section(title: str, lines: dict[str, str]) -> None:
    print(f"\n{title}\n{'-' * len(title)}")
    print(tabulate(lines.items(), tablefmt="plain", disable_numparse=True))


def run(options: Namespace) -> None:
    rows = []
    reasons: dict[str, int] = {}
    for name in _registry.names(_registry.OPS):
        built, reason = _op_state(name)
        if reason:
            reasons.setdefault(reason, len(reasons) + 1)
        rows.append([name, "[YES]" if built else "[NO]", f"[NO] ({reasons[reason]})" if reason else "[OKAY]"])
    print("An op that is compatible but not installed in the cache is compiled at its first import.\n")
    print(tabulate(rows, ["op name", "installed", "compatible"]))
    for reason, number in reasons.items():
        print(f"({number}) {reason}")

    for name in _registry.names(_registry.BACKENDS):
        try:
            backend = _registry.load(_registry.BACKENDS, name)
            assert backend is not None
            lines = {
                "devices": str(backend.device_count()),
                **backend(_registry.names(_registry.OPS)[0])._environment(),
                "collectives": backend.collective_library or "none",
                "visible devices": backend.visible_devices_variable or "all",
                "evidence": backend.evidence,
            }
        except Exception as error:
            lines = {"problem": str(error)}
        _section(f"backend {name}", lines)

    environment = {
        "opkiln": f"{VERSION} ({Path(_settings.__file__).parent})",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: _version(package) for package in ("torch", "numpy", "ninja")},
    }
    try:
        environment["cache"] = cache.summary()
    except Exception as error:
        environment["cache"] = str(error)
    _section("environment", environment | _settings.those_set())
