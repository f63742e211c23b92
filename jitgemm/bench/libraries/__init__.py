"""Each library's implementations of the workloads, written as an experienced user would write them.

A module defines `get_<operation>_variants` for each operation that its library supports, which yields
every competitive implementation. Conversion to the library's array type and prepacking of weights are
not timed; allocation of the result is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec

from jitgemm.bench.operations import Arguments, Workload

Variant = tuple[str, Callable[[], object]]  # a label and the call to time
JITGEMM = "jitgemm"
REFERENCE = "reference"
BASELINES = ("numpy", "numba", "torch", "onnxruntime", "jax")


def get_installed_baselines() -> list[str]:
    return [name for name in BASELINES if find_spec(name)]


def get_variants(library: str, workload: Workload, arguments: Arguments) -> Iterator[Variant]:
    function = getattr(import_module(f"{__name__}.with_{library}"), f"get_{workload.operation}_variants", None)
    if function:
        yield from function(*arguments)
