"""Builds many libraries in one run of ninja, so that no core waits for another library's last file."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from opkiln import _settings
from opkiln._build import folders, ninja, obtain
from opkiln._build.plan import BuildPlan, Step, key_of
from opkiln._errors import BuildError
from opkiln._wheel.selection import Planned

_LINE_SECONDS = 20  # between the lines of progress in a log
_FINISHED = re.compile(r"\[(\d+)/\d+\] ")
_FAILED = re.compile(r"^FAILED: (?:\[code=\d+\] )?(\d+)/", re.MULTILINE)


def _merged(plans: Sequence[BuildPlan], scratch: Path) -> BuildPlan:
    """Each plan gets a numbered folder. A file that several compile alike, as a driver, is compiled once."""
    files: dict[str, str] = {}
    steps: list[Step] = []
    first_outputs: dict[str, str] = {}
    for number, plan in enumerate(plans):
        files |= {f"{number}/{name}": text for name, text in plan.files.items()}
        environment = {"PATH": _settings.tool_environment(plan.tool_folder, scratch)["PATH"], **plan.environment}
        settings = [f"{name}={value}" for name, value in environment.items()]
        # Not through `env`, which takes a compiler with "=" in its path for one more setting.
        in_folder = f'cd {number} && export {shlex.join(settings)} && exec "$@"'
        sources = {name for step in plan.steps for name in step.inputs}
        headers = key_of([each for each in plan.files.items() if each[0] not in sources])
        for step in plan.steps:
            output = f"{number}/{step.output}"
            # An input that another step makes stands for itself, and so is like no other.
            inputs = [plan.files.get(name, f"{number}/{name}") for name in step.inputs]
            first = first_outputs.setdefault(key_of(step.command, settings, headers, inputs), output)
            if first == output:
                command = ("sh", "-c", in_folder, "sh", *step.command)
                steps.append(Step(output, tuple(f"{number}/{name}" for name in step.inputs), command))
            else:
                steps.append(Step(output, (first,), ("cp", first, output)))
    libraries = [f"{number}/{plan.steps[-1].output}" for number, plan in enumerate(plans)]
    # Ninja's runner keeps only the last step's output, so the libraries are linked into one folder.
    gather = (
        'mkdir built && for each; do ln "$each" "built/${each%%/*}" || cp "$each" "built/${each%%/*}" || exit; done'
    )
    steps.append(Step("built", tuple(libraries), ("sh", "-c", gather, "sh", *libraries)))
    return BuildPlan(files, steps, {}, plans[0].tool_folder)


def _run_with_progress(plan: BuildPlan, folder: Path, title: str) -> tuple[bool, str]:
    pace = {} if sys.stderr.isatty() else {"delay": _LINE_SECONDS, "mininterval": _LINE_SECONDS}
    with tqdm(total=len(plan.steps), desc=title, unit="step", **pace) as bar:

        def hear(line: str) -> None:
            if finished := _FINISHED.match(line):
                bar.update(int(finished[1]) - bar.n)

        return ninja.run(plan, folder, hear)


def compiled(libraries: Sequence[Planned]) -> list[bytes]:
    try:
        with folders.private_folder() as folder:
            plan = _merged([each.plan for each in libraries], folder)
            succeeded, output = _run_with_progress(plan, folder, f"Building {len(libraries)} libraries")
            if succeeded:
                for each in libraries:  # or the report would go on telling of an earlier failure
                    folders.discard(folders.writable_root() / "failed" / each.recipe.op_key)
                return [(folder / "built" / str(number)).read_bytes() for number in range(len(libraries))]
            if failed := _FAILED.search(output):
                recipe = libraries[int(failed[1])].recipe
                raise obtain.failure(recipe, folder / failed[1], output[failed.start() :])
            raise BuildError(f"the wheel's libraries failed to build: {ninja.first_diagnostic(output)}")
    except OSError as error:
        raise BuildError(f"the wheel's libraries could not be built: {error}. {folders.space_advice()}") from error
