"""Layer normalization and dynamic quantization, at sizes with a partial vector and with several tasks."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import jitgemm
from jitgemm.onnx.ops.row_ops import LayerNormalizer, quantize_dynamically
from jitgemm.runtime.threads import load_worker_pool
from tests.onnx.graphs import parse_model
from tests.support.operands import make_offset_copy, make_random_array
from tests.support.reference import assert_bitwise_equal


@pytest.fixture(autouse=True)
def _load_worker_pool():
    load_worker_pool()  # without it the kernels are serial


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("shape", [(1,), (0, 3), (2, 3, 7), (4, 32), (301, 333)])
@pytest.mark.parametrize("has_skip", [False, True])
def test_layer_normalization_equals_its_formula(has_skip, shape, dtype, tolerance, rng):
    x, skip = make_random_array(rng, shape, dtype) + 20, make_random_array(rng, shape, dtype) if has_skip else None
    scale, bias, input_bias = (make_random_array(rng, shape[-1:], dtype) for _ in range(3))
    total = x.astype(float) + (skip if has_skip else 0) + input_bias
    centered = total - total.mean(axis=-1, keepdims=True)
    expected = centered / np.sqrt((centered**2).mean(axis=-1, keepdims=True) + 0.01) * scale + bias
    normalize = LayerNormalizer(scale, bias, 0.01, input_bias)
    result = normalize(x, skip)[0]
    np.testing.assert_allclose(result, expected.astype(dtype), atol=tolerance, strict=True)
    jitgemm.set_num_threads(1)
    for values in (np.asfortranarray(x), make_offset_copy(x, 1)):
        assert_bitwise_equal(normalize(values, skip)[0], result)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (9, 1), (-9, 1), (0, 0), (0, 1e-30)])
@pytest.mark.parametrize("shape", [(), (5,), (3, 333), (8192,), (301, 333)])
def test_dynamic_quantization_equals_the_reference(shape, offset, scale, rng):
    x = np.asarray((make_random_array(rng, shape) + offset) * scale, np.float32)
    reference = ReferenceEvaluator(parse_model("g (float[] x) => (uint8[] y) { y, s, z = DynamicQuantizeLinear(x) }"))
    for values in (x, x.T, make_offset_copy(x, 1)):
        for actual, expected in zip(
            quantize_dynamically(values), reference.run(["y", "s", "z"], {"x": values}), strict=True
        ):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_dynamic_quantization_keeps_nan_in_the_scale(nan):
    assert np.isnan(quantize_dynamically(np.float32([1, nan, -1]))[1])


def test_dynamic_quantization_of_an_empty_array():
    y, scale, zero_point = quantize_dynamically(np.ones((0, 3), np.float32))
    assert (y.shape, scale, zero_point) == ((0, 3), 1, 0)
