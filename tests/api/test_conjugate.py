"""`conjugate_a` and `conjugate_b`."""

import numpy as np
import pytest

from jitgemm import batch_matmul, gemm, pack, plan
from tests.support.cases import make_gemm_cases
from tests.support.memory import measure_peak_bytes
from tests.support.operands import make_exact_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close


@pytest.mark.parametrize(("conjugate_a", "conjugate_b"), [(True, False), (False, True), (True, True)])
def test_every_strategy(rng, conjugate_a, conjugate_b):
    for case in make_gemm_cases("complex64").values():
        a, b = case.make_operands(rng, "complex64", make_values=make_exact_array)
        values, out = b.unpack() if case.is_packed else b, case.make_poisoned_output("complex64")
        batch_matmul(a, b, out, conjugate_a=conjugate_a, conjugate_b=conjugate_b)
        assert np.array_equal(out, (a.conj() if conjugate_a else a) @ (values.conj() if conjugate_b else values))


def test_vectors_transposes_and_epilogue(rng):
    a, b, c = make_random_array(rng, (3, 9, 9), np.complex64)
    assert_matmul_close(batch_matmul(a[0], b[0], conjugate_a=True), a[0].conj(), b[0])
    assert_matmul_close(batch_matmul(a, b, transpose_a=True, conjugate_a=True), a.conj().T, b)
    assert_matmul_close(batch_matmul(a, b, transpose_a=True), a.T, b)
    result = gemm(a, b, c, alpha=1j, beta=2 - 1j, transpose_b=True, conjugate_b=True)
    assert_matmul_close(result, a, b.conj().T, c, alpha=1j, beta=2 - 1j)
    assert_bitwise_equal(plan(a, b, conjugate_a=True)(a, b), batch_matmul(a, b, conjugate_a=True))


def test_real_and_converted_operands(rng):
    x, z = make_random_array(rng, (9, 9)), make_random_array(rng, (9, 9), np.complex64)
    options = {"conjugate_a": True, "conjugate_b": True}
    assert_bitwise_equal(batch_matmul(x, x, **options), batch_matmul(x, x))
    assert_matmul_close(batch_matmul(x, pack(z), **options), x, z.conj())
    assert_matmul_close(batch_matmul(z.astype(">c16"), x, dtype=np.complex64, **options), z.conj(), x)


@pytest.mark.parametrize("dtype", [object, np.clongdouble])
def test_dtypes_without_kernel(dtype):
    a, b = np.array([[1 + 2j]], dtype), np.array([[3j]], dtype)
    assert batch_matmul(a, b, conjugate_a=True) == gemm(a, b, conjugate_a=True) == (1 - 2j) * 3j
    assert batch_matmul(a, b, conjugate_b=True) == (1 + 2j) * -3j


def test_operand_is_not_copied(rng):
    a, b, out = make_random_array(rng, (3, 100, 100), np.complex64)
    assert measure_peak_bytes(lambda: batch_matmul(a, b, out, conjugate_a=True)) < a.nbytes // 8
