"""A small product has the same bits whether it bypasses the planner, is planned anew, or has a cached plan."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from jitgemm import batch_matmul, gemm
from tests.support.cases import copy_next_to_guard_pages
from tests.support.dispatcher import is_planner_bypassed, use_cpu_target
from tests.support.operands import LAYOUTS, make_exact_array, make_poisoned_array, make_random_array
from tests.support.reference import assert_bitwise_equal

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 31, 33, 64, 65, 127, 128, 129]


def compare_with_planner(rng, dtype, call_count):
    values = make_random_array(rng, (2, 129, 129), dtype)
    layouts = [LAYOUTS[name] for name in ("contiguous", "contiguous", "padded", "transposed", "reversed", "unaligned")]
    bypass_count = 0
    for m, k, n in rng.choice(SIZES, (call_count, 3)):
        a, b = rng.choice(layouts)(values[0, :m, :k]), rng.choice(layouts)(values[1, :k, :n])
        for *operands, out in copy_next_to_guard_pages(a, b, make_poisoned_array((m, n), dtype)):
            bypass_count += is_planner_bypassed(batch_matmul, *operands, out)
        for _ in range(2):  # a batch axis sends the call to the planner
            assert_bitwise_equal(batch_matmul(a[None], b)[0], out)
    assert bypass_count > call_count // 2


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "int32"])
def test_bypass_matches_planner(rng, dtype):
    compare_with_planner(rng, dtype, 1000)


def test_bypass_matches_planner_without_masked_loads(rng):
    with use_cpu_target("baseline"):
        compare_with_planner(rng, "float32", 500)


def test_bits_do_not_change_as_a_shape_repeats(rng):
    for m, k, n in itertools.product([3, 23, 100], repeat=3):
        a, b = make_random_array(rng, (m, k)), make_random_array(rng, (k, n))
        assert len({function(a, b).tobytes() for function in [batch_matmul, gemm] * 20}) == 1


def test_out_over_an_operand_gives_the_same_bits(rng):
    for m, k, n in rng.choice(SIZES, (600, 3)):
        memory = make_random_array(rng, (2 * m * n + m * k + k * n,))
        a, b = memory[m * n :][: m * k].reshape(m, k), memory[m * n + m * k :][: k * n].reshape(k, n)
        expected, original = batch_matmul(a, b), memory.copy()
        for offset in (0, 1, m * n, m * n + m * k, len(memory) - m * n - 1, len(memory) - m * n):
            memory[:] = original
            assert_bitwise_equal(batch_matmul(a, b, memory[offset:][: m * n].reshape(m, n)), expected)


def test_broadcast_and_overlapping_strides_of_inputs(rng):
    memory = make_exact_array(rng, (200,))
    for a_strides, b_stride in itertools.product([(0, 0), (0, 4), (4, 0), (4, 4), (-4, 4)], [0, 4, -4]):
        a, b = as_strided(memory[50:], (9, 11), a_strides), as_strided(memory[100:], (11, 19), (b_stride, 4))
        assert np.array_equal(batch_matmul(a, b), a.copy() @ b.copy())
