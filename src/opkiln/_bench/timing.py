"""Times rivals fairly on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping

_WARM_UP_CALLS = 3


def race(rivals: Mapping[str, Callable[[], object]], rounds: int = 15, turn_seconds: float = 0.01) -> dict[str, float]:
    """Each rival's median seconds per call. They take turns, of at least `turn_seconds`, in a rotating order."""
    for run in rivals.values():
        for _ in range(_WARM_UP_CALLS):
            run()
    names = list(rivals)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            run, calls, elapsed, started = rivals[name], 0, 0.0, time.perf_counter()
            while not calls or elapsed < turn_seconds:
                run()
                calls, elapsed = calls + 1, time.perf_counter() - started
            samples[name].append(elapsed / calls)
    return {name: statistics.median(each) for name, each in samples.items()}
