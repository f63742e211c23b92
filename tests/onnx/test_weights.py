"""Weights exist once, and stay narrow."""

import gc
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from jitgemm.onnx import Evaluator, make_op
from jitgemm.operands.packed import Packed
from tests.onnx.graphs import parse_model, run_onnxruntime, save_with_external_data
from tests.onnx.test_microsoft_ops import make_microsoft_node, make_model
from tests.support.operands import make_random_array
from tests.support.reference import assert_bitwise_equal


def measure_retained_bytes(create):
    create()  # loads the kernels
    tracemalloc.start()
    result = create()
    gc.collect()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return result, retained_bytes


@pytest.mark.parametrize("accuracy_level", [0, 4])
@pytest.mark.parametrize(("bits", "block_size"), [(4, 32), (8, 256), (2, 16)])
def test_matmul_nbits_recovers_its_inputs_from_the_packed_weights(bits, block_size, accuracy_level, rng):
    block_count = -(-500 // block_size)
    data = make_random_array(rng, (512, block_count, block_size * bits // 8), np.uint8)
    inputs = [make_random_array(rng, (1, 500)), data, make_random_array(rng, (512, block_count))]
    attributes = {"K": 500, "N": 512, "bits": bits, "block_size": block_size, "accuracy_level": accuracy_level}
    node = make_microsoft_node("MatMulNBits", inputs, **attributes)
    op, retained_bytes = measure_retained_bytes(lambda: make_op(node, 21, {"x1": data, "x2": inputs[2]}))
    assert retained_bytes < 1.2 * op._constants[-1].nbytes
    expected = op(*inputs)
    assert_bitwise_equal(pickle.loads(pickle.dumps(op))(inputs[0], None, None), expected)
    assert_bitwise_equal(op(inputs[0], None, 2 * inputs[2]), 2 * expected)
    assert_bitwise_equal(op(inputs[0], data, None), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("attributes", "scale_shape", "product", "is_quantized"),
    [
        ("", (), "y = MatMul(x, w)", True),
        ("<axis = -1>", (32,), "p = MatMul(x, w)  y = Relu(p)", True),
        ("<axis = 0, block_size = 16>", (2, 32), "y = MatMul(x, w)", True),
        ("<axis = 0>", (32,), "y = Gemm<transB = 1>(x, w)", True),
        ("<block_size = 16>", (32, 2), "t = Transpose(w)  y = MatMul(x, t)", True),
        ("<axis = 0>", (32,), "y = MatMul(x, w)", False),
        ("<axis = 0, block_size = 8>", (4, 32), "y = MatMul(x, w)", False),
        ("", (), "p = MatMul(x, w)  y = Add(p, w)", False),
        ("", (), "p = MatMul(x, w)  y = Gemm<transB = 1>(p, w)", False),
    ],
)
def test_dequantized_weights_stay_quantized(attributes, scale_shape, product, is_quantized, dtype, rng):
    codes, zero = (rng.integers(0, 256, shape).astype(dtype) for shape in ((32, 32), scale_shape))
    body = f"g (float[] x) => (float[] y) {{ w = DequantizeLinear{attributes}(codes, scale, zero)  {product} }}"
    model = parse_model(body, 21, codes=codes, zero=zero, scale=np.float32(rng.uniform(0.5, 1, scale_shape)))
    feeds = {"x": make_random_array(rng, (32, 32))}
    evaluator = Evaluator(model)
    (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(evaluator.run(None, feeds)[0], expected, atol=1e-5 * np.abs(expected).max(), strict=True)
    assert all(("bits=" in repr(packed)) == is_quantized for packed in evaluator._store._packed.values())
    assert not isinstance(evaluator.run(["w"], feeds)[0], Packed)


@pytest.mark.parametrize("has_external_data", [False, True])
def test_a_model_from_a_path_keeps_only_its_packed_weights(has_external_data, tmp_path, rng):
    w = make_random_array(rng, (512, 512))
    codes = rng.integers(0, 16, (128, 128)).astype(ml_dtypes.uint4)
    body = "g (int64[] i) => (float[] y, float[] z) { x = Gather(w, i)  y = MatMul(x, w)  z = Cast<to = 1>(codes) }"
    model = parse_model(body, 21, w=w, codes=codes)
    path = data_path = tmp_path / "model.onnx"
    onnx.save(model, path)
    if has_external_data:
        path, data_path = save_with_external_data(model, tmp_path)
    feeds = {"i": np.array([3, -1])}

    def load_and_run():
        evaluator = Evaluator(path)
        evaluator.run(None, feeds)
        return evaluator

    evaluator, retained_bytes = measure_retained_bytes(load_and_run)
    assert retained_bytes < 1.3 * w.nbytes
    assert evaluator.proto_.ByteSize() < 1000
    for actual, expected in zip(evaluator.run(None, feeds), Evaluator(model).run(None, feeds), strict=True):
        assert_bitwise_equal(actual, expected)
    data_path.write_bytes(b"")
    with pytest.raises(ValueError, match="was modified after the model was loaded"):
        evaluator.run(None, feeds)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_accuracy_level_4_is_as_accurate_as_in_onnx_runtime(bits, has_zero_points, rng):
    inputs = [make_random_array(rng, (9, 256)), make_random_array(rng, (64, 8, 4 * bits), np.uint8)]
    inputs += [make_random_array(rng, (64, 8)), *[make_random_array(rng, (64, bits), np.uint8)][:has_zero_points]]
    exact, quantized = (
        make_microsoft_node("MatMulNBits", inputs, K=256, N=64, bits=bits, block_size=32, accuracy_level=level)
        for level in (0, 4)
    )
    (expected,) = run_onnxruntime(*make_model(exact, inputs))
    (peer,) = run_onnxruntime(*make_model(quantized, inputs))
    error = np.linalg.norm(make_op(quantized, 21)(*inputs) - expected)
    assert (
        1e-4 * np.linalg.norm(expected)
        < error
        < max(1.1 * np.linalg.norm(peer - expected), 0.005 * np.linalg.norm(expected))
    )
