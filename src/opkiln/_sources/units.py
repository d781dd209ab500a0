"""One build's steps. What an earlier build compiled is reused, and what this one compiles is kept."""

import contextlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln import _machine
from opkiln._build import folders, ninja, trials
from opkiln._build.plan import BuildPlan, Step, key_of
from opkiln._errors import BuildError
from opkiln._sources import depfiles, flags, parts, precompiled, scan
from opkiln._sources.headers import Places
from opkiln._sources.project import Project, Source
from opkiln._sources.tools import Compiler, Tools

_CLOCK_TICK = 0.012  # a file's time may lag the clock by this much
_COMPILE_ERROR = re.compile(r":\d+: error: ")
_DAMAGED_HEADER = re.compile(r"\bPCH\b|internal compiler error|frontend command failed|precompiled (file|header)")
_TORCH_JOB_BYTES = 2 << 30
_DESCRIBED = "described.so"  # the library with its debug information, which holds paths and is not kept
# clang would look for the header's text where it was compiled, and that folder is gone.
_PRECOMPILING = {"clang": ("-Xclang", "-fmodules-embed-all-files", "-fpch-instantiate-templates")}
_USING_PRECOMPILED = {"clang": ("-Xclang", "-fno-validate-pch")}


class TryAgain(BuildError):
    """This build's result is of no use, but another's may be."""


class History:
    """What one attempt at a build tells the next."""

    def __init__(self) -> None:
        self.stamps: dict[str, object] = {}  # None for a file that was missing
        self.may_be_lean = self.may_reuse = True


class _Output(NamedTuple):
    key: str
    places: Places
    reused: parts.Part | None
    source: Source | None = None  # None for a precompiled header
    precompiled: str | None = None


def own_folders(sources: Sequence[Source], chosen: Sequence[flags.Flag]) -> list[Path]:
    return [folder for folder in (*(each.folder for each in sources), *(each.folder for each in chosen)) if folder]


def compile_command(project: Project, source: Source, compiler: Compiler, output: str, *extra: str) -> list[str]:
    nearby = ["-I."] * bool(project.headers) + [f"-I{source.folder}"] * bool(source.is_written and source.folder)
    return [*compiler.words([*nearby, *extra], compiler.flags), "-c", source.path, "-o", output]


def _overlap(own: Path, other: Path) -> bool:
    """Whether some path leads to a file from both."""
    if own.is_dir() and other.is_dir():
        return any(_overlap(each, other / each.name) for each in own.iterdir())
    return own.is_file() and other.is_file()


def _finished(folder: Path) -> set[str]:
    """The outputs whose commands succeeded. On a full disk, ninja's log may end in mid-line."""
    try:
        return set(re.findall(r"^(?:.*\t){3}(.*)\t", (folder / ".ninja_log").read_text(), re.MULTILINE))
    except OSError:
        return set()


def _stamp(file: str) -> tuple[int, object] | None:
    """When the file, or the link to it, last changed; and all that tells of a change."""
    try:
        [stamp] = trials.stamps([file])
        return max(stamp[2], os.lstat(file).st_ctime_ns), stamp
    except OSError:
        return None


def object_name(number: int) -> str:
    return f"object{number}.o"


class Attempt:
    def __init__(self, project: Project, tools: Tools, places: Places, history: History) -> None:
        self._project, self._tools, self._places, self._history = project, tools, places, history
        self._started = time.time_ns()
        time.sleep(_CLOCK_TICK)
        self._files = dict(project.written)
        self._steps: list[Step] = []
        self._outputs: dict[str, _Output] = {}
        self._is_lean = False
        self._spare_cores = min(_machine.usable_cores(), ninja.jobs(_TORCH_JOB_BYTES)) - 1
        self._exports: dict[str, Any] = {}

    def plan(self) -> BuildPlan:
        project, tools = self._project, self._tools
        objects = [object_name(number) for number in range(len(project.sources))]
        for output, source, language in zip(objects, project.sources, tools.languages, strict=True):
            self._add_object(output, source, language)
        library = "program" if project.kind == "program" else "library.so"
        if tools.describes:
            self._steps.append(Step(_DESCRIBED, tuple(objects), tuple(tools.link(objects, _DESCRIBED, True))))
        steps = [*self._steps, Step(library, tuple(objects), tuple(tools.link(objects, library)))]
        tool_folder = Path(tools.compilers[0].command[0]).parent
        plan = BuildPlan(self._files, steps, self._exports, tool_folder, tools.environment, collect=self._collect)
        return plan._replace(job_bytes=_TORCH_JOB_BYTES) if tools.torch else plan

    @property
    def summary(self) -> str:
        """What there is to compile, in words."""
        new = [each for each in self._outputs.values() if not each.reused]
        files = f"{sum(bool(each.source) for each in new)} of its {len(self._project.sources)} files"
        return files + (", and torch's header for later builds" if any(not each.source for each in new) else "")

    def _key(self, compiler: Compiler, chosen: Sequence[flags.Flag], *content: object) -> str:
        torch = self._tools.torch and self._tools.torch.description
        return key_of(
            compiler.identity, compiler.defaults, flags.without_paths(chosen), torch, self._tools.native, content
        )

    def _find(self, key: str, places: Places) -> parts.Part | None:
        return parts.find(key, places) if self._history.may_reuse else None

    def _reuse(self, output: str, part: parts.Part) -> None:
        self._steps.append(Step(output, (), ("ln", "-s", str(part.file), output)))

    def _add_object(self, output: str, source: Source, language: str) -> None:
        project, compiler = self._project, self._tools.compiler(language)
        places = Places(own_folders([source], compiler.flags), compiler.system_dirs)
        rendered = [(each.name, each.text) for each in project.headers]
        key = self._key(compiler, compiler.flags, source.name, source.text, source.is_written, rendered)
        if part := self._find(key, places):
            self._outputs[output] = _Output(key, places, part, source)
            return self._reuse(output, part)
        folder = self._add_precompiled(source, compiler) if language == "c++" else None
        gch, extra = folder and f"{folder}/torch.h.gch", ["-pipe", "-isystem", folder] if folder else []
        if gch and not self._outputs[gch].reused and self._spare_cores > 0:  # that is sooner than waiting for it
            gch, self._spare_cores = None, self._spare_cores - 1
        if gch:
            extra += ["-include", gch.removesuffix(".gch"), *_USING_PRECOMPILED.get(compiler.family, ())]
        command = compile_command(project, source, compiler, output, *extra, "-MD", "-MF", f"{output}.d")
        self._outputs[output] = _Output(key, places, None, source, gch)
        self._steps.append(Step(output, (gch,) if gch else (), (*compiler.launcher, *command)))

    def _add_precompiled(self, source: Source, compiler: Compiler) -> str | None:
        """The folder of the header that the source can start from, if there is one."""
        torch = self._tools.torch
        if torch is None or compiler.launcher or self._project.headers:  # no launcher caches or ships such a compile
            return None
        header = precompiled.header_for(source, compiler, torch, self._history.may_be_lean)
        if header is None or self._hides_a_system_header(compiler):
            return None
        files = header.files(torch)
        paths = compiler.family == "clang" and list(map(str, compiler.extra_dirs.values()))  # it stores them
        key = self._key(compiler, header.flags, sorted(files.items()), paths)
        folder = f"precompiled-{key[:8]}"
        output = f"{folder}/torch.h.gch"
        self._is_lean |= header.is_lean
        if output not in self._outputs:
            self._files |= {f"{folder}/{name}": text for name, text in files.items()}
            places = Places([], compiler.system_dirs)
            self._outputs[output] = _Output(key, places, part := self._find(key, places))
            if part:
                self._reuse(output, part)
            else:
                words = compiler.words(["-isystem", folder], header.flags)
                words += [*_PRECOMPILING.get(compiler.family, ()), "-MD", "-MF", f"{output}.d"]
                self._steps.append(Step(output, (), (*words, "-x", "c++-header", f"{folder}/torch.h", "-o", output)))
        return folder

    @staticmethod
    def _hides_a_system_header(compiler: Compiler) -> bool:
        """A shared header is compiled without the user's folders, so they must not matter to it."""
        system = set(compiler.system_dirs.values())
        searched = [flag.path for flag in compiler.flags if flag.path and flag.path not in system]
        return any(_overlap(own, folder) for own in searched for folder in system)

    def _collect(self, folder: Path, printed: str) -> None:
        finished = _finished(folder)
        failure = "" if finished >= self._outputs.keys() else printed
        self._check_reused(failure)
        read: dict[str, list[str]] = {}
        probed: list[str] = []
        new = []
        for output, each in self._outputs.items():
            if each.reused:
                read[output] = each.places.files(each.reused.headers)
                probed += each.reused.headers["probed"]
            elif output in finished and (folder / output).exists():
                read[output] = self._reported(folder, folder / f"{output}.d", each) + read.get(
                    each.precompiled or "", []
                )
                new.append((output, each.key, each.places.record(read[output], names := self._probed(each))))
                probed += names
        record = self._places.record((file for files in read.values() for file in files), probed)
        self._check_unchanged(self._places.watched(record))
        for output, key, its_record in new:
            parts.keep(key, folder / output, its_record)
        if self._is_lean and _COMPILE_ERROR.search(failure):
            self._history.may_be_lean = False
            raise TryAgain(f"{self._project.name} did not compile with only the usual torch headers")
        self._exports["headers"] = record
        self._exports["prototypes"] = self._prototypes(folder)

    def _prototypes(self, folder: Path) -> dict[str, Any]:
        if _DESCRIBED not in _finished(folder):
            return {}
        from opkiln._sources import debug_info

        return debug_info.read(folder / _DESCRIBED)

    def _reported(self, folder: Path, depfile: Path, output: _Output) -> list[str]:
        source = output.source
        if not depfile.exists():  # a vendor's compiler may ignore -MD
            found = scan.own_headers(source.text, source.folder, output.places.own) if source else ()
            return [str(path) for path, _ in found]
        files = depfiles.reported(depfile, folder.resolve())
        depfile.unlink()
        if output.precompiled:  # clang also lists that header's own text, where it once was
            files = [file for file in files if f"/{Path(output.precompiled).parent}/" not in file]
        return [file for file in files if not (source and file == source.path)]

    @staticmethod
    def _probed(output: _Output) -> list[str]:
        if (source := output.source) is None:
            return []
        texts = [source.text, *(text for _, text in scan.own_headers(source.text, source.folder, output.places.own))]
        return [name for text in texts for name in scan.probed_names(text)]

    def _check_unchanged(self, files: list[str]) -> None:
        """The keys and digests must be of the text that the compiler saw."""
        on_disk = [each for each in self._project.sources if not each.is_written]
        earlier, edited = self._history.stamps, []
        for file in dict.fromkeys([*files, *(each.path for each in on_disk)]):
            stamp = _stamp(file)
            if stamp is None and earlier.get(file, ()) is None:
                raise BuildError(
                    f"the compiler says that it read {file}, but there is no such file, so changes to it would be "
                    "missed. Rename its folder without any backslash or other unusual character."
                )
            # A file server's clock may be ahead. A file that is as the last attempt left it has not been edited.
            if stamp is None or (stamp[0] > self._started and earlier.get(file) != stamp):
                edited.append(file)
                earlier[file] = stamp
        with contextlib.suppress(OSError):
            edited += [each.path for each in on_disk if scan.read(Path(each.path)) != each.text]
        if edited:
            raise TryAgain(f"{edited[0]} changed while {self._project.name} was being built")

    def _check_reused(self, failure: str) -> None:
        """Success proves nothing: a linker takes an emptied object for a script that asks for nothing."""
        for each in self._outputs.values():
            if each.reused and not each.reused.is_intact():
                self._history.may_reuse = False
                raise TryAgain(f"the cache changed while {self._project.name} was being built")
            if each.reused and not each.source and _DAMAGED_HEADER.search(failure):
                self._history.may_reuse = False
                folders.discard(each.reused.file.parent)
                raise TryAgain("the precompiled torch header is damaged")
