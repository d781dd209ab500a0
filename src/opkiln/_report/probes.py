"""How the report asks compilers and frameworks: as a build does, but with less patience and more memory."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Literal

from opkiln import _registry, _settings
from opkiln._backend.builder import OpBuilder
from opkiln._build import notes, trials
from opkiln._build.plan import key_of
from opkiln._errors import OpkilnError, in_words, is_absent
from opkiln._report import workers
from opkiln._report.packages import origin
from opkiln._version import VERSION

_QUICK_FAILURE = 0.2  # seconds. One that costs less is simply tried again
_FAILURE_LASTS = 3600
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_IMPORT_SETTINGS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH", _AUTOLOAD)


class Watcher(trials.Watcher):
    """A build never remembers a failed trial. The report remembers slow ones, and says when it has."""

    def __init__(self, seconds: float, retries_failures: bool, retries_passes: bool) -> None:
        self.seconds, self._retries_failures, self._retries_passes = seconds, retries_failures, retries_passes
        self.candidates: list[dict[str, str]] = []
        self.recalled_a_failure = False
        self._answers: dict[str, Any] = {}

    def limit(self, seconds: float) -> float:
        workers.show_life()
        return min(seconds, self.seconds)

    def recall(self, key: str, ask: Callable[[], Any]) -> Any:
        if key not in self._answers:
            self._answers[key] = self._answer(key, ask)
        if isinstance(answer := self._answers[key], trials.Unusable):
            raise answer
        return answer

    def _answer(self, key: str, ask: Callable[[], Any]) -> Any:
        failure_key = key_of("failure", key, list(map(_settings.setting, _SEARCH_PATHS)))
        if not self._retries_failures and not list(notes.read(trials.SECTION, key)):
            for failure in notes.read(trials.SECTION, failure_key):
                had_as_long = failure["seconds"] >= self.seconds or not failure["timed_out"]
                if had_as_long and 0 <= time.time() - failure["at"] < _FAILURE_LASTS:
                    self.recalled_a_failure = True
                    return trials.Unusable(failure["problem"])
        if self._retries_passes:
            trials.forget(key)
        trials.forget(failure_key)
        started = time.monotonic()
        try:
            return ask()
        except trials.Unusable as problem:
            if (took := time.monotonic() - started) > _QUICK_FAILURE:
                failure = {"problem": str(problem), "seconds": self.seconds, "timed_out": took >= self.seconds}
                with contextlib.suppress(OSError):
                    notes.write(trials.SECTION, failure_key, failure | {"at": time.time()})
            return problem

    def weighed(self, candidate: str, verdict: Literal["taken", "refused", "not needed"], reason: str) -> None:
        if not candidate:  # a backend words its own refusals, as "NAME is ..." or "NAME needs ..."
            cut = min((at for verb in (" is ", " needs ") if (at := reason.find(verb)) > 0), default=reason.find(" "))
            candidate, reason = reason[:cut], reason[cut + 1 :]
        if (entry := {"name": candidate, "verdict": verdict, "reason": reason}) not in self.candidates:
            self.candidates.append(entry)

    def unneeded(self, candidates: Iterable[object]) -> None:
        if not any(each["verdict"] == "not needed" for each in self.candidates):
            with contextlib.suppress(OpkilnError):
                for candidate in candidates:
                    self.weighed(str(candidate), "not needed", "an earlier one works")


def _imported(packages: list[str], then: Callable[[], Any], autoload: bool) -> dict[str, Any]:
    if not autoload:
        os.environ[_AUTOLOAD] = "0"
    try:
        for package in packages:
            import_module(package)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if is_absent(error, package):
            return {"problem": f"{package} is not installed"}
        return {"problem": in_words(cause).strip().splitlines()[0][:300]}
    return {"answer": then()}


def _after_importing(packages: list[str], question: object, then: Callable[[], Any], seconds: float) -> Any:
    """What `then` gives in a process that has imported these. That takes seconds, so it is remembered."""

    def attempt(autoload: bool) -> dict[str, Any]:
        workers.show_life()
        [[result]] = workers.run([[workers.Step("torch", lambda: _imported(packages, then, autoload), seconds)]])
        if isinstance(result, workers.Failed):
            return {"problem": result.what if result.raised else f"it {result.what}"}
        return dict(result)

    def ask(folder: Path) -> Any:
        if "answer" in (result := attempt(True)):
            return result["answer"]
        problem = result["problem"].rstrip(".")
        extensions = sorted({each.module.partition(".")[0] for each in metadata.entry_points(group="torch.backends")})
        if packages == ["torch"] and extensions and "answer" in attempt(False):
            script = "Run `source set_env.sh` in CANN's folder" if "torch_npu" in extensions else "Set up its toolkit"
            raise trials.Unusable(
                f"{' or '.join(extensions)} breaks `import torch` ({problem}). "
                f"{script}, or set {_AUTOLOAD}=0 to use torch alone."
            )
        raise trials.Unusable(f"{packages[-1]} cannot be imported ({problem}). Install it again, or mend that cause.")

    origins = list(filter(None, (origin(each) or origin(each.partition(".")[0]) for each in packages)))
    searched = [Path(each) for each in (_settings.setting("LD_LIBRARY_PATH") or "").split(os.pathsep) if each]
    # A folder's stamp changes when anything is installed in it.
    places = [*origins, *(each.parent.parent for each in origins), *searched, Path("/etc/ld.so.cache")]
    stamps = trials.stamps(place for place in places if os.access(place, os.F_OK))
    settings = list(map(_settings.setting, _IMPORT_SETTINGS))
    path = [each for each in sys.path if each not in ("", str(Path.cwd()))]
    return trials.remembered(key_of("import", VERSION, sys.executable, path, packages, question, stamps, settings), ask)


def torch_problem(seconds: float) -> str | None:
    """Why torch, which is installed, cannot be imported."""
    if "torch" in sys.modules or not origin("torch"):
        return None
    try:
        _after_importing(["torch"], None, lambda: None, seconds)
    except trials.Unusable as problem:
        return str(problem)
    return None


def vendor_ops(backend: type[OpBuilder], seconds: float) -> dict[str, str]:
    """The vendor's name for each of opkiln's own ops that it has. Raises Unusable without the backend's framework."""
    if not origin("torch") and any(origin(name) for name in _registry.names(_registry.ADAPTERS) if name != "numpy"):
        return {}  # another framework may make the tensors, and vendor ops are torch's
    packages = list(filter(None, ["torch", getattr(backend, "torch_package", None)]))
    for package in packages:
        # A package can make a submodule that no file shows, so then only the import can tell.
        if package not in sys.modules and not (origin(package) or origin(package.partition(".")[0])):
            raise trials.Unusable(f"{backend.backend} devices need {package}, which is not installed. Install it.")

    def names() -> dict[str, str]:
        ops = [op for name in own_ops() for op in _registry.catalogue_op(name)._ops]
        return {f"{op.__module__}:{op.__name__}": vendor.name for op in ops if (vendor := backend.vendor_op(op))}

    if len(packages) == 1 and not backend.vendor_ops_first and "vendor_op" not in vars(backend):
        return {}
    return dict(_after_importing(packages, backend.backend, names, seconds))


def own_ops() -> list[str]:
    return [name for group, name in _registry._own() if group == _registry.OPS]
