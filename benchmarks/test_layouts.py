"""The cost of each memory layout, per dtype."""

import pytest

from jitgemm.bench.workloads import make_batched_square


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "batch-last", "stepped"])
@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "bfloat16", "complex64", "int8", "int16", "int32", "int64", "bool"]
)
def test_layout(measure_workload, dtype, layout):
    measure_workload(make_batched_square(500, 24, dtype, layout), f"layouts: {make_batched_square(500, 24, dtype)}")
