"""How many compilers run at once, and what is said when one is killed."""

import os

import pytest

import opkiln
from opkiln import _machine
from opkiln._build import ninja
from opkiln._build.plan import BuildPlan, Step

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the kernel's files for a machine with 64 cores and 512 GiB."""
    monkeypatch.setattr(_machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(_machine, "_CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {512 << 20} kB"})
    return write


V2 = {"proc/self/cgroup": "0::/job/step", "cgroup/job/step/cpu.max": "max 100000", "cgroup/job/step/memory.max": "max"}
V1 = {"proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job\n0::/", "cgroup/cpu/cpu.cfs_quota_us": -1}


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        (V2, 65),
        ({"proc/meminfo": "nonsense"}, 65),
        ({"proc/meminfo": f"MemAvailable: {3 << 20} kB"}, 3),
        ({"proc/meminfo": "MemAvailable: 1000 kB"}, 1),
        ({"cgroup/cpu.max": "150000 100000"}, 3),
        ({**V2, "cgroup/job/cpu.max": "400000 100000"}, 5),
        ({**V2, "cgroup/job/memory.max": 8 * GIB, "cgroup/job/memory.current": 6 * GIB}, 2),
        (
            {
                **V2,
                "cgroup/job/memory.max": 8 * GIB,
                "cgroup/job/memory.current": 8 * GIB,
                "cgroup/job/memory.stat": f"anon {3 * GIB}\nactive_file {GIB}\ninactive_file {4 * GIB}",
            },
            5,
        ),
        ({**V1, "cgroup/cpu/job/cpu.cfs_quota_us": 300000, "cgroup/cpu/job/cpu.cfs_period_us": 100000}, 4),
        ({**V1, "cgroup/memory/job/memory.limit_in_bytes": 4 * GIB, "cgroup/memory/job/memory.usage_in_bytes": 0}, 4),
        ({**V1, "cgroup/memory/memory.limit_in_bytes": 2 * GIB, "cgroup/memory/memory.usage_in_bytes": 0}, 2),
    ],
)
def test_jobs_follow_cgroups_and_memory(machine, files, jobs):
    machine(files)
    assert ninja.jobs() == jobs


def test_jobs_follow_affinity(sandbox):
    code = """
        from opkiln import _machine
        from opkiln._build import ninja
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert _machine.usable_cores() == 1 and ninja.jobs() <= 2
        assert 0 < _machine.free_memory() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    """
    assert sandbox.run(code) == ""


def test_max_jobs_decides_unless_it_is_empty(machine, monkeypatch):
    machine({"proc/meminfo": f"MemAvailable: {2 << 20} kB"})
    for text, jobs in (("7", 7), (" 1 ", 1), ("", 2)):
        monkeypatch.setenv("MAX_JOBS", text)
        assert ninja.jobs() == jobs
    for text in ("0", "-2", "many", "2.5"):
        monkeypatch.setenv("MAX_JOBS", text)
        with pytest.raises(opkiln.SettingError, match=f"MAX_JOBS='{text}' is not a count"):
            ninja.jobs()


def test_with_little_memory_steps_run_one_at_a_time(machine, tmp_path):
    machine({"proc/meminfo": f"MemAvailable: {1 << 20} kB"})
    alone = "mkdir busy && sleep 0.1 && rmdir busy && touch $0"
    steps = [Step(name, (), ("sh", "-c", alone, name)) for name in "abc"]
    plan = BuildPlan({}, [*steps, Step("all", tuple("abc"), ("touch", "all"))], {}, tmp_path)
    assert ninja.run(plan, tmp_path)[0]


@pytest.mark.parametrize(
    "death",
    [
        "kill -9 $$",
        "exit 137",
        """exec gcc -wrapper 'sh,-c,kill -9 $$' "$@" """,  # gcc lives to tell of its cc1
    ],
)
def test_a_killed_compiler_is_recognised(sandbox, death):
    sandbox.before_compiling(death)
    error = sandbox.error()
    assert "the compiler was killed (signal 9, or status 137), which most often means that memory ran out" in error
    assert "MAX_JOBS=1" in error
    sandbox.before_compiling("")
    assert "built twice" in sandbox.run()


def test_a_compiler_killed_in_its_trial_is_recognised(sandbox):
    sandbox.before_compiling("kill -9 $$", matching="trial.c")
    assert "fails a trial build (the compiler was killed" in sandbox.error()


def test_another_failure_is_not_taken_for_a_kill(sandbox):
    sandbox.before_compiling("echo 'error: no member named Killed'; exit 1")
    assert "failed to build: error: no member named Killed" in sandbox.error()
