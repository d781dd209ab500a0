"""From a recipe to a library: a prebuilt one, else a cached one, else a new build."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path

from opkiln import _settings
from opkiln._build import cache, folders, prebuilt, trials
from opkiln._build.plan import Recipe
from opkiln._errors import BuildError, CannotBuildError, SettingError

_LONG_SILENCE = 20  # seconds


_adopted: dict[str, Path] = {}


def adopt(entry: cache.Entry) -> None:
    """Use another machine's build in this process, even if the compiler here would make a different one."""
    _adopted[entry.manifest["op_key"]] = entry.folder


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
        if entry := cache.find_for(recipe, None):
            return entry
        if refused := prebuilt.refusals(recipe):
            error.args = (f"{error} The prebuilt {refused[0]}",)
        raise
    if entry := cache.find_for(recipe, build_key):
        return entry
    from opkiln._build import ninja

    ninja.executable()
    ninja.jobs()
    return build_key


def obtain(recipe: Recipe, verbose: bool = False) -> cache.Entry:
    verbose = verbose or _settings.verbose()
    found = look_up(recipe)
    if isinstance(found, cache.Entry):
        if not found.wheel:
            cache.mark_used(found)
        if verbose:
            _settings.announce(f"found {recipe.title} in {found.folder}")
        return found

    from opkiln._build import locking

    def published() -> cache.Entry | None:
        return cache.find_for(recipe, found)

    try:
        with locking.exclusive(recipe.op_key, recipe.title, published, is_long=bool(recipe.is_current)):
            return published() or _build(recipe, found, verbose)
    except OSError as error:
        raise BuildError(f"{recipe.title} could not be built: {error}. {space_advice()}") from error


def space_advice() -> str:
    return f"Check the space and permissions of {folders.writable_root()}, or set OPKILN_CACHE_DIR."


def _progress(recipe: Recipe, verbose: bool) -> Callable[[str], None]:
    """Passes on how far a long build has got; with `verbose`, all that its compilers say."""
    told = time.monotonic()

    def hear(line: str) -> None:
        nonlocal told
        step = re.match(r"\[(\d+)/(\d+)\]", line)
        if verbose and not step:
            _settings.announce(line.rstrip())
        elif step and step[1] != step[2] and time.monotonic() - told > _LONG_SILENCE:
            _settings.announce(f"building {recipe.title}: {step[1]} of {step[2]} steps are done")
            told = time.monotonic()

    return hear if recipe.is_current else lambda line: None


def _build(recipe: Recipe, build_key: str, verbose: bool) -> cache.Entry:
    from opkiln._build import ninja

    started = time.monotonic()
    plan = recipe.plan()
    with folders.private_folder() as folder:
        if verbose:
            _settings.announce("\n  ".join([f"building {recipe.title}", *(" ".join(s.command) for s in plan.steps)]))
        succeeded, output = ninja.run(plan, folder, _progress(recipe, verbose))
        if not succeeded:
            (folder / plan.steps[-1].output).unlink(missing_ok=True)
            raise failure(recipe, folder, output)
        entry = cache.publish(folder, recipe, build_key, plan)
    if verbose or not recipe.quiet:
        _settings.announce(f"built {recipe.title} in {time.monotonic() - started:.2f} s")
    return entry


def failure(recipe: Recipe, folder: Path, output: str) -> BuildError:
    """The error for a failed build, whose log and sources are kept."""
    from opkiln._build import ninja

    problem = f"{recipe.title} failed to build: {ninja.first_diagnostic(output)}"
    if ninja.ran_out_of_space(output):
        return BuildError(f"{problem}\nThere was no room to write. {space_advice()}")
    trials.forget()
    return BuildError(f"{problem}\nThe log is {_keep_failure(folder, recipe, output)}, beside the sources.")


def _keep_failure(folder: Path, recipe: Recipe, output: str) -> Path:
    place = folders.writable_root() / "failed" / recipe.op_key
    (folder / "build.log").write_text(output, encoding="utf-8")
    place.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():  # one at a time, so that another process's log path never dangles
        with contextlib.suppress(OSError):
            file.replace(place / file.name)
    return place / "build.log"
