"""Times a call in a process where several libraries have their own thread pools."""

from __future__ import annotations

import time
from collections.abc import Callable
from timeit import Timer

from jitgemm.dispatch.specialization.specializer import COMPILE_SECONDS

WINDOW_SECONDS = 0.1
WARM_UP_SECONDS = 2.5 * COMPILE_SECONDS
_SHORT_CALL_SECONDS = 1e-5  # below this, only part of a call's time counts towards specialization
_SAMPLES_PER_WINDOW = 10
_POLL_INTERVAL_SECONDS, _MAX_POLL_COUNT = 0.02, 50


def wait_until_idle() -> None:
    """Wait for idle thread pools, which spin for up to 0.1 s after a call and would slow the next library."""
    for _ in range(_MAX_POLL_COUNT):
        start_cpu_seconds = time.process_time()
        time.sleep(_POLL_INTERVAL_SECONDS)
        if time.process_time() - start_cpu_seconds < _POLL_INTERVAL_SECONDS / 10:
            return


def _collect_samples(call: Callable[[], object], seconds: float) -> list[float]:
    timer = Timer(call)
    deadline = time.perf_counter() + seconds
    samples = [timer.timeit(1)]
    while time.perf_counter() < deadline:
        call_count = 1 + int(min(seconds, WINDOW_SECONDS) / _SAMPLES_PER_WINDOW / max(samples[-1], 1e-7))
        samples.append(timer.timeit(call_count) / call_count)
    return samples


def warm_up(call: Callable[[], object]) -> None:
    """Repeat a jitgemm call until it uses the kernel that a long-running program would, specialized if profitable."""
    call()
    if min(_collect_samples(call, WARM_UP_SECONDS)) < _SHORT_CALL_SECONDS:
        _collect_samples(call, WARM_UP_SECONDS)


def measure_min_seconds(call: Callable[[], object], seconds: float = WINDOW_SECONDS) -> float:
    """Return the minimum seconds per call over samples of about 10 ms, collected for a total of `seconds`."""
    wait_until_idle()
    first, *remaining = _collect_samples(call, seconds)
    return min(remaining, default=first)
