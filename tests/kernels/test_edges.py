"""Every strategy at sizes 0, 1 and around each block boundary, against the reference kernel.

Outputs are poisoned, and operands adjoin guard pages, and the planner and the driver run in the checked mode.
"""

import numpy as np
import pytest

import jitgemm
from jitgemm.planner.strategy import STRATEGIES
from tests.support.cases import (
    assert_matches_reference_kernel,
    check_matmul,
    check_quantized_matmul,
    generate_boundary_cases,
)
from tests.support.dispatcher import record_descriptors, use_checked_kernels
from tests.support.operands import KERNEL_DTYPES, LAYOUTS, make_exact_array, make_poisoned_array


@pytest.fixture(autouse=True)
def _use_checked_kernels():
    with use_checked_kernels():
        yield


def test_float32_at_every_boundary_of_every_strategy(rng):
    with record_descriptors() as descriptors:
        for case in generate_boundary_cases(np.float32):
            check_matmul(rng, case, np.float32)
    assert {descriptor.strategy for descriptor in descriptors} == set(STRATEGIES)
    for field_name in ("batch_block_count", "m_block_count", "n_block_count", "split_k_count"):
        assert any(getattr(descriptor.tasks, field_name) > 1 for descriptor in descriptors), (
            f"no descriptor has {field_name} > 1"
        )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("k", "b_layout"), [(200, "transposed"), (900, "contiguous")])
def test_broadcast_b_is_packed_for_batch_that_cannot_merge_into_m(rng, dtype, k, b_layout):
    a, b = make_exact_array(rng, (41, 5, k), dtype)[:, :3], LAYOUTS[b_layout](make_exact_array(rng, (k, 1500), dtype))
    with record_descriptors() as descriptors:
        assert_matches_reference_kernel(jitgemm.batch_matmul(a, b, make_poisoned_array((41, 3, 1500), dtype)), a, b)
    if dtype == "float32":
        assert descriptors[0].params.batch_size > 1
        assert descriptors[0].tasks.n_block_count > 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128"])
def test_large_transposed_a_is_packed_row_major(rng, dtype):
    a, b = make_exact_array(rng, (803, 599), dtype).T, make_exact_array(rng, (803, 701), dtype)
    with record_descriptors() as descriptors:
        assert_matches_reference_kernel(jitgemm.batch_matmul(a, b, make_poisoned_array((599, 701), dtype)), a, b)
    if dtype != "float16":  # float16 row blocks may be short enough to be packed column-major
        assert descriptors[0].params.a.col_stride < descriptors[0].params.a.row_stride


# Unsigned types share the microkernels of the signed ones.
@pytest.mark.parametrize("dtype", [x for x in KERNEL_DTYPES if x.kind != "u" and x != np.float32], ids=str)
def test_other_dtypes_at_boundaries(rng, dtype):
    for case in generate_boundary_cases(dtype, sampling_interval=4):
        check_matmul(rng, case, dtype)


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [("uint8", "int8"), ("int8", "uint8")])
def test_quantized_matmul_at_boundaries(rng, a_dtype, b_dtype):
    for case in generate_boundary_cases(b_dtype, is_quantized=True, sampling_interval=4):
        check_quantized_matmul(rng, case, a_dtype, b_dtype)
