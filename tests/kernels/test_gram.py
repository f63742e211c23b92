"""`a @ a.mT` is exactly symmetric, whether one triangle or both are computed."""

import itertools

import numpy as np
import pytest

from jitgemm import batch_matmul, gemm, matmul_integer, plan, set_num_threads
from tests.support.cases import copy_next_to_guard_pages
from tests.support.dispatcher import plan_descriptor
from tests.support.operands import LAYOUTS, make_exact_array, make_poisoned_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close, compute_matmul_integer

SHAPES = [(37, 3, 5), (2, 3, 300), (2, 9, 40), (3, 67, 70), (1, 131, 3), (1, 131, 600), (1, 70, 5003)]


def assert_symmetric(result):
    assert_bitwise_equal(result, result.mT)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "complex64", "int8", "bool"])
def test_dtypes_next_to_guard_pages(rng, dtype):
    for shape in SHAPES[: None if dtype == "float32" else 4]:
        values = make_random_array(rng, shape, dtype)
        for a, out in copy_next_to_guard_pages(values, make_poisoned_array((*shape[:2], shape[1]), dtype)):
            assert_symmetric(batch_matmul(a, a, out, transpose_b=True))
        assert_matmul_close(out, values, values.mT)


@pytest.mark.parametrize("a_layout", LAYOUTS)
def test_layouts_and_thread_counts(rng, a_layout):
    for shape in SHAPES:
        a = LAYOUTS[a_layout](make_random_array(rng, shape))
        for out_layout in ("contiguous", "transposed", "batch-last", "reversed", "padded", "records"):
            results = []
            for thread_count in (1, 2):
                set_num_threads(thread_count)
                results.append(batch_matmul(a, a.mT, LAYOUTS[out_layout](make_poisoned_array((*shape[:2], shape[1])))))
            assert_symmetric(results[0])
            assert_bitwise_equal(*results)
            np.testing.assert_allclose(results[0], a @ a.mT, rtol=1e-5, atol=1e-3)


def test_every_size_up_to_several_tiles(rng):
    values = make_exact_array(rng, (700, 70))
    assert plan_descriptor(batch_matmul, values, values.T).is_symmetric
    for size in [*range(200), 700]:
        a = values[:size]
        assert np.array_equal(batch_matmul(a, a.T, make_poisoned_array((size, size))), a @ a.T)


def test_several_batch_axes_and_out_over_the_operand(rng):
    a = make_exact_array(rng, (3, 4, 100, 100))[:, :3]
    expected = a @ a.mT
    assert np.array_equal(batch_matmul(a, a.mT), expected)
    assert np.array_equal(batch_matmul(a, a.mT, out=a), expected)


def test_operands_at_one_address_that_are_not_transposes(rng):
    x = make_exact_array(rng, (3, 140, 140))
    pairs = [(x, x), (x, x[0].T), (x[0], x.mT), (x[:, None], x.mT), (x, x[:, :100].mT), (x[:2], x[::2].mT)]
    for a, b in [*pairs, (x[:, :70], x[:, ::2].mT), (x[..., :70], x[..., ::2].mT)]:
        batch_matmul(b.mT, b)  # a cached symmetric plan must not apply
        assert np.array_equal(batch_matmul(a, b), a @ b)
    other = x[::-1].copy()
    assert np.array_equal(batch_matmul(x, other.mT), x @ other.mT)


def test_asymmetric_epilogues_and_dtypes(rng):
    a, c = make_random_array(rng, (2, 100, 100))
    for addend, activation in itertools.product((None, c, c[0]), (None, "relu")):
        options = {"alpha": 0.5, "activation": activation}
        assert_matmul_close(gemm(a, a.T, addend, **options), a, a.T, addend, **options)
    z = make_random_array(rng, (100, 100), np.complex64)
    assert_matmul_close(batch_matmul(z, z.T, conjugate_b=True), z, z.T.conj())
    codes = make_random_array(rng, (100, 300), np.uint8)
    assert_bitwise_equal(matmul_integer(codes, codes.T, 3, 200), compute_matmul_integer(codes, codes.T, 3, 200))
    assert_bitwise_equal(
        matmul_integer(codes, codes.view(np.int8).T), compute_matmul_integer(codes, codes.view(np.int8).T)
    )


@pytest.mark.parametrize("shape", SHAPES[:1] + SHAPES[3:6:2])
def test_specialized_kernels_give_the_same_bits(rng, shape):
    a, b = make_random_array(rng, (2, *shape))
    expected, planned = batch_matmul(a, a.mT), plan(a, a.mT)
    assert_bitwise_equal(planned(a, a.mT), expected)
    assert_matmul_close(planned(a, b.mT), a, b.mT)
