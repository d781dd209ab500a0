"""Times rivals fairly on a machine whose speed drifts."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Run = Callable[[], object]
Turn = Callable[[Run, float], float]  # runs a rival for about so many seconds, and returns its seconds per call

_WARM_UP_CALLS = 3
_MOST_QUEUED = 500  # calls; a device's queue is not endless


def host_turn(run: Run, seconds: float) -> float:
    calls, elapsed, started = 0, 0.0, time.perf_counter()
    while not calls or elapsed < seconds:
        run()
        calls, elapsed = calls + 1, time.perf_counter() - started
    return elapsed / calls


def device_turn(module: Any) -> Turn:
    """Times by the device's own events. `module` is torch.cuda or its like."""

    def each_of(run: Run, calls: int) -> float:
        start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
        module.synchronize()
        run()  # keeps the device busy while the host prepares the first call that counts
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return max(float(start.elapsed_time(end)) / 1e3 / calls, 1e-9)

    return lambda run, seconds: each_of(run, min(math.ceil(seconds / each_of(run, 1)), _MOST_QUEUED))


def race(
    rivals: Mapping[str, Run], rounds: int = 15, turn_seconds: float = 0.01, turn: Turn = host_turn
) -> dict[str, float]:
    """Each rival's median seconds per call. They take turns, of at least `turn_seconds`, in a rotating order."""
    for run in rivals.values():
        for _ in range(_WARM_UP_CALLS):
            run()
    names = list(rivals)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            samples[name].append(turn(rivals[name], turn_seconds))
    return {name: statistics.median(each) for name, each in samples.items()}
