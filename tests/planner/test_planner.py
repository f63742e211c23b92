"""Invariants of every descriptor, checked on shapes that are too large to run."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import jitgemm
from jitgemm.kernels.descriptor import Strategy
from jitgemm.spec.shapes import get_contiguous_strides
from tests.support.dispatcher import plan_descriptor, use_cpu_target

AXIS_ORDERS = [(0, 1, 2), (0, 2, 1), (1, 2, 0), (2, 1, 0)]


def make_unbacked_array(shape, dtype, order=AXIS_ORDERS[0]):
    """It can be planned for, but not read."""
    strides = get_contiguous_strides(tuple(shape[axis] for axis in order), dtype.itemsize)
    return as_strided(np.zeros(1, dtype), shape, [strides[order.index(axis)] for axis in range(3)])


def make_random_operands(rng):
    batch, m, k, n = (int(2 ** rng.uniform(0, rng.choice([3, 7, 14]))) * scale for scale in (16, 1, 1, 1))
    batch, dtype = int(rng.choice([1, 3, batch, batch])), np.dtype(rng.choice(["f2", "f4", "f8", "c16", "i1"]))
    a, b = [(batch, batch), (batch, 1), (1, batch)][rng.integers(3)]
    shapes = (a, m, k), (b, k, n), (batch, m, n)
    return [make_unbacked_array(shape, dtype, AXIS_ORDERS[rng.integers(len(AXIS_ORDERS))]) for shape in shapes]


@pytest.mark.parametrize("target_name", ["avx512-bf16", "avx2", "neon"])
def test_scratch_is_bounded_and_summation_order_is_independent_of_threads_and_specialization(rng, target_name):
    with use_cpu_target(target_name):
        for _ in range(2000):
            (a, b, out), alpha, summation_orders = make_random_operands(rng), int(rng.integers(1, 3)), set()
            for thread_limit, is_specialized in ((1, False), (2, True), (24, False)):
                gemm = plan_descriptor(
                    jitgemm.gemm, a, b, alpha=alpha, out=out, thread_limit=thread_limit, is_specialized=is_specialized
                )
                assert gemm.scratch.size < 8e6, (a.shape, b.shape)
                summation_orders.add((gemm.strategy == Strategy.DOT, gemm.params.k, gemm.tasks.split_k_size))
            assert len(summation_orders) == 1, (a.shape, b.shape)
