"""Property-based tests over shapes, strides, transposes and `out`, against a higher-precision reference."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm import batch_matmul, gemm, matmul_integer, pack
from tests.support.operands import make_poisoned_array, make_random_array, make_strided_copy
from tests.support.reference import assert_bitwise_equal, assert_matmul_close, compute_matmul_integer

DIMENSION_SIZES = st.one_of(st.integers(0, 9), st.integers(1, 9), st.integers(10, 70))
RANDOM_GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)


def draw_shapes(draw):
    m, k, n = draw(DIMENSION_SIZES), draw(DIMENSION_SIZES | st.integers(71, 900)), draw(DIMENSION_SIZES)
    batch_shape = draw(st.lists(st.sampled_from([1, 2, 3, 17]), max_size=3))
    while batch_shape and math.prod(batch_shape) * max(m, 4) * max(k, 4) * max(n, 4) > 500_000:
        batch_shape.pop()
    a, b = (*draw_broadcastable(draw, batch_shape), m, k), (*draw_broadcastable(draw, batch_shape), k, n)
    return tuple((k,) if draw(st.integers(0, 9)) == 9 else shape for shape in (a, b))


def draw_broadcastable(draw, shape):
    return [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]


def draw_layout(draw, values):
    order = draw(st.permutations(range(values.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 1, -1, 2])) for _ in order] if draw(st.booleans()) else None
    return make_strided_copy(values, order, steps, draw(st.sampled_from([0, 0, 1])))


def draw_out(draw, a, b, dtype):
    shape = (np.zeros(a.shape, bool) @ np.zeros(b.shape, bool)).shape
    return draw_layout(draw, make_poisoned_array(shape, dtype)) if draw(st.booleans()) else None


@settings(max_examples=400)
@given(
    st.data(),
    RANDOM_GENERATORS,
    st.sampled_from(["f4", "f4", "f8", "f2", "c8", "i1", "i4"]),
    st.booleans(),
    st.booleans(),
)
def test_batch_matmul(data, rng, dtype, transpose_a, transpose_b):
    a, b = (make_random_array(rng, shape, dtype) for shape in draw_shapes(data.draw))
    stored = [draw_layout(data.draw, x.mT if t and x.ndim > 1 else x) for x, t in ((a, transpose_a), (b, transpose_b))]
    out = draw_out(data.draw, a, b, dtype)
    result = batch_matmul(*stored, out, transpose_a=transpose_a, transpose_b=transpose_b)
    assert out is None or result is out
    assert_matmul_close(result, a, b)


@settings(max_examples=300)
@given(
    st.data(),
    RANDOM_GENERATORS,
    st.fixed_dictionaries(
        {
            "alpha": st.sampled_from([1, -0.5, 0]),
            "beta": st.sampled_from([1, 2.5, 0]),
            "activation": st.sampled_from([None, "relu"]),
        }
    ),
    st.booleans(),
    st.booleans(),
)
def test_gemm(data, rng, options, is_packed, is_in_place):
    a, b = (draw_layout(data.draw, make_random_array(rng, shape)) for shape in draw_shapes(data.draw))
    shape = (a @ b).shape
    c = make_random_array(rng, shape if is_in_place else draw_broadcastable(data.draw, shape))
    stored = draw_layout(data.draw, c)
    out = stored if is_in_place else draw_out(data.draw, a, b, np.float32)
    assert_matmul_close(gemm(a, pack(b) if is_packed else b, stored, **options, out=out), a, b, c, **options)


@settings(max_examples=200)
@given(st.data(), RANDOM_GENERATORS, st.booleans())
def test_matmul_integer(data, rng, is_packed):
    (a_shape, b_shape), draw = draw_shapes(data.draw), data.draw
    a, b = (
        draw_layout(draw, make_random_array(rng, a_shape, "u1")),
        draw_layout(draw, make_random_array(rng, b_shape, "i1")),
    )
    a_zero_point = make_random_array(rng, (*a_shape[:-1], 1) if a.ndim > 1 and draw(st.booleans()) else (), "u1")
    b_zero_point = make_random_array(
        rng, (*b_shape[:-2], 1, b_shape[-1]) if b.ndim > 1 and draw(st.booleans()) else (), "i1"
    )
    result = matmul_integer(
        a, pack(b) if is_packed else b, a_zero_point, b_zero_point, out=draw_out(draw, a, b, np.int32)
    )
    assert_bitwise_equal(result, compute_matmul_integer(a, b, a_zero_point, b_zero_point))
