"""Writes ops as a C library, with a header and the files that CMake and pkg-config look for."""

import re
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln import _registry, _settings
from opkiln._build import folders, ninja, templates
from opkiln._build.plan import BuildPlan
from opkiln._builder import NotImplementedBuilder, OpBuilder, get_builder
from opkiln._errors import ArgumentError, BuildError, OpNotImplementedError, UnknownNameError, suggest
from opkiln._export import plans, variants
from opkiln._export.interface import Function
from opkiln._language.definition import Variant
from opkiln._op import Op, OpLike
from opkiln._version import VERSION


class Exported(NamedTuple):
    header: Path
    library: Path
    targets: list[str]
    functions: list[Function]


def _chosen_variants(ops: Sequence[Op], dtypes: Sequence[str], extra: Sequence[str]) -> dict[Op, list[Variant]]:
    chosen = {op: variants.usual(op._definition, dtypes) for op in ops}
    by_name = {op.__name__: op for op in ops}
    for text in extra:
        name, _, words = (part.strip() for part in text.partition(":"))
        if name not in by_name or not words:
            advice = suggest(name, by_name)
            raise UnknownNameError(f"--variant {text!r} must be 'OP: x=DTYPE, ...', for an exported OP. {advice}")
        try:
            variant = variants.parsed(by_name[name]._definition, words)
        except ArgumentError as error:
            raise ArgumentError(f"--variant {text!r}: {error}") from None
        if variant not in chosen[by_name[name]]:
            chosen[by_name[name]].append(variant)
    for op, found in chosen.items():
        if not found:
            raise ArgumentError(f"{op.__name__} has no standard variant for {', '.join(dtypes)}. Name a --variant.")
    return chosen


def _builder(ops: Sequence[OpLike], backend: str, target: str | None, emulate: bool) -> OpBuilder:
    builders = [get_builder(op, backend, target, emulate=emulate) for op in ops]
    for builder in builders:
        if isinstance(builder, NotImplementedBuilder):
            raise OpNotImplementedError(builder.reason)
    return builders[0]


def _cpu_tiers(op: OpLike, newest: str | None) -> dict[str, tuple[OpBuilder, Sequence[str]]]:
    named = get_builder(op, "cpu", newest or "baseline").target
    features = next(each for each in plans.CPU_TIERS if named in each)
    tiers = list(features)[: list(features).index(named) + 1 if newest else None]
    return {tier: (get_builder(op, "cpu", tier), features[tier]) for tier in tiers}


def _build(name: str, builds: Sequence[BuildPlan]) -> Path:
    """The folder with the libraries. That of a failed build is kept."""
    folder = Path(tempfile.mkdtemp(prefix="opkiln-export-"))
    try:
        for plan in builds:
            if _settings.verbose():
                _settings.announce("\n  ".join([f"building {name}", *(" ".join(s.command) for s in plan.steps)]))
            succeeded, output = ninja.run(plan, folder)
            if not succeeded:
                (folder / "build.log").write_text(output, encoding="utf-8")
                break
        else:
            return folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    raise BuildError(
        f"{name} failed to build: {ninja.first_diagnostic(output)}\n"
        f"The log is {folder / 'build.log'}, beside the sources."
    )


def _script(builds: Sequence[BuildPlan]) -> str:
    lines = ["#!/bin/sh", "# The commands that made the library from these sources.", "set -e", 'cd "$(dirname "$0")"']
    for plan in builds:
        lines += [f"export {name}={shlex.quote(value)}" for name, value in plan.environment.items()]
        lines += [shlex.join(step.command) for step in plan.steps]
    return "\n".join(lines) + "\n"


def _put(path: Path, content: bytes, mode: int = 0o666) -> None:
    """By a rename, because a running program may have the old file in memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f".{folders.unique_name()}")
    try:
        new.touch(mode)
        new.write_bytes(content)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def _install(name: str, out: Path, builds: Sequence[BuildPlan], texts: dict[str, str]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    built, sources = _build(name, builds), out / "share" / "opkiln" / name
    try:
        shutil.rmtree(sources, ignore_errors=True)
        for plan in builds:
            for file, text in plan.files.items():
                _put(sources / file, text.encode())
            library = plan.steps[-1].output
            _put(out / "lib" / library, (built / library).read_bytes(), 0o777)
        _put(sources / "build.sh", _script(builds).encode(), 0o777)
        for file, text in texts.items():
            _put(out / file, text.encode())
    finally:
        shutil.rmtree(built, ignore_errors=True)


def _check_names(name: str, functions: Sequence[Function]) -> None:
    names = Counter([f"{name}_target", *(each for function in functions for each in function.public_names)])
    if repeated := [each for each, count in names.items() if count > 1]:
        raise ArgumentError(f"two things would be called {repeated[0]} in C. Rename an op, or export it apart.")


def export(
    ops: Sequence[OpLike],
    out: Path,
    backend: str | None = None,
    target: str | None = None,
    *,
    name: str | None = None,
    dtypes: Sequence[str] = (),
    extra_variants: Sequence[str] = (),
    emulate: bool = False,
) -> Exported:
    """For the CPU, `target` is the newest tier to hold. An emulated library needs its emulator in the process."""
    backend = _registry.backend_name(backend)
    name = f"opkiln_{re.sub(r'[^a-z0-9]', '_', backend)}" if name is None else name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name.lower() in ("opkiln", "okl", "front", "abi", "tiers"):
        raise ArgumentError(f"{name!r} cannot name the library. Choose a C identifier of your own, such as my_kernels.")
    builder = _builder(ops, backend, target, emulate)
    tiers = _cpu_tiers(ops[0], target) if backend == "cpu" else {}
    suffixes = [plans.suffix(tier) for tier in tiers] or [""]
    inner = list(dict.fromkeys(each for op in ops for each in op._ops))
    functions = []
    for number, (op, chosen) in enumerate(_chosen_variants(inner, dtypes, extra_variants).items()):
        composites = list(dict.fromkeys(each.__name__ for each in ops if each is not op and op in each._ops))
        functions.append(Function(op._definition, chosen, name, number, suffixes, composites))
    _check_names(name, functions)

    targets = list(tiers) or [builder.target]
    context = {"library": name, "backend": backend, "targets": targets, "functions": functions, "version": VERSION}
    header = templates.render("export/api.h.j2", **context, evidence=builder.evidence, is_cpu=bool(tiers))
    api = {f"{name}.h": header, "api.c": templates.render("export/api.c.j2", **context)}
    if tiers:
        builds = plans.for_cpu(name, functions, api, tiers)
    else:
        builds = plans.for_device(name, functions, api, builder, get_builder(ops[0], "cpu", "baseline"))
    texts = {
        "include/opkiln.h": templates.text("export/opkiln.h"),
        f"include/{name}.h": header,
        f"lib/cmake/{name}/{name}Config.cmake": templates.render("export/config.cmake.j2", **context),
        f"lib/pkgconfig/{name}.pc": templates.render("export/package.pc.j2", **context),
    }
    try:
        _install(name, out, builds, texts)
    except OSError as error:
        raise BuildError(f"{name} could not be written to {out}: {error}. Check its space and permissions.") from None
    return Exported(out / "include" / f"{name}.h", out / "lib" / f"lib{name}.so", targets, functions)
