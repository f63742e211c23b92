"""Run with `pytest benchmarks`, on an otherwise idle machine. Results are checked; times are only reported.

`--benchmark-max-time=0.1` makes a run about three times shorter, and `-k` selects a family or a library.
"""

import pytest

import jitgemm
from jitgemm.bench.libraries import JITGEMM
from jitgemm.bench.runner import Failure, check_variants
from jitgemm.bench.timing import measure_min_seconds, wait_until_idle, warm_up

_REPORTS = pytest.StashKey[list[str]]()


@pytest.fixture
def measure_call(benchmark):
    """`measure_call(call, group, specialize=False)` times `call()` once other libraries' threads are idle.

    Check its result first. Calls of one group share a table. Pass `specialize=True` to repeat a
    jitgemm call beforehand, until it uses its specialized kernel.
    """

    def measure_call(call, group, specialize=False):
        benchmark.group = group
        if specialize and benchmark.enabled:
            warm_up(call)
        wait_until_idle()
        return benchmark(call)

    return measure_call


@pytest.fixture
def measure_workload(benchmark, measure_call):
    """Times a library's fastest correct variant of a workload. A baseline without one is skipped."""

    def measure_workload(workload, group, library=JITGEMM):
        arguments = workload.make_arguments()
        variants = list(check_variants(library, workload, arguments, workload.compute_expected(*arguments)))
        correct_variants = [variant for variant in variants if not isinstance(variant, Failure)]
        if not correct_variants and library != JITGEMM:
            pytest.skip(f"{library} has no correct variant for this workload")
        assert correct_variants, variants
        label, call = (
            correct_variants[0]
            if len(correct_variants) == 1
            else min(correct_variants, key=lambda variant: measure_min_seconds(variant[1]))
        )
        benchmark.extra_info.update(way=label, flops=workload.flops)
        measure_call(call, group, specialize=library == JITGEMM)

    return measure_workload


@pytest.fixture
def report_value(benchmark, request):
    """Prints a derived figure or a memory size below the tables, and saves it with the timings."""

    def report_value(name, value, unit):
        benchmark.extra_info[f"{name} ({unit})"] = value
        request.config.stash.setdefault(_REPORTS, []).append(f"{value:8.2f} {unit:<3}{name}  {request.node.name}")

    return report_value


@pytest.fixture
def set_thread_count():
    """`jitgemm.set_num_threads`, restored after the test."""
    thread_count = jitgemm.get_num_threads()
    yield jitgemm.set_num_threads
    jitgemm.set_num_threads(thread_count)


def pytest_terminal_summary(terminalreporter, config):
    if reports := config.stash.get(_REPORTS, []):
        terminalreporter.section("other measurements", sep="-")
        terminalreporter.line("\n".join(reports))
