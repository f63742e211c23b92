"""Benchmark jitgemm against NumPy and the other installed peer libraries, and check every result."""

from __future__ import annotations

import argparse
import json
import math
import re
from dataclasses import asdict
from statistics import geometric_mean

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from jitgemm.api.describe import describe
from jitgemm.bench.libraries import BASELINES, JITGEMM, REFERENCE, get_installed_baselines
from jitgemm.bench.operations import Workload
from jitgemm.bench.runner import BenchmarkResult, Measurement, run_benchmark
from jitgemm.bench.system_info import SystemInfo, get_system_info
from jitgemm.bench.timing import WINDOW_SECONDS
from jitgemm.bench.workloads import FAMILIES, ITEM_FAMILIES, PROGRAM_FAMILIES, make_matmul
from jitgemm.spec.dtypes import has_kernel
from jitgemm.spec.shapes import Shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "work",
        nargs="*",
        help=f"shapes such as 1000x8x8@8x4, or families: {', '.join(FAMILIES)}, all (default: the first of each)",
    )
    parser.add_argument("--dtype", help="the dtype of the given shapes (default: float32)")
    parser.add_argument(
        "--peer", action="append", choices=BASELINES, help="compare against this library only; may be repeated"
    )
    parser.add_argument(
        "--seconds", type=float, default=WINDOW_SECONDS, help="measurement time per variant (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every measurement, instead of a table")


def run(args: argparse.Namespace) -> int:
    workloads = _select_workloads(args.work, args.dtype)
    baselines = list(dict.fromkeys(args.peer or get_installed_baselines()))
    if missing := sorted(set(baselines) - set(get_installed_baselines())):
        raise ValueError(f"--peer names a library that is not installed: {', '.join(missing)}")
    if not 0 < args.seconds < math.inf:
        raise ValueError(f"--seconds must be a positive number, not {args.seconds}")
    system_info = get_system_info(baselines)
    progress = Console(stderr=True, markup=False, highlight=False)
    results: list[tuple[str, BenchmarkResult]] = []
    # A progress bar that refreshed itself would take the GIL from the calls being timed.
    for family, workload in track(
        workloads, "Compiling and timing", console=progress, auto_refresh=False, transient=True
    ):
        if not progress.is_terminal:
            progress.print(f"[{len(results) + 1}/{len(workloads)}] {workload}", soft_wrap=True)
        times_reference = family not in FAMILIES or workload is FAMILIES[family][0]
        results.append((family, run_benchmark(workload, baselines + [REFERENCE] * times_reference, args.seconds)))
    if args.json:
        records = [_make_json_record(*x) for x in results]
        print(json.dumps({"machine": system_info, "speedups": _summarize(results), "results": records}, indent=2))
    else:
        Console().print(_make_table(system_info, baselines, results))
    if incorrect := [str(result.workload) for _, result in results if not result.jitgemm_measurement]:
        raise ValueError(f"{JITGEMM} returned an incorrect result for {'; '.join(incorrect)}")
    return 0


def _select_workloads(names: list[str], dtype: str | None) -> list[tuple[str, Workload]]:
    if dtype and not any("@" in name for name in names):
        raise ValueError("--dtype applies to given shapes, such as 1000x8x8@8x4, and there are none")
    workloads = []
    for name in names:
        if name in FAMILIES or name == "all":
            workloads += [(family, x) for family in FAMILIES if name in (family, "all") for x in FAMILIES[family]]
        else:
            workloads.append(("given", _parse_workload(name, np.dtype(dtype or "float32"))))
    return workloads or [(family, members[0]) for family, members in FAMILIES.items()]


def _parse_workload(shapes_string: str, dtype: np.dtype) -> Workload:
    if not re.fullmatch(r"\d+(x\d+)*@\d+(x\d+)*", shapes_string):
        families = ", ".join(FAMILIES)
        raise ValueError(f"{shapes_string!r} is neither two shapes, such as 1000x8x8@8x4, nor one of {families}, all")
    if not has_kernel(dtype):
        raise TypeError(f"there is no kernel for --dtype {dtype}")
    a, b = map(_parse_shape, shapes_string.split("@"))
    describe(a, b)  # raises if the shapes are incompatible
    return make_matmul(a, b, dtype.name)


def _parse_shape(shape_string: str) -> Shape:
    return tuple(map(int, shape_string.split("x")))


def _get_category(family: str) -> str:
    if family in ITEM_FAMILIES:
        return "functions"
    return "programs" if family in PROGRAM_FAMILIES else "products"


def _summarize(results: list[tuple[str, BenchmarkResult]]) -> dict[str, float]:
    """Return the geometric mean of the speedups in each category that has any."""
    speedups: dict[str, list[float]] = {}
    for family, result in results:
        if result.speedup:
            speedups.setdefault(_get_category(family), []).append(result.speedup)
    return {category: geometric_mean(values) for category, values in speedups.items()}


def _make_json_record(family: str, result: BenchmarkResult) -> dict[str, object]:
    reference = result.get_fastest(REFERENCE)
    measurements = [x for x in result.measurements if x is not reference]
    return {
        "family": family,
        "category": _get_category(family),
        "workload": str(result.workload),
        "flops": result.workload.flops,
        "speedup": result.speedup,
        "fastest_peer": result.fastest_baseline and result.fastest_baseline.library,
        "times": [{"library": x.library, "way": x.variant, "seconds": x.seconds} for x in measurements],
        "reference_seconds": reference and reference.seconds,
        "faults": [asdict(x) for x in result.failures],
    }


def _make_table(system_info: SystemInfo, baselines: list[str], results: list[tuple[str, BenchmarkResult]]) -> Table:
    table = Table(
        Column("family", no_wrap=True),
        Column("workload", overflow="fold"),
        Column(JITGEMM, justify="right", no_wrap=True),
        Column("fastest peer", justify="right", no_wrap=True),
        Column("", no_wrap=True),
        Column("ratio", justify="right", no_wrap=True),
        title=f"{system_info['cpu']}, {system_info['kernels']} kernels, threads: {system_info['threads']}",
        caption=f"Peers: {', '.join(baselines)}. Only correct results are timed. Other CPU load distorts the timings.",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for family, result in results:
        baseline = result.fastest_baseline
        jitgemm_cell = _format_duration(result.jitgemm_measurement) if result.jitgemm_measurement else "[red]incorrect"
        baseline_cells = (_format_duration(baseline), baseline.library) if baseline else ("", "none")
        table.add_row(family, str(result.workload), jitgemm_cell, *baseline_cells, _format_speedup(result.speedup))
        if reference := result.get_fastest(REFERENCE):
            table.add_row("", "  on the reference kernel", _format_duration(reference), style="dim")
    if len(results) > 1:
        for category, speedup in _summarize(results).items():
            table.add_row(category, "geometric mean", "", "", "", _format_speedup(speedup), style="bold")
    return table


def _format_duration(measurement: Measurement) -> str:
    scale, unit = next((x for x in ((1e6, "µs"), (1e3, "ms")) if measurement.seconds * x[0] < 999.5), (1, "s"))
    return f"{measurement.seconds * scale:.3g} {unit}"


def _format_speedup(speedup: float | None) -> str:
    return "" if speedup is None else f"[{'green' if speedup >= 1 else 'red'}]{speedup:.2f}x"
