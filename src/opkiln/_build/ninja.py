"""Runs a plan's steps with ninja."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from opkiln import _machine, _settings
from opkiln._build.interpreter import sysconfig
from opkiln._build.plan import BuildPlan
from opkiln._errors import BuildError, CannotBuildError

_SCRIPT, _SCRATCH, _LOGS = "build.ninja", ".scratch", (".ninja_log", ".ninja_deps")
_UNWRITABLE = re.compile(r"[\n\r\0]")
_DIAGNOSTIC = re.compile(
    r"\b(error|fatal)\b|undefined reference|multiple definition|cannot find|not found|killed", re.IGNORECASE
)
_OUT_OF_SPACE = ("No space left", "File size limit", "File too large", "Disk quota")
# As the shell, gcc, clang and nvcc put it when they, or a program of theirs, get SIGKILL.
_KILLED = re.compile(r"(^|: )Killed\b|\d Killed\b|died due to signal 9\b")
_TELL_OF_A_KILL = "|| { status=$?; [ $status != 137 ] || echo Killed; exit $status; }"
_KILL_ADVICE = (
    "the compiler was killed (signal 9, or status 137), which most often means that memory ran out. "
    "Free some, or set MAX_JOBS=1"
)
_JOB_BYTES = 1 << 30  # what a device's compiler may need for one file
_NINJA_OWN = re.compile(r"FAILED:|ninja: (build stopped|Entering)|\[\d+/\d+\]")


def executable() -> str:
    """The ninja that was installed with this interpreter's packages, even if its folder is not on PATH."""
    for folder in (Path(sys.executable).parent, sysconfig.get_path("scripts")):
        if found := shutil.which("ninja", path=folder):
            return found
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    if found := (BIN_DIR and shutil.which("ninja", path=BIN_DIR)) or shutil.which("ninja"):
        return str(found)
    raise CannotBuildError("ninja was not found. Install it with `pip install ninja`.")


def jobs(job_bytes: int = 0) -> int:
    if chosen := _settings.max_jobs():
        return chosen
    # One more than the cores, or on two of them a library's third file would compile alone at the end.
    return max(1, int(min(_machine.usable_cores() + 1, _machine.free_memory() / (job_bytes or _JOB_BYTES))))


def _one_line(text: str) -> str:
    if _UNWRITABLE.search(text):
        raise BuildError(f"a build command holds a line break or a null, which ninja cannot run: {text!r}")
    return text.replace("$", "$$")


def _paths(*names: str) -> str:
    return " ".join(_one_line(name).replace(" ", "$ ").replace(":", "$:").replace("|", "${bar}") for name in names)


def _check_names(plan: BuildPlan) -> None:
    words = {word for step in plan.steps for word in step.command}
    for name in [*plan.files, *(step.output for step in plan.steps)]:
        path = PurePosixPath(name)
        if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
            raise BuildError(f"{name!r} is not the name of a file inside the build's folder. Rename it.")
        if path.parts[0] in (_SCRIPT, _SCRATCH, *_LOGS):
            raise BuildError(f"the name {name!r} is the build's own. Rename that file.")
        if name.startswith(("-", "@")) and name in words:
            raise BuildError(f"a compiler would take the file {name!r} for an option. Rename it.")


def script(plan: BuildPlan) -> str:
    """No name or word of the plan can mean anything else to ninja or the shell, or lead out of the folder."""
    _check_names(plan)
    lines = ["bar = |", "rule run", "  command = $line", "  description = $out"]
    for step in plan.steps:
        # After exec, even a word such as `eval` or A=b names a program.
        line = _one_line(f"(exec {shlex.join(step.command)}) {_TELL_OF_A_KILL}")
        lines += [f"build {_paths(step.output)}: run {_paths(*step.inputs)}", f"  line = {line}"]
    return "\n".join(lines) + "\n"


def run(plan: BuildPlan, folder: Path, hear: Callable[[str], None] = lambda line: None) -> tuple[bool, str]:
    """Build in `folder`. Returns whether that worked, and all that was printed. `hear` gets each line as it comes."""
    for name, text in {**plan.files, _SCRIPT: script(plan)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8", errors="surrogateescape")
    scratch = folder / _SCRATCH
    scratch.mkdir()
    process = subprocess.Popen(
        [executable(), "-j", str(jobs(plan.job_bytes))],
        cwd=folder,
        env={**_settings.tool_environment(plan.tool_folder, scratch), **plan.environment, "NINJA_STATUS": "[%f/%t] "},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    lines = []
    try:
        for line in process.stdout or ():
            lines.append(line.decode(errors="replace"))
            hear(lines[-1])
        process.communicate()
    except BaseException:
        process.terminate()  # unlike a kill, this lets ninja end its compilers
        process.communicate()
        raise
    output = "".join(lines)
    shutil.rmtree(scratch, ignore_errors=True)
    if plan.collect:
        plan.collect(folder, output)
    for name in [*(step.output for step in plan.steps[:-1]), *_LOGS]:
        (folder / name).unlink(missing_ok=True)
    if process.returncode < 0:
        output += f"\nerror: ninja was ended by a signal: {signal.strsignal(-process.returncode)}"
    # A program that ignores SIGCHLD sees every exit status as 0.
    return process.returncode == 0 and (folder / plan.steps[-1].output).exists(), output


def ran_out_of_space(output: str) -> bool:
    return any(sign in output for sign in _OUT_OF_SPACE)


def first_diagnostic(output: str) -> str:
    """The line of a failed build's output that says most."""
    lines = output.splitlines()
    # Ninja repeats a failed command on the line after FAILED.
    echoes = {number + 1 for number, line in enumerate(lines) if line.startswith("FAILED:")}
    said = [line.strip() for n, line in enumerate(lines) if n not in echoes and not _NINJA_OWN.match(line)]
    said = [line for line in said if line]
    if any(map(_KILLED.search, said)):
        return _KILL_ADVICE
    return next(filter(_DIAGNOSTIC.search, said), said[0] if said else "the compiler failed silently")[:400]
