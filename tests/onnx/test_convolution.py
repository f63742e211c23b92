"""Conv and ConvTranspose. `test_backend.py` runs ONNX's own cases."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from jitgemm.jit import compiler
from jitgemm.onnx import Evaluator, cost, make_op
from jitgemm.onnx.ops import convolution
from tests.onnx.graphs import make_node, parse_model, run_onnxruntime

OP_TYPES = "Conv", "ConvTranspose"


def make_integers(rng, *shape, dtype=np.float32):
    """Small integers, whose sums are exact in float32."""
    return rng.integers(-4, 5, shape).astype(dtype)


def make_model(node, opset, feeds):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feeds.items()]
    graph = helper.make_graph([node], "g", inputs, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def make_random_case(rng, op_type):
    """Return a node and its feeds, within the forms that ONNX Runtime computes as the specification does."""
    rank, group, batch_size, channel_count, filter_count = rng.integers(1, [5, 4, 3, 4, 4]).tolist()
    kernel_shape, strides, dilations = rng.integers(1, 5 if rank < 3 else 3, (3, rank))
    padding = rng.choice(["pads", "pads", "VALID", "SAME_UPPER", "SAME_LOWER"])
    attributes = {"pads": rng.integers(0, 4, 2 * rank)} if padding == "pads" else {"auto_pad": str(padding)}
    if padding.startswith("SAME") and op_type == "Conv":
        dilations[:] = 1
    extents = (kernel_shape - 1) * dilations + 1
    if padding.startswith("SAME"):
        strides = np.minimum(strides, extents)
    if op_type == "Conv":
        sizes = extents + rng.integers(0, 6, rank)
        w_shape = group * filter_count, channel_count
    else:
        sizes = rng.integers(7, 9, rank) if padding == "pads" else rng.integers(3, 6, rank)
        w_shape = group * channel_count, filter_count
        attributes["output_padding"] = rng.integers(0, strides)
        if padding != "VALID" and rng.random() < 0.4:
            attributes["output_shape"] = (sizes - 1) * strides + extents - rng.integers(0, 3, rank)
    if rng.random() < 0.5:
        attributes["kernel_shape"] = kernel_shape
    feeds = {
        "x": make_integers(rng, batch_size, group * channel_count, *sizes),
        "w": make_integers(rng, *w_shape, *kernel_shape),
    }
    if rng.random() < 0.5:
        feeds["b"] = make_integers(rng, group * filter_count)
    return make_node(op_type, feeds, group=group, strides=strides, dilations=dilations, **attributes), feeds


@pytest.mark.parametrize("has_small_blocks", [False, True])
@pytest.mark.parametrize("op_type", OP_TYPES)
def test_random_attributes_agree_with_onnxruntime(op_type, has_small_blocks, monkeypatch):
    rng = np.random.default_rng(int(has_small_blocks))
    for _ in range(30):
        node, feeds = make_random_case(rng, op_type)
        opset = int(rng.choice([11, 22] if op_type == "ConvTranspose" else [10, 11, 22]))
        model = make_model(node, opset, feeds)
        (expected,) = run_onnxruntime(model, feeds)
        if has_small_blocks:
            monkeypatch.setattr(convolution, "_MIN_TAP_PRODUCT_N", 0)
            monkeypatch.setattr(convolution, "_MIN_TAP_PRODUCT_K", 0)
            monkeypatch.setattr(convolution, "_BLOCK_BYTES", 0)
            monkeypatch.setattr(convolution, "_MIN_BLOCK_WINDOW_COUNT", expected.size // int(rng.integers(2, 60)) + 1)
        np.testing.assert_array_equal(Evaluator(model).run(None, feeds)[0], expected, str(node), strict=True)
        reversed_views = [np.flip(np.asfortranarray(np.flip(x))) for x in feeds.values()]
        out = np.full_like(expected, np.nan, order="F")
        assert make_op(node, opset)(*reversed_views, out=out) is out
        np.testing.assert_array_equal(out, expected, str(node))
        assert cost(model)[0].shape == expected.shape


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes", "expected"),
    [
        ("Conv", 1, {"auto_pad": "SAME_UPPER", "dilations": [3]}, [30, 1, 2]),
        ("Conv", 22, {"auto_pad": "SAME_LOWER", "dilations": [3]}, [20, 30, 1]),
        ("Conv", 22, {"auto_pad": "SAME_LOWER", "strides": [3]}, [21]),
        ("Conv", 22, {"pads": [4, 4], "strides": [3]}, [0, 10, 3, 0]),
        ("ConvTranspose", 11, {"output_shape": [3]}, [12, 23, 30]),
        ("ConvTranspose", 1, {"output_shape": [3]}, [1, 12, 23]),
        ("ConvTranspose", 11, {"output_shape": [3], "auto_pad": "SAME_UPPER"}, [1, 12, 23]),
        ("ConvTranspose", 1, {"output_shape": [3], "auto_pad": "SAME_UPPER"}, [12, 23, 30]),
        ("ConvTranspose", 1, {"auto_pad": "SAME_UPPER"}, [1, 12, 23]),
        ("ConvTranspose", 1, {"auto_pad": "SAME_LOWER"}, [12, 23, 30]),
        ("ConvTranspose", 22, {"auto_pad": "SAME_LOWER", "strides": [3]}, [1, 10, 0, 2, 20, 0, 3, 30, 0]),
        ("ConvTranspose", 22, {"output_shape": [6]}, [1, 12, 23, 30, 0, 0]),
        ("ConvTranspose", 22, {"dilations": [2], "output_padding": [1]}, [1, 2, 13, 20, 30, 0]),
    ],
)
def test_padding_follows_the_specification_of_the_version(op_type, opset, attributes, expected, monkeypatch):
    op, x, w = (
        make_op(make_node(op_type, "xw", **attributes), opset),
        np.float32([[[1, 2, 3]]]),
        np.float32([[[1, 10]]]),
    )
    assert op(x, w).tolist() == [[expected]]
    monkeypatch.setattr(convolution, "_BLOCK_BYTES", 0)
    monkeypatch.setattr(convolution, "_MIN_BLOCK_WINDOW_COUNT", 1)  # some blocks read only padding
    assert op(x, w).tolist() == [[expected]]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("op_type", OP_TYPES)
def test_each_type_is_rounded_once(op_type, dtype, rng):
    op = make_op(make_node(op_type, "xwb", dilations=[2], pads=[1, 2]), 22)
    inputs = 33 * make_integers(rng, 1, 16, 1100), make_integers(rng, 16, 16, 5), make_integers(rng, 16)
    np.testing.assert_array_equal(op(*[x.astype(dtype) for x in inputs]), op(*inputs).astype(dtype), strict=True)


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_out_may_be_the_input_of_a_pickled_op(op_type, rng):
    constants = {"w": make_integers(rng, 64, 64, 3), "b": make_integers(rng, 64)}
    op = make_op(make_node(op_type, "xwb", pads=[1, 1]), 22, constants)
    x = make_integers(rng, 1, 64, 4000)
    expected = op(x, None, None)
    assert pickle.loads(pickle.dumps(op))(x, None, None, out=x) is x
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_long_inputs_agree_with_onnxruntime(op_type, rng):
    for stride, dilation in (1, 3), (4, 1), (4, 2), (3, 2):
        feeds = {"x": make_integers(rng, 2, 32, 1100), "w": make_integers(rng, 32, 16, 5), "b": make_integers(rng, 32)}
        node = make_node(op_type, feeds, group=2, strides=[stride], dilations=[dilation], pads=[2, 5])
        (expected,) = run_onnxruntime(make_model(node, 22, feeds), feeds)
        np.testing.assert_array_equal(make_op(node, 22)(*feeds.values()), expected)


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_a_planned_op_never_compiles_and_takes_empty_inputs(op_type, rng, monkeypatch):
    op = make_op(make_node(op_type, "xwb", strides=[2]), 22)
    op.plan((0, 3, 5), (3, 3, 2), (3,))
    loaded_count = len(compiler._addresses)
    monkeypatch.setattr("jitgemm.dispatch.specialization.specializer.SPECIALIZATION.initial_threshold_nanoseconds", 0)
    monkeypatch.setattr("jitgemm.dispatch.specialization.specializer.COMPILE_SECONDS", 0)
    for batch_size, channel_count, size in (2, 16, 4000), (0, 3, 4), (1, 3, 0), (1, 0, 4), (1, 3, 2):
        w_shape = (3, channel_count, 1) if op_type == "Conv" else (channel_count, 3, 2)
        y = op(np.ones((batch_size, channel_count, size), "f"), np.ones(w_shape, "f"), np.ones(3, "f"))
        assert y.shape == (batch_size, 3, size // 2 if op_type == "Conv" else size * 2)
        assert (y == channel_count + 1).all()
    assert len(compiler._addresses) == loaded_count


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_scratch_is_smaller_than_the_input(op_type):
    op = make_op(make_node(op_type, "xw", pads=[1] * 4), 22)
    x, w = np.ones((1, 8, 512, 512), "f"), np.ones((8, 8, 3, 3), "f")
    out = op(x, w)
    op.plan(x, w, out=out)
    tracemalloc.start()
    try:
        op(x, w, out=out)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("op_type", "w_shape", "shape", "flops"),
    [("Conv", (6, 2, 3), (2, 6, 4), 48 * (2 * 6 + 1)), ("ConvTranspose", (4, 3, 3), (2, 6, 19), 72 * 2 * 9 + 228)],
)
def test_cost_counts_each_filter_tap(op_type, w_shape, shape, flops):
    feeds = {"x": np.empty((2, 4, 9)), "w": np.empty(w_shape), "b": np.empty(6)}
    nbytes = 4 * (sum(x.size for x in feeds.values()) + np.prod(shape))
    model = make_model(make_node(op_type, feeds, group=2, strides=[2]), 22, feeds)
    assert cost(model) == [("layer", op_type, shape, flops, nbytes)]


@pytest.mark.parametrize(
    ("attributes", "shapes", "message"),
    [
        ({"group": 0}, {}, "group is 0"),
        ({"group": 3}, {}, "do not match for group 3"),
        ({"auto_pad": "SAME"}, {}, "auto_pad 'SAME' is not one of"),
        ({"auto_pad": "VALID", "pads": [1, 0]}, {}, "cannot be combined"),
        ({"strides": [0]}, {}, "strides is .* at least 1"),
        ({"pads": [-1, 0]}, {}, "pads is .* at least 0"),
        ({"pads": [1]}, {}, "needs 2 values"),
        ({"kernel_shape": [2]}, {}, r"kernel_shape is \[2\]"),
        ({}, {"x": (1, 2), "w": (2, 2)}, "equal ranks of at least 3"),
        ({}, {"x": (1, 3, 5)}, "do not match for group 1"),
        ({}, {"w": (2, 2, 0)}, "each kernel size"),
        ({}, {"b": (1,)}, r"must have \(2,\)"),
    ],
)
@pytest.mark.parametrize("op_type", OP_TYPES)
def test_invalid_forms_are_rejected_by_name(op_type, attributes, shapes, message):
    inputs = [np.ones(shape, "f") for shape in ({"x": (1, 2, 5), "w": (2, 2, 3), "b": (2,)} | shapes).values()]
    with pytest.raises(ValueError, match=f"layer.*{message}"):
        make_op(make_node(op_type, "xwb", **attributes), 22)(*inputs)


def test_a_negative_output_size_is_rejected():
    with pytest.raises(ValueError, match="output axis 2 the negative size -1"):
        make_op(make_node("Conv", "xw"), 22)(np.ones((1, 1, 1), "f"), np.ones((1, 1, 3), "f"))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("alpha", [0.25, 2.0, -0.5])
def test_leaky_relu_follows_its_formula(alpha, dtype):
    evaluator = Evaluator(parse_model(f"g (float[] x) => (float[] y) {{ y = LeakyRelu<alpha = {alpha}>(x) }}"))
    for x in np.array([-np.inf, -3, 0, 5, np.inf, np.nan]), np.array(-3.0):
        (y,) = evaluator.run(None, {"x": x.astype(dtype)})
        assert y.dtype == dtype
        np.testing.assert_array_equal(y.astype(float), np.where(x < 0, alpha * x, x))
