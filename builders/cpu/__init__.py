"""The CPU backend: vectorised C, compiled by gcc or clang."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opkiln import OpBuilder, OpkilnError
from opkiln._build import compilers, templates
from opkiln._build.obtain import obtain
from opkiln._build.plan import BuildPlan, Recipe, Step, Wanted, key_of
from opkiln._errors import BuildError, SettingError
from opkiln._runtime.library import Launcher, Library
from opkiln._version import ABI_VERSION

from . import targets

if TYPE_CHECKING:
    from opkiln._adapters import Adapter
    from opkiln._language.definition import Variant
    from opkiln._lowering.library import LibrarySource
    from opkiln._op import Op

# Kernels arrive vectorised, so -O1 runs as fast as -O2 and compiles in far less time. Contraction is
# off so that a value computed twice, as in a loop and its tail, is the same value.
_FLAGS = (
    "-std=gnu11", "-O1", "-pipe", "-fPIC", "-fvisibility=hidden", "-fwrapv", "-fno-strict-aliasing",
    "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi",
)  # fmt: skip
# The part of -O2 that matters: without it, a tail's call forces a loop's sums out of their registers.
_GCC_FLAGS = ("-fcaller-saves", "-fipa-ra")
# The part of -O1 that finds nothing to do in a kernel, and only adds to the time of a build.
_IDLE_PASSES = (
    "tree-pta", "tree-bit-ccp", "tree-loop-ivcanon", "tree-reassoc", "tree-dse", "tree-sra", "ipa-pure-const",
    "ipa-reference",
)  # fmt: skip
_FAMILY_FLAGS = {"gcc": (*_GCC_FLAGS, *(f"-fno-{name}" for name in _IDLE_PASSES)), "clang": ()}
_HEADERS = ("abi.h", *(f"vector/{name}.h" for name in ("kernel", "driver", "simd", "storage", "maths", "glibc")))
# Another machine may load the library on the strength of its target's name.
_WITHIN_TIER = "#ifdef {macro}\n#error its own flags turn on {macro}, which a CPU with only {target} lacks\n#endif\n"
_KERNEL_FILES = 2
_LIBRARY = "library.so"


def _files(*names: str) -> dict[str, str]:
    return {name.rpartition("/")[2]: templates.text(name) for name in names}


def _flags(target: str) -> tuple[str, ...]:
    return (*_FLAGS, *targets.TIERS[target].flags)


def _trial_files(target: str) -> dict[str, str]:
    files = _files("vector/trial.c", "vector/simd.h")
    within_tier = "".join(_WITHIN_TIER.format(macro=each, target=target) for each in targets.TIERS[target].beyond)
    return files | {"trial.c": within_tier + files["trial.c"]}


def _compiler(target: str) -> compilers.Compiler:
    machine = targets.TIERS[target].machine
    trial = compilers.Trial(lambda: _trial_files(target), (*_flags(target), "-shared"), ("-lm",), machine)
    return compilers.for_kernels(trial)


def _build_key(target: str) -> str:
    generator = templates.generator_digest(("vector",), (Path(__file__).parent,))
    return key_of(_compiler(target).identity, _flags(target), generator)


def _plan(target: str, files: dict[str, str], link_flag: str, exports: dict[str, Any]) -> BuildPlan:
    compiler = _compiler(target)
    command = (
        *compiler.command,
        *compilers.spelt_for(compiler.command, _flags(target)),
        *_FAMILY_FLAGS[compiler.family],
    )
    sources = [name for name in files if name.endswith(".c")]
    steps = [Step(f"{name}.o", (name,), (*command, "-c", name, "-o", f"{name}.o")) for name in sources]
    if link_flag == "-pthread":
        from opkiln._build import pthreads

        files = files | pthreads.FILES
        steps.append(pthreads.stand_in(command))
    objects = tuple(step.output for step in steps)
    steps.append(Step(_LIBRARY, objects, (*command, "-shared", *objects, "-o", _LIBRARY, link_flag)))
    return BuildPlan(files, steps, exports, Path(command[0]).parent)


@cache
def _launcher(framework: str) -> Launcher:
    from .launcher import CPULauncher

    return CPULauncher(framework, _support_function)


def _support_recipe(target: str, rank: Callable[[str], int | None]) -> Recipe:
    def plan() -> BuildPlan:
        return _plan(target, _files("abi.h", "vector/pool.c", "scan.c"), "-pthread", {})

    op_key = key_of("support", target, ABI_VERSION)
    wanted = Wanted("the support library", [("1", "okl_pool_parallel")], rank)
    return Recipe("the support library", "cpu", target, op_key, lambda: _build_key(target), plan, True, wanted)


_last_rendered: list[tuple[LibrarySource | None, dict[str, str]]] = [(None, {})]  # a wheel's tiers share their source
_support: list[Library] = []  # one serves the process


def _support_function(name: str) -> int | None:
    """Without the support library, calls are slower, and off torch's threads they use only their own."""
    function = getattr(_support[0].handle, name, None) if _support else None  # an older library may lack it
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


class CPUOpBuilder(OpBuilder):
    """Its targets are x86-64, avx2, avx512 and neon. The default is the best that this CPU has."""

    backend = device_type = "cpu"
    collective_library = "gloo"
    run_on_hardware = True
    evidence = "x86-64, avx2 and avx512: run on hardware; neon: run in emulation (qemu)"

    @classmethod
    def device_count(cls) -> int:
        return 1

    def _resolve_target(self, requested: str | None) -> str:
        return targets.resolve(requested)

    @classmethod
    def _wheel_targets(cls, machine: str) -> list[str]:
        return targets.of_machine(machine)

    def _support_recipes(self) -> list[Recipe]:
        recipe = _support_recipe(self.target, self._rank)
        return [recipe._replace(lesser=lambda: (_support_recipe(each, self._rank) for each in self._lesser_targets()))]

    def _recipe(self, op: Op, variant: Variant | None = None) -> Recipe:
        def lesser() -> Iterator[Recipe]:
            return (type(self)(self.op, each)._recipe(op, variant) for each in self._lesser_targets())

        return super()._recipe(op, variant)._replace(lesser=lesser)

    def _lesser_targets(self) -> list[str]:
        return [each for each in reversed(targets.runnable()) if self._rank(each)]

    def _rank(self, target: str) -> int | None:
        return super()._rank(target) if self._requested_target or targets.is_chosen() else targets.rank(target)

    def _host_machine(self) -> tuple[str, tuple[str, ...]]:
        return targets.TIERS[self.target].machine, targets.TIERS[self.target].flags

    def _render(self, source: LibrarySource) -> dict[str, str]:
        from .source import units

        rendered, files = _last_rendered[0]
        if rendered is not source:
            files = units(source, _KERNEL_FILES) | _files("vector/driver.c", *_HEADERS)
            _last_rendered[0] = source, files
        return dict(files)

    def _build_key(self) -> str:
        return _build_key(self.target)

    def _plan(self, source: LibrarySource) -> BuildPlan:
        return _plan(self.target, self._render(source), "-lm", source.manifest)

    def _check_runnable(self) -> None:
        if self.target not in targets.runnable():
            problem = f"this CPU cannot run {self.target} code, only: {', '.join(targets.runnable())}."
            if self._requested_target:
                raise BuildError(f"{problem} Such a target can be built here, but not loaded.")
            raise SettingError(f"{problem} Change OPKILN_CPU_TARGET, or unset it.")

    def _build_support(self, verbose: bool, load: bool) -> None:
        [recipe] = self._support_recipes()
        with contextlib.suppress(BuildError, SettingError):  # the op's own build will say what is wrong
            if not load:
                obtain(recipe, verbose)
            elif not _support:
                _support.append(Library(recipe, verbose))

    def _launcher(self, adapter: Adapter, device: str) -> Launcher:
        return _launcher(adapter.name)

    def _environment(self) -> dict[str, str]:
        from .launcher import thread_count

        lines = {"targets this CPU runs": ", ".join(targets.runnable()) or "none"}
        try:
            lines["target"] = target = targets.resolve(None)
            lines["threads"] = str(thread_count())
            lines["compiler"] = str(_compiler(target))
        except OpkilnError as error:
            lines["problem"] = str(error)
        return lines
