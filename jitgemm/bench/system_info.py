"""The hardware and software that a benchmark ran on."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from importlib import metadata
from typing import TypedDict

import ml_dtypes  # noqa: F401  registers the dtype name "bfloat16"
import numpy as np
from llvmlite.binding import get_host_cpu_name
from threadpoolctl import threadpool_info

from jitgemm import __version__
from jitgemm.dispatch.loader import get_kernel_loader
from jitgemm.kernels.key import KernelKey
from jitgemm.runtime.threads import get_executor, get_num_threads
from jitgemm.targets import get_active_target


class SystemInfo(TypedDict):
    """The keys are part of the command line's JSON output."""

    cpu: str
    kernels: str
    threads: int
    threading_layer: str
    blas: list[str]
    versions: dict[str, str]


def get_system_info(baselines: Iterable[str] = ()) -> SystemInfo:
    blas = [pool for pool in threadpool_info() if pool["user_api"] == "blas" and pool["internal_api"] != "jitgemm"]
    versions = {name: metadata.version(name) for name in ("numpy", "numba", *baselines)}
    return {
        "cpu": f"{platform.machine()} ({get_host_cpu_name()})",
        "kernels": get_active_target().name,
        "threads": get_num_threads(),
        "threading_layer": get_executor(),
        "blas": [" ".join(filter(None, map(x.get, ("internal_api", "version", "architecture")))) for x in blas],
        "versions": {"jitgemm": __version__, "python": platform.python_version(), **versions},
    }


def get_register_tile(dtype_name: str) -> tuple[int, int]:
    """Return (MR, NR): the row and column counts of the output tile that the microkernel accumulates in registers."""
    dtype = np.dtype(dtype_name)
    context = get_kernel_loader(KernelKey(get_active_target(), dtype, dtype, dtype, dtype)).context
    return context.tile_row_counts[context.tile_vector_count], context.tile_vector_count * context.lane_count
