"""The standard ops that `onnx.reference` computes differently from their specification."""

import numpy as np
import pytest

from jitgemm.onnx import Evaluator
from tests.onnx.graphs import format_function, parse_model, run_onnxruntime

X = np.random.default_rng(0).standard_normal((2, 3, 5, 3), np.float32)
CHANNELS = np.float32([1, 2, 3])
BY_CHANNEL = CHANNELS[:, None, None]
CONSTANTS = {
    "c": CHANNELS,
    "identity": np.eye(3, dtype=np.float32),
    "sample": np.abs(X[0]),
    "column": X.reshape(1, 1, -1, 1),
    "up": np.float32([1, 1, 1.5, 2.5]),
    "mixed": np.float32([1, 1, 0.7, 2]),
    "rois": np.float32([[0, 1, 2, 4]]),
    "steps": X[0],
    "w": X.reshape(-1)[:12].reshape(1, 4, 3),
    "r": X.reshape(-1)[:4].reshape(1, 4, 1),
    "full_lengths": np.int32([3] * 5),
    "short_lengths": np.int32([2] * 5),
    "first": [0],
    "indices": [-1, 1],
    "two": 2,
    "zero": 0,
    "yes": True,
    "off_on": np.float32([0, 1]),
}
LOOP_BODY = """<body = b (int64 i, bool on, float[3] s) => (bool go, float[3] t, float[2,3,5,3] u) {
    go = Identity(on)  t = Add(s, c)  u = Neg(x) }>"""


def make_model(body, opset, functions=""):
    return parse_model(f"g (float[2,3,5,3] x) => (y) {{ {body} }} {functions}", opset, **CONSTANTS)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        *[
            (opset, f"y = {op_type}{attributes}(x)")
            for op_type in ("Softmax", "LogSoftmax", "Hardmax")
            for opset, attributes in ((7, ""), (12, "<axis = 0>"), (12, "<axis = -2>"), (13, "<axis = 1>"))
        ],
        *[(opset, "y = BatchNormalization(x, c, c, c, c)") for opset in (7, 9, 14)],
        (7, "y = BatchNormalization<spatial = 0>(x, sample, sample, sample, sample)"),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
        (9, "y = Upsample(x, up)"),
        (9, 'y = Upsample<mode = "linear">(x, up)'),
        (10, "y = Resize(x, mixed)"),
        (10, 'y = Resize<mode = "linear">(x, mixed)'),
        (10, "y = RoiAlign<output_height = 2>(x, rois, first)"),
        (11, "y = Squeeze<axes = [-1, 1, 0]>(column)"),
        (11, "y = Unsqueeze<axes = [3, 0, -1]>(x)"),
        (9, "y = Dropout(x)"),
        (8, 'y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)'),
        (22, 'y = MaxPool<kernel_shape = [2, 3], auto_pad = "SAME_UPPER">(x)'),
        (12, "y = MaxPool<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>(x)"),
        (12, "z, y = MaxPool<kernel_shape = [2, 2]>(x)"),
        (7, 'y = LSTM<hidden_size = 1, activations = ["Sigmoid", "Tanh", "Tanh"]>(steps, w, r, "", full_lengths)'),
        (11, f'y, scan = Loop(two, "", c) {LOOP_BODY}'),
        (16, f"state, y = Loop(two, yes, c) {LOOP_BODY}"),
        (16, f"state, y = Loop(zero, yes, c) {LOOP_BODY}"),
    ],
)
def test_results_equal_onnx_runtimes(opset, body):
    model = make_model(body, opset)
    (expected,) = run_onnxruntime(model, {"x": X})
    np.testing.assert_allclose(Evaluator(model).run(None, {"x": X})[0], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Mul<broadcast = 1, axis = 1>(x, c)", X * BY_CHANNEL),
        (6, "y = Less<broadcast = 1, axis = 1>(x, c)", X < BY_CHANNEL),
        (1, "y = Sub<broadcast = 1, consumed_inputs = [0, 0]>(x, c)", X - CHANNELS),
        (6, "p = MatMul(x, identity)  y = Add<broadcast = 1, axis = 1>(p, c)", X + BY_CHANNEL),
        (6, "y = PRelu(x, c)", np.where(X < 0, X * BY_CHANNEL, X)),
        (1, "y = Selu(x)", 1.0507 * np.where(X < 0, 1.6732 * np.expm1(X), X)),
        (
            6,
            "y = BatchNormalization<is_test = 1, epsilon = 0.0>(x, c, c, c, c)",
            (X - BY_CHANNEL) * BY_CHANNEL**0.5 + BY_CHANNEL,
        ),
        (9, "y = OneHot(indices, two, off_on)", np.float32([[0, 0], [0, 1]])),
        (9, "z, y = Dropout(x)", np.ones_like(X)),
    ],
)
def test_results_follow_the_specification(opset, body, expected):
    (y,) = Evaluator(make_model(body, opset)).run(None, {"x": X})
    np.testing.assert_allclose(y, expected, atol=2e-6, strict=True)


def test_an_old_op_in_a_function_takes_the_calls_attribute():
    function = format_function("F <axis> (x) => (y) { y = Softmax<axis: int = @axis>(x) }", 12)
    (y,) = Evaluator(make_model("y = local.F<axis = 2>(x)", 12, function)).run(None, {"x": X})
    np.testing.assert_allclose(y, np.exp(X) / np.exp(X).sum((2, 3), keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (5, "y = Tile(x, two, zero)", "Tile .* only from opset 6"),
        (9, "y, mean, variance = BatchNormalization(x, c, c, c, c)", "BatchNormalization .* training outputs"),
        (14, "y = LSTM<hidden_size = 1, clip = 1.0>(steps, w, r)", "LSTM .* 'clip'"),
        (7, 'y = GRU<hidden_size = 1, activations = ["Relu", "Tanh"]>(steps, w, r)', "GRU .* 'activations'"),
        (7, 'y = LSTM<hidden_size = 1>(steps, w, r, "", short_lengths)', "LSTM .* sequence_lens"),
    ],
)
def test_other_forms_are_rejected_by_name(opset, body, message):
    with pytest.raises(NotImplementedError, match=message):
        Evaluator(make_model(body, opset)).run(None, {"x": X})
