"""The sigmoid-gated activations, "silu" and "gelu_tanh"."""

import numpy as np
import pytest

from jitgemm import gemm, qlinear_matmul
from tests.support.operands import make_random_array
from tests.support.reference import apply_activation, assert_matmul_close, compute_matmul_integer

pytestmark = pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])


def activate(values, activation):
    return gemm(np.ones((1, 1), values.dtype), values[None], activation=activation)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accuracy(activation, dtype):
    magnitudes = np.concatenate([np.linspace(0, 110, 4401), np.logspace(-30, 10, 400), np.linspace(690, 760, 141)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    result, expected = activate(x, activation), apply_activation(x.astype(np.longdouble), activation)
    assert (abs(result - expected) <= 2 * np.finfo(dtype).eps * abs(x)).all()
    is_normal = abs(expected) > 1e-30  # the negative tail has a small relative error too
    np.testing.assert_allclose(result[is_normal], expected[is_normal], rtol=300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.longdouble, object])
def test_extremes(activation, dtype):
    largest = np.finfo(np.float64 if dtype is object else dtype).max
    x = np.array([np.nan, np.inf, -np.inf, largest, -largest, 0], dtype)
    expected = np.array([np.nan, np.inf, 0, largest, 0, 0], np.longdouble)
    np.testing.assert_array_equal(activate(x, activation).astype(np.longdouble), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_applies_once_after_all_blocks_of_k(rng, activation, dtype):
    a, b, c = (make_random_array(rng, shape, dtype) for shape in ((13, 1100), (1100, 37), (37,)))
    options = {"alpha": 0.05, "beta": 2, "activation": activation}
    assert_matmul_close(gemm(a, b, c, **options), a, b, c, **options)


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_needs_real_floats(activation, dtype):
    with pytest.raises(TypeError, match=f"{activation}.*not defined"):
        activate(np.ones(2, dtype), activation)


def test_quantized_layer(rng, activation):
    a, b = make_random_array(rng, (9, 40), np.uint8), make_random_array(rng, (40, 37), np.int8)
    bias, operands = make_random_array(rng, (37,)), (a, 2**-7, 128, b, 2**-7, None)
    expected = apply_activation(compute_matmul_integer(a, b, 128) * 2**-14 + bias, activation)
    np.testing.assert_allclose(qlinear_matmul(*operands, bias=bias, activation=activation), expected, 1e-6, 1e-6)
    codes = qlinear_matmul(*operands, 2**-5, 20, bias=bias, activation=activation)
    assert (abs(codes - np.clip(expected * 32 + 20, 0, 255)) <= 0.5001).all()
