"""Runs steps in forked processes, so that one which hangs, exits or crashes is a finding and not the end."""

import contextlib
import json
import os
import select
import signal
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from opkiln import _settings
from opkiln._errors import in_words

_ANNOUNCE_AFTER = 8.0
_ORPHAN_MARGIN = 30.0


class Step(NamedTuple):
    title: str
    run: Callable[[], Any]  # gives what JSON can hold
    seconds: float  # that may pass without a sign of life
    is_needed: bool = False  # by the later steps


class Failed(NamedTuple):
    what: str  # words that follow the step's subject, unless it `raised`
    raised: bool = False


class _Line:
    """A worker's way to its parent."""

    descriptor: int | None = None
    seconds = 0.0

    def send(self, text: str) -> None:
        if self.descriptor is None:
            return
        signal.setitimer(signal.ITIMER_REAL, self.seconds + _ORPHAN_MARGIN)  # in case the parent has been killed
        with open(self.descriptor, "wb", closefd=False) as pipe:
            pipe.write(f"{text}\n".encode())


_line = _Line()


def show_life() -> None:
    _line.send("")


def _work(steps: Sequence[Step], descriptor: int, leads_group: bool) -> NoReturn:
    status = 1
    try:
        if leads_group:
            os.setsid()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):  # what a plug-in prints is no part of the report
            os.dup2(nothing, stream)
        _line.descriptor = descriptor
        for step in steps:
            _line.seconds = step.seconds
            show_life()
            try:
                _line.send(json.dumps({"value": step.run()}))
            except Exception as error:
                _line.send(json.dumps({"error": in_words(error)}))
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    finally:
        os._exit(status & 0xFF)


class _Worker:
    """After a step that ends its process, a new one takes up the rest."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.results: list[Any] = []
        self.pid = 0
        self._leads_group = _line.descriptor is None  # a worker's own workers stay in its group
        self._start()

    def _start(self) -> None:
        if len(self.results) == len(self.steps):
            return
        self._reading, writing = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about the idle threads of NumPy's BLAS
            self.pid = os.fork()
        if not self.pid:
            _work(self.steps[len(self.results) :], writing, self._leads_group)
        os.close(writing)
        self._unread, self.heard = b"", time.monotonic()

    def fileno(self) -> int:
        return self._reading

    @property
    def step(self) -> Step:
        return self.steps[len(self.results)]

    def stop(self) -> int | None:
        """Ends it, with any compiler that it left running. Gives its exit status."""
        pid, self.pid = self.pid, 0
        os.close(self._reading)
        for kill in (os.killpg, os.kill) if self._leads_group else (os.kill,):
            with contextlib.suppress(OSError):
                kill(pid, signal.SIGKILL)
        try:
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except ChildProcessError:  # SIGCHLD is ignored
            return None

    def _record(self, result: Any) -> None:
        stops_all = isinstance(result, Failed) and self.step.is_needed
        self.results += [result] * (len(self.steps) - len(self.results) if stops_all else 1)

    def _fail(self, what: str) -> None:
        self._record(Failed(what))
        self._start()

    def listen(self) -> None:
        if not (received := os.read(self._reading, 1 << 16)):
            status = self.stop()
            how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
            self._fail(f"ended the process ({how})")
            return
        *lines, self._unread = (self._unread + received).split(b"\n")
        self.heard = time.monotonic()
        for message in map(json.loads, filter(None, lines)):
            self._record(message["value"] if "value" in message else Failed(message["error"], raised=True))
            if len(self.results) == len(self.steps):
                self.stop()
                return

    def check_patience(self) -> None:
        if time.monotonic() - self.heard > self.step.seconds:
            self.stop()
            self._fail(f"did not finish in {self.step.seconds:g} s")


def run(jobs: Sequence[Sequence[Step]]) -> list[list[Any]]:
    """The jobs run side by side. Each step gives its value, or a Failed."""
    workers: list[_Worker] = []
    announced: set[str] = set()
    try:
        for steps in jobs:
            workers.append(_Worker(steps))
        while busy := [worker for worker in workers if worker.pid]:
            ready = select.select(busy, [], [], 0.1)[0]
            for worker in busy:
                if worker in ready:
                    worker.listen()
                    continue
                if time.monotonic() - worker.heard > _ANNOUNCE_AFTER and worker.step.title not in announced:
                    announced.add(worker.step.title)
                    _settings.announce(f"waiting for {worker.step.title}")
                worker.check_patience()
    finally:
        for worker in workers:
            if worker.pid:
                worker.stop()
    return [worker.results for worker in workers]
