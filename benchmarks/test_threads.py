"""Thread scaling and launch cost: back to back, after idle gaps, and beside other thread pools and processes."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

import jitgemm
from jitgemm.bench.timing import measure_min_seconds, wait_until_idle, warm_up
from jitgemm.bench.workloads import make_batched_square, make_matmul, make_square

MAX_THREADS = jitgemm.get_num_threads()
SPLITS = {
    "batch": make_batched_square(300, 64),
    "matrix": make_square(768),
    "split-k": make_matmul((32, 100_000), (100_000, 32)),
}
needs_two_threads = pytest.mark.skipif(MAX_THREADS < 2, reason="needs two threads")

# Runs in a separate process, because the order of imports matters. Each line of input starts a round.
ROUND_SCRIPT = """
import sys
{setup}
import numpy as np
import jitgemm

jitgemm.set_num_threads({thread_count})
batch, matrix = np.ones((40, 64, 64), np.float32), np.ones((256, 256), np.float32)
for _ in sys.stdin:
    for _ in range(100):
        result, other_result = jitgemm.batch_matmul(batch, batch), {other_call}
    print(result[-1, -1, -1], float(other_result[-1, -1]), flush=True)
"""
ALTERNATIONS = {
    "numpy": ("", "matrix @ matrix"),
    "numpy-after-importing-torch": ("import torch", "matrix @ matrix"),
    "torch": ("import torch\ntensor = torch.ones(256, 256)", "tensor @ tensor"),
}


def make_timed_batch(serial_seconds):
    """Return a checked call whose batch of 32x32 matrices takes about `serial_seconds` on one thread.

    Leaves the thread count at 1.
    """

    def make_call(batch_size):
        workload = make_batched_square(batch_size, 32)
        a, b = workload.make_arguments()
        call = partial(jitgemm.batch_matmul, a, b, np.empty_like(a))
        assert workload.compute_expected(a, b).matches(call())
        warm_up(call)
        return call

    jitgemm.set_num_threads(1)
    return make_call(2 * max(1, round(serial_seconds / measure_min_seconds(make_call(40)) * 20)))


def measure_rounds(measure_call, script, process_count, expected_output, group):
    """Time one round of `script` in each of `process_count` concurrent processes."""
    start_child = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with ExitStack() as stack:
        children = [stack.enter_context(start_child([sys.executable, "-c", script])) for _ in range(process_count)]

        def run_round():
            for child in children:
                print(file=child.stdin, flush=True)
            return {child.stdout.readline().strip() for child in children}

        for _ in range(20):  # enough calls to trigger specialization
            assert run_round() == {expected_output}
        measure_call(run_round, group)


@pytest.mark.parametrize("thread_count", sorted({MAX_THREADS, *(2**i for i in range(MAX_THREADS.bit_length()))}))
@pytest.mark.parametrize("split", SPLITS)
def test_scaling(measure_workload, set_thread_count, split, thread_count):
    set_thread_count(thread_count)
    measure_workload(SPLITS[split], f"threads: {SPLITS[split]}")


@needs_two_threads
@pytest.mark.parametrize("microseconds", [10, 30])
def test_back_to_back_calls(measure_call, report_value, set_thread_count, microseconds):
    """The targets are a fixed cost of at most 2 µs, and a speedup of at least 1.7 at 30 µs."""
    call = make_timed_batch(microseconds * 1e-6)
    serial_seconds = measure_min_seconds(call)
    set_thread_count(2)
    warm_up(call)
    parallel_seconds = measure_min_seconds(call)
    report_value("speedup on two threads", serial_seconds / parallel_seconds, "x")
    report_value("fixed cost: time beyond half of the serial time", (parallel_seconds - serial_seconds / 2) * 1e6, "µs")
    measure_call(call, "threads: back-to-back calls on two threads")


@pytest.mark.parametrize("thread_count", sorted({1, MAX_THREADS}))
@pytest.mark.parametrize("microseconds", [30, 400])
@pytest.mark.parametrize(("gap_seconds", "round_count"), [(0.001, 300), (0.1, 15)], ids=["1ms", "100ms"])
def test_call_after_gap(benchmark, set_thread_count, gap_seconds, round_count, microseconds, thread_count):
    """The workers block during the gap. Compare the mean as well as the median."""
    call = make_timed_batch(microseconds * 1e-6)
    set_thread_count(thread_count)
    warm_up(call)
    benchmark.group = f"threads: {microseconds} µs of serial work after a gap of {gap_seconds * 1e3:g} ms"
    benchmark.pedantic(call, setup=partial(time.sleep, gap_seconds), rounds=round_count)


def test_idle_process(measure_workload, report_value):
    measure_workload(SPLITS["batch"], "threads: before an idle second")
    wait_until_idle()
    start_cpu_seconds = time.process_time()
    time.sleep(1)
    report_value("CPU time in an idle second", (time.process_time() - start_cpu_seconds) * 1e3, "ms")


@pytest.mark.parametrize("thread_count", sorted({1, MAX_THREADS}))
@pytest.mark.parametrize("library", ALTERNATIONS)
def test_alternating_with_other_library(measure_call, library, thread_count):
    setup, other_call = ALTERNATIONS[library]
    if "torch" in setup:
        pytest.importorskip("torch")
    script = ROUND_SCRIPT.format(setup=setup, thread_count=thread_count, other_call=other_call)
    measure_rounds(measure_call, script, 1, "64.0 256.0", f"threads: 100 alternations with {library}")


@needs_two_threads
@pytest.mark.skipif(sys.platform != "linux", reason="sets the CPU affinity")
@pytest.mark.parametrize("thread_count", [1, 2])
def test_four_processes_on_two_cores(measure_call, thread_count):
    """The target for two threads per process is at most 1.15 times the time with one."""
    setup = f"import os\nos.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[:2]})"
    script = ROUND_SCRIPT.format(setup=setup, thread_count=thread_count, other_call="matrix")
    measure_rounds(measure_call, script, 4, "64.0 1.0", "threads: 100 calls in each of four processes on two cores")
