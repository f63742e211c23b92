"""`gemm` with `alpha = beta = 1`, where the microkernel adds `c` and applies relu in registers."""

import itertools

import numpy as np
import pytest

from jitgemm import gemm, pack, plan, set_num_threads
from tests.support.cases import copy_next_to_guard_pages, make_gemm_cases
from tests.support.dispatcher import plan_descriptor, use_cpu_target
from tests.support.operands import LAYOUTS, make_exact_array, make_poisoned_array, make_random_array
from tests.support.reference import apply_activation, assert_bitwise_equal, assert_matmul_close


def check_addends(rng, dtype, activation):
    for case in make_gemm_cases(dtype).values():
        a, b = case.make_operands(rng, dtype, make_values=make_exact_array)
        product = a @ (b.unpack() if case.is_packed else b)
        for c_shape in itertools.product(*((1, size) for size in product.shape)):
            c = make_exact_array(rng, c_shape, dtype)
            for addend, out in copy_next_to_guard_pages(c, case.make_poisoned_output(dtype)):
                gemm(a, b, addend, activation=activation, out=out)
                assert np.array_equal(out, apply_activation(product + c, activation))
        assert np.array_equal(gemm(a, b, c, activation=activation, out=c), out)


@pytest.mark.parametrize(("dtype", "activation"), [("float32", None), ("float32", "relu"), ("float64", "relu")])
def test_broadcast_c_with_every_strategy(rng, dtype, activation):
    a = np.ones((40, 40), dtype)
    assert plan_descriptor(gemm, a, a, a[0], activation=activation).has_fused_epilogue
    check_addends(rng, dtype, activation)


def test_target_without_masked_loads(rng):
    with use_cpu_target("baseline"):
        check_addends(rng, "float32", "relu")


@pytest.mark.parametrize("k", [0, 1, 19, 1100])
def test_c_is_added_once_for_every_tail_in_place(rng, k):
    a, b, c = (make_exact_array(rng, shape) for shape in ((13, k), (k, 70), (13, 70)))
    for m, n, activation in itertools.product([1, 5, 13], range(1, 71), [None, "relu"]):
        out = c.copy()
        gemm(a[:m], b[:, :n], out[:m, :n], activation=activation, out=out[:m, :n])
        expected = c.copy()
        expected[:m, :n] = apply_activation(a[:m] @ b[:, :n] + c[:m, :n], activation)
        assert np.array_equal(out, expected)


@pytest.mark.parametrize("c_layout", LAYOUTS.values(), ids=LAYOUTS)
def test_packed_rows_have_the_same_bits_with_any_layout_and_m(rng, c_layout):
    """Some of these calls finish in registers, and others in the output stage."""
    a, b, c = (make_random_array(rng, shape) for shape in ((53, 1100), (1100, 70), (53, 70)))
    packed = pack(b)
    expected = gemm(a, packed, c, activation="relu")
    assert_matmul_close(expected, a, b, c, activation="relu")
    for m, thread_count in itertools.product([1, 4, 53], [1, 2]):
        set_num_threads(thread_count)
        addend = c_layout(c[:m])
        assert_bitwise_equal(gemm(a[:m], packed, addend, activation="relu"), expected[:m])
        assert_bitwise_equal(gemm(a[:m], packed, addend, activation="relu", out=addend), expected[:m])


def test_relu_keeps_nan_and_ignores_c_when_beta_is_zero(rng):
    a, b, c = make_exact_array(rng, (3, 40, 40))
    a[3, 0], c[5, 39] = np.nan, np.nan
    np.testing.assert_array_equal(gemm(a, b, c, activation="relu"), np.maximum(a @ b + c, 0))
    np.testing.assert_array_equal(gemm(a, b, c, beta=0, activation="relu"), np.maximum(a @ b, 0))


@pytest.mark.parametrize("k", [19, 1100])
def test_specialized_kernel_serves_other_addends_and_scalars(rng, k):
    a, b, c = (make_random_array(rng, shape) for shape in ((3, 13, k), (3, k, 37), (3, 13, 37)))
    addends = c[0, 0], c[0, :, :1], c, make_poisoned_array((37,))
    calls = list(itertools.product(addends, [1, 0, 2]))
    expected_results = [gemm(a, b, addend, beta=beta, activation="relu") for addend, beta in calls]
    planned = plan(a, b, addends[0], activation="relu")
    for (addend, beta), expected in zip(calls, expected_results, strict=True):
        assert_bitwise_equal(planned(a, b, addend, beta=beta), expected)
