"""Specialized macrokernels that read the strided rows of a tiny B in place."""

import numpy as np
import pytest

from jitgemm import batch_matmul, gemm, plan
from jitgemm.kernels.context import KernelSlot
from tests.support.cases import copy_next_to_guard_pages
from tests.support.dispatcher import plan_descriptor, use_cpu_target
from tests.support.operands import make_exact_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close


@pytest.mark.parametrize(
    ("target_name", "dtype", "m", "k", "n"),
    [
        ("avx2", "float32", 3, 3, 3),
        ("avx2", "float64", 7, 6, 7),
        ("avx2", "complex64", 2, 2, 2),
        ("avx512", "float32", 5, 4, 6),
        ("baseline", "float64", 7, 5, 7),
        ("neon", "int32", 3, 4, 5),
    ],
)
def test_same_bits_as_the_generic_kernel(rng, target_name, dtype, m, k, n):
    operands = make_random_array(rng, (101, m, k), dtype), make_random_array(rng, (101, n, k), dtype)
    with use_cpu_target(target_name):
        for a, transposed_b in copy_next_to_guard_pages(*operands):
            b = transposed_b.mT
            assert (
                plan_descriptor(batch_matmul, a, b, is_specialized=True).macrokernel_slot
                == KernelSlot.MACROKERNEL_N_STRIDED
            )
            expected = batch_matmul(a, b)
            assert_matmul_close(expected, a, b)
            assert_bitwise_equal(plan(a, b)(a, b), expected)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("overwritten", [0, 1, 2])
def test_out_may_be_an_operand(rng, overwritten, step):
    a, b, c = operands = make_exact_array(rng, (3, 500, 4 * step, 4))[:, :, ::step]
    expected, out = a @ b.mT + c, operands[overwritten]
    product = plan(a, b.mT, c, out=out)
    assert (
        plan_descriptor(gemm, a, b.mT, c, out=out, is_specialized=True).macrokernel_slot
        == KernelSlot.MACROKERNEL_N_STRIDED_FUSED
    )
    np.testing.assert_array_equal(product(a, b.mT, c, out=out), expected)
