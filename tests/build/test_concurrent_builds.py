"""Several processes and one cache, with builds that fail, hang or are killed."""

import os
import re
import signal
from pathlib import Path

import pytest

from opkiln._build import pruning
from processes import is_running, wait_until


def test_a_compile_error_reaches_every_process_as_the_same_short_message(sandbox):
    sandbox.before_compiling("echo 'int broken = ;' >> kernels0.c")
    processes = [sandbox.start() for _ in range(4)]
    [message] = {each.finish(1).rpartition("opkiln._errors.")[2] for each in processes}
    problem, advice = message.splitlines()
    assert re.fullmatch(r"BuildError: twice for cpu \(.+\) failed to build: kernels0.c:.*error: expected.*", problem)
    assert "int broken = ;" in Path(re.search(r"The log is (.+\.log)", advice)[1]).read_text()


def test_a_retry_works_in_the_same_interpreter_after_a_repair(sandbox):
    sandbox.before_compiling("exit 1")
    output = sandbox.run("""
        try:
            use()
        except opkiln.BuildError:
            print("failed first")
        open("hook", "w").close()
        use()
    """)
    assert "failed first" in output


def test_eight_cold_loads_compile_once(sandbox):
    outputs = [each.finish() for each in [sandbox.start() for _ in range(8)]]
    assert [sandbox.compiles(name) for name in ("trial.c", "kernels0.c -o")] == [1, 1]
    assert "".join(outputs).count("built twice") == 1


@pytest.mark.parametrize("fault", [None, "ENOLCK", "ESTALE"])
def test_eight_cold_loads_succeed_without_working_locks(sandbox, fault):
    sandbox.run("assert opkiln.get_builder(twice).is_compatible()")
    # Nobody finishes before a second build has begun, which a working lock would prevent.
    calls = sandbox.folder / "calls"
    sandbox.before_compiling(f"until [ $(grep -c 'kernels0.c -o' '{calls}') -gt 1 ]; do sleep 0.05; done")
    broken_locks = f"""
        import errno, fcntl
        def flock(*_):
            if {fault!r}:
                raise OSError(getattr(errno, {fault!r}), "no locks here")
        fcntl.flock = flock
    """
    for process in [sandbox.start(before=broken_locks) for _ in range(8)]:
        process.finish()
    assert sandbox.compiles() > 1
    assert (sandbox.entry() / "library.so").exists()
    assert not list(sandbox.cache.glob("building/*"))


def leftovers(sandbox):
    return [*sandbox.cache.glob("building/*"), *sandbox.cache.glob("locks/*")]


class HeldBuild:
    """A process whose compiler waits until `release`. Later compiles are not held."""

    def __init__(self, sandbox, code="use()"):
        self._gate = gate = sandbox.folder / "gate"
        sandbox.before_compiling(f"echo $$ > '{gate}'; while [ -e '{gate}' ]; do sleep 0.05; done")
        self.process = sandbox.start(code)
        self.compiler = int(wait_until(lambda: gate.exists() and gate.read_text()))
        sandbox.before_compiling("")

    def release(self):
        self._gate.unlink(missing_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()


@pytest.mark.parametrize("compiler_survives", [False, True])
def test_the_next_load_finishes_after_a_builder_is_killed(sandbox, own_cache, compiler_survives):
    with HeldBuild(sandbox) as held:
        if compiler_survives:
            os.kill(held.process.pid, signal.SIGKILL)
        else:
            os.killpg(held.process.pid, signal.SIGKILL)
            os.kill(held.compiler, signal.SIGKILL)
        held.process.finish(-signal.SIGKILL)
        if not compiler_survives:
            assert len(leftovers(sandbox)) == 3
            assert pruning.prune(3600) == 0 and not leftovers(sandbox)
        assert "stuck" not in sandbox.run()
        assert is_running(held.compiler) == compiler_survives
    wait_until(lambda: not is_running(held.compiler))
    sandbox.run()
    assert sandbox.compiles() == 2


def test_prune_removes_a_folder_that_a_killed_builders_compiler_still_writes_to(sandbox, own_cache, monkeypatch):
    with HeldBuild(sandbox) as held:
        os.killpg(held.process.pid, signal.SIGKILL)
        held.process.finish(-signal.SIGKILL)
        [folder] = sandbox.cache.glob("building/*")
        rmdir, inode, written = os.rmdir, folder.stat().st_ino, []

        def after_a_late_write(path, *, dir_fd=None):
            if not written and os.stat(path, dir_fd=dir_fd).st_ino == inode:
                written.append(Path(f"/proc/{held.compiler}/cwd/late.o").touch())
            rmdir(path, dir_fd=dir_fd)

        monkeypatch.setattr(os, "rmdir", after_a_late_write)
        pruning.prune(3600)
        assert written and not leftovers(sandbox)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to python", "to its group"])
def test_ctrl_c_ends_the_compiler_and_leaves_nothing(sandbox, send):
    # A suite that runs in the background inherits SIGINT as ignored.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); use()"
    with HeldBuild(sandbox, code) as held:
        send(held.process.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in held.process.finish(-signal.SIGINT)
        wait_until(lambda: not is_running(held.compiler))
    assert not leftovers(sandbox)
    assert "built twice" in sandbox.run()


def test_a_waiter_names_the_builder_and_uses_its_result(sandbox, own_cache):
    with HeldBuild(sandbox) as held:
        pruning.prune(3600)  # which must spare its folder and its lock
        waiter = sandbox.start()
        wait_until(lambda: f"waiting for process {held.process.pid} on " in waiter.output)
    held.process.finish()
    waiter.finish()
    assert sandbox.compiles() == 1


def test_a_stopped_builder_is_passed_and_still_finishes_when_resumed(sandbox):
    with HeldBuild(sandbox) as held:
        os.kill(held.process.pid, signal.SIGSTOP)
        assert re.search(f"process {held.process.pid} on .* seems stuck", sandbox.run())
        os.kill(held.process.pid, signal.SIGCONT)
    held.process.finish()


def test_a_forked_child_that_inherited_the_lock_hangs_nobody(sandbox):
    # C's fork runs none of Python's handlers, so the child really keeps the lock.
    code = """
        import ctypes, signal
        def fork(*_):
            libc = ctypes.PyDLL(None)
            if libc.fork() == 0:
                libc.pause()
            os._exit(0)
        signal.signal(signal.SIGUSR1, fork)
        use()
    """
    with HeldBuild(sandbox, code) as held:
        os.kill(held.process.pid, signal.SIGUSR1)
        held.process.finish()
        output = sandbox.run()
    assert "seems stuck" in output
    assert "built twice" in output


def test_a_child_forked_during_a_build_can_use_the_op(sandbox):
    code = """
        import threading
        threading.Thread(target=use).start()
        while not os.path.exists("fork"):
            threading.Event().wait(0.02)
        if (child := os.fork()) == 0:
            use()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    with HeldBuild(sandbox, code) as held:
        (sandbox.folder / "fork").touch()
        wait_until(lambda: "waiting for" in held.process.output or not is_running(held.process.pid))
    held.process.finish()
    assert sandbox.compiles() == 1
