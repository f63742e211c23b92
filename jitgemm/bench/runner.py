"""Checks and times every library's variants of one workload."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from jitgemm.bench.libraries import JITGEMM, REFERENCE, Variant, get_variants
from jitgemm.bench.operations import Arguments, ExpectedResult, Workload
from jitgemm.bench.timing import WINDOW_SECONDS, measure_min_seconds, warm_up


@dataclass(frozen=True)
class Measurement:
    library: str
    variant: str
    seconds: float


@dataclass(frozen=True)
class Failure:
    library: str
    reason: str


@dataclass(frozen=True)
class BenchmarkResult:
    workload: Workload
    measurements: list[Measurement]  # only correct variants are timed
    failures: list[Failure]

    def get_fastest(self, *libraries: str) -> Measurement | None:
        return min((x for x in self.measurements if x.library in libraries), key=attrgetter("seconds"), default=None)

    @property
    def jitgemm_measurement(self) -> Measurement | None:
        return self.get_fastest(JITGEMM)

    @property
    def fastest_baseline(self) -> Measurement | None:
        return self.get_fastest(*{x.library for x in self.measurements} - {JITGEMM, REFERENCE})

    @property
    def speedup(self) -> float | None:
        return (
            self.fastest_baseline.seconds / self.jitgemm_measurement.seconds
            if self.jitgemm_measurement and self.fastest_baseline
            else None
        )


def check_variants(
    library: str, workload: Workload, arguments: Arguments, expected: ExpectedResult
) -> Iterator[Variant | Failure]:
    """Yield each variant whose result matches `expected`, and a `Failure` for each other variant."""
    try:
        for label, call in get_variants(library, workload, arguments):
            is_correct = expected.matches(workload.convert_result(call()))
            yield (label, call) if is_correct else Failure(library, f"{label} returned an incorrect result")
    except Exception as error:  # each baseline raises its own exception type for an unsupported dtype or shape
        if library == JITGEMM:
            raise
        yield Failure(library, f"{type(error).__name__}: {error}".splitlines()[0])


def run_benchmark(workload: Workload, baselines: Iterable[str], seconds: float = WINDOW_SECONDS) -> BenchmarkResult:
    """Time each correct variant for `seconds`. The libraries run sequentially, on the same operands."""
    arguments = workload.make_arguments()
    expected = workload.compute_expected(*arguments)
    result = BenchmarkResult(workload, [], [])
    for library in (JITGEMM, *baselines):
        for variant in check_variants(library, workload, arguments, expected):
            if isinstance(variant, Failure):
                result.failures.append(variant)
                continue
            label, call = variant
            if library == JITGEMM:
                warm_up(call)
            result.measurements.append(Measurement(library, label, measure_min_seconds(call, seconds)))
    return result
