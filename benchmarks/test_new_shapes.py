"""Shapes that never repeat, so that every call is planned and uses the generic kernels."""

import itertools

import numpy as np
import pytest
from numba.core import event

import jitgemm
from jitgemm.bench.workloads import make_matmul

SHAPE_COUNT = 1000


@pytest.mark.parametrize("multiply", [jitgemm.batch_matmul, np.matmul], ids=["jitgemm", "numpy"])
@pytest.mark.parametrize("batch_size", [1, 200], ids="{}-matrices".format)
def test_new_shapes(benchmark, batch_size, multiply):
    a, b = make_matmul((batch_size * 40 * 40,), (batch_size * 40 * 40,)).make_arguments()
    dimensions = iter(np.random.default_rng(0).permutation(list(itertools.product(range(1, 41), repeat=3))).tolist())

    def make_operand_pairs():
        return [
            (a[: batch_size * m * k].reshape(batch_size, m, k), b[: batch_size * k * n].reshape(batch_size, k, n))
            for m, k, n in itertools.islice(dimensions, SHAPE_COUNT)
        ]

    def multiply_pairs(pairs):
        for x, y in pairs:
            multiply(x, y)

    jitgemm.precompile("float32")
    for x, y in make_operand_pairs()[:100]:
        assert make_matmul(x.shape, y.shape).compute_expected(x, y).matches(multiply(x, y))
    benchmark.group = f"{SHAPE_COUNT} new shapes, batches of {batch_size}"
    with event.install_recorder("numba:compile") as compilations:
        benchmark.pedantic(multiply_pairs, setup=lambda: ((make_operand_pairs(),), {}), rounds=5)
    assert not compilations.buffer
