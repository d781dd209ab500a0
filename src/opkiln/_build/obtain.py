"""From a recipe to a library: a prebuilt one, else a cached one, else a new build."""

import contextlib
import re
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from opkiln import _settings
from opkiln._build import cache, folders, prebuilt, trials
from opkiln._build.plan import Recipe
from opkiln._errors import BuildError, CannotBuildError, SettingError

_LONG_SILENCE = 20  # seconds

_adopted: dict[str, Path] = {}
_warned: set[str] = set()


def adopt(entry: cache.Entry) -> None:
    """Use another machine's build in this process, even if the compiler here would make a different one."""
    _adopted[entry.manifest["op_key"]] = entry.folder


def _without_a_build(recipe: Recipe, takes_faulty: bool = False) -> cache.Entry | None:
    """Any library that will do, whichever compiler made it."""
    found = (cache.find(each, None, takes_faulty) for each in chain([recipe], recipe.lesser()))
    return next(filter(None, found), None)


def _older(recipe: Recipe) -> cache.Entry | None:
    """An earlier release's library, with a fault that has been mended since."""
    found = (prebuilt.find(each, True) or _without_a_build(each, True) for each in [recipe, *recipe.former()])
    return next((entry for entry in found if entry and recipe.fault(entry.manifest["exports"])), None)


def why_outdated(recipe: Recipe, entry: cache.Entry) -> str | None:
    if not (fault := recipe.fault(entry.manifest["exports"])):
        return None
    return (
        f"an older kernel from {entry.wheel or 'the cache'} serves, as no newer one can be built here, and {fault}. "
        f"Build the {'wheel' if entry.wheel else 'op'} again with this version of opkiln."
    )


def look_up(recipe: Recipe) -> cache.Entry | str:
    """The entry to use, or the build key to build it under. Raises if neither can be had."""
    jit_allowed = _settings.jit_allowed()
    _settings.verbose()  # a bad value would stop the build, so the report must hear of it too
    if entry := prebuilt.find(recipe):
        return entry
    adopted = cache.read(_adopted[recipe.op_key]) if recipe.op_key in _adopted else None
    if adopted and (recipe.is_current is None or recipe.is_current(adopted.manifest["exports"], False)):
        return adopted
    try:
        if not jit_allowed:
            raise CannotBuildError(
                f"{recipe.title} is not in the cache, and OPKILN_JIT=0 forbids compiling. "
                "Build it beforehand with `opkiln build` or `opkiln wheel`, or unset OPKILN_JIT."
            )
        build_key = recipe.build_key()
    except (BuildError, SettingError) as error:
        if entry := _without_a_build(recipe) or _older(recipe):
            return entry
        if foreign := cache.passed_over(recipe):
            error.args = (f"{error} {foreign}",)
        if refused := prebuilt.refusals(recipe):
            error.args = (f"{error} The prebuilt {refused[0]}",)
        raise
    if entry := cache.find(recipe, build_key):
        return entry
    from opkiln._build import ninja

    ninja.executable()
    ninja.jobs()
    return build_key


def obtain(recipe: Recipe, verbose: bool = False) -> cache.Entry:
    failed = ""
    try:
        entry = _obtain(recipe, verbose or _settings.verbose())
    except BuildError as error:
        if not (older := _older(recipe)):
            raise
        entry, failed = older, f" {error}"
    op = recipe.wanted.op if recipe.wanted else recipe.name
    if (outdated := why_outdated(recipe, entry)) and op not in _warned:
        warnings.warn(f"{recipe.title}: {outdated}{failed}", RuntimeWarning, stacklevel=2)
        _warned.add(op)
    return entry


def _obtain(recipe: Recipe, verbose: bool) -> cache.Entry:
    found = look_up(recipe)
    if isinstance(found, cache.Entry):
        if not found.wheel:
            cache.mark_used(found.folder)
        if verbose:
            _settings.announce(f"found {recipe.title} in {found.folder}")
        return found

    from opkiln._build import locking

    def published() -> cache.Entry | None:
        return cache.find(recipe, found)

    try:
        with locking.exclusive(recipe.op_key, recipe.title, published, is_long=bool(recipe.is_current)):
            return published() or _build(recipe, found, verbose)
    except OSError as error:
        raise BuildError(f"{recipe.title} could not be built: {error}. {folders.space_advice()}") from error


@contextlib.contextmanager
def _progress(recipe: Recipe, verbose: bool) -> Iterator[Callable[[str], None]]:
    """Hears ninja's lines, and tells how far a long build has got; with `verbose`, all that its compilers say."""
    from opkiln._build.repeating import repeating

    how_far = "no step is done yet"

    def hear(line: str) -> None:
        nonlocal how_far
        if step := re.match(r"\[(\d+)/(\d+)\]", line):
            how_far = f"{step[1]} of {step[2]} steps are done"
        elif verbose:
            _settings.announce(line.rstrip())

    with repeating(lambda: _settings.announce(f"building {recipe.title}: {how_far}"), _LONG_SILENCE):
        yield hear


def _attempt(recipe: Recipe, build_key: str, verbose: bool) -> cache.Entry | None:
    """None if its folder was removed under it, as by `rm -rf` of the cache."""
    from opkiln._build import ninja

    plan = recipe.plan()
    if verbose:
        _settings.announce("\n  ".join([f"building {recipe.title}", *(" ".join(s.command) for s in plan.steps)]))
    with folders.private_folder() as folder:
        try:
            with _progress(recipe, verbose) as hear:
                succeeded, output = ninja.run(plan, folder, hear)
            if succeeded:
                return cache.publish(folder, recipe, build_key, plan)
        except OSError:
            if folder.exists():
                raise
        if not folder.exists():
            return None
        (folder / plan.steps[-1].output).unlink(missing_ok=True)
        raise failure(recipe, folder, output)


def _build(recipe: Recipe, build_key: str, verbose: bool) -> cache.Entry:
    started = time.monotonic()
    if foreign := cache.passed_over(recipe):
        _settings.announce(foreign)
    if not (entry := _attempt(recipe, build_key, verbose) or _attempt(recipe, build_key, verbose)):
        raise OSError("its folder was removed during the build, twice")
    folders.discard(folders.writable_root() / "failed" / recipe.op_key)
    _settings.announce(f"built {recipe.title} in {time.monotonic() - started:.2f} s")
    return entry


def failure(recipe: Recipe, folder: Path, output: str) -> BuildError:
    """The error for a failed build, whose log and sources are kept."""
    from opkiln._build import ninja

    problem = f"{recipe.title} failed to build: {ninja.first_diagnostic(output)}"
    if ninja.ran_out_of_space(output):
        return BuildError(f"{problem}\nThere was no room to write. {folders.space_advice()}")
    trials.forget()
    return BuildError(f"{problem}\nThe log is {_keep_failure(folder, recipe, output)}, beside the sources.")


def _keep_failure(folder: Path, recipe: Recipe, output: str) -> Path:
    (folder / "build.log").write_text(output, encoding="utf-8")
    place = folders.made("failed", recipe.op_key)
    for file in folder.iterdir():  # one at a time, so that another process's log path never dangles
        with contextlib.suppress(OSError):
            file.replace(place / file.name)
    return place / "build.log"
