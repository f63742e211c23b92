"""ONNX ops beside the direct calls, and MiniLM beside ONNX Runtime. `-m network` selects MiniLM, a download."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import jitgemm
from jitgemm.onnx import Evaluator, make_op
from tests.onnx.graphs import QLINEAR_INPUTS, make_node
from tests.onnx.minilm import (
    VARIANTS,
    compute_cosine,
    find_products,
    get_min_cosine,
    load_initializers,
    make_tokens,
    trace_products,
)
from tests.support.reference import assert_bitwise_equal

X, Q = np.ones((4, 4), np.float32), np.ones((4, 4), np.uint8)
SCALE, ZERO = np.array(0.5, np.float32), np.array(3, np.uint8)
QUANTIZED = Q, SCALE, ZERO, Q, SCALE, ZERO, SCALE, ZERO
TINY_CALLS = {
    "MatMul": (make_node("MatMul"), (X, X), jitgemm.batch_matmul, ()),
    "Gemm": (make_node("Gemm", "abc"), (X, X, X), jitgemm.gemm, ()),
    "MatMulInteger": (make_node("MatMulInteger", "abzz"), (Q, Q, ZERO, ZERO), jitgemm.matmul_integer, ()),
    "QLinearMatMul": (make_node("QLinearMatMul", QLINEAR_INPUTS), QUANTIZED, jitgemm.qlinear_matmul, ()),
    "Einsum": (make_node("Einsum", equation="ij,jk"), (X, X), jitgemm.einsum, ("ij,jk",)),
}


@pytest.mark.parametrize("way", ["op", "direct"])
@pytest.mark.parametrize("op_type", TINY_CALLS)
def test_overhead(measure_call, op_type, way):
    node, inputs, function, options = TINY_CALLS[op_type]
    op, arguments = make_op(node, 21), (*options, *inputs)
    assert_bitwise_equal(op(*inputs), function(*arguments))
    measure_call(
        (lambda: op(*inputs)) if way == "op" else (lambda: function(*arguments)), f"ONNX overhead: {op_type}", True
    )


class MiniLM:
    def __init__(self, name, size):
        self.title, self.variant = f"MiniLM {name} at {size}", name
        self.model, self.feeds = VARIANTS[name](), make_tokens(*map(int, size.split("x")))
        self.nodes, self.values = find_products(self.model), trace_products(self.model, self.feeds)


@pytest.fixture(
    scope="module",
    params=[(name, size) for name in ("float", "int8", "4-bit") for size in ("1x16", "8x128")],
    ids="-".join,
)
def minilm(request):
    return MiniLM(*request.param)


def make_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = jitgemm.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def prepare_jitgemm_products(minilm, outs):
    constants, steps = load_initializers(minilm.model), []
    for node, out in zip(minilm.nodes, outs, strict=True):
        op, inputs = (
            make_op(node, minilm.model.opset_import[0].version, constants),
            [*map(minilm.values.get, node.input)],
        )
        op.plan(*inputs)
        steps.append((op, inputs, out))
    return lambda: [op(*inputs, out=out) for op, inputs, out in steps]


def prepare_onnxruntime_products(minilm, outs):
    """One session runs them all on bound memory, so that its time excludes Python between nodes, and copies."""
    used = {name for node in minilm.nodes for name in node.input}
    feeds = {name: minilm.values[name] for name in sorted(used & minilm.values.keys())}
    results = {node.output[0]: out for node, out in zip(minilm.nodes, outs, strict=True)}
    inputs, outputs = (
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in arrays.items()]
        for arrays in (feeds, results)
    )
    weights = [x for x in minilm.model.graph.initializer if x.name in used]
    graph = helper.make_graph(minilm.nodes, "products", inputs, outputs, weights)
    session = make_session(
        helper.make_model(graph, opset_imports=minilm.model.opset_import, ir_version=minilm.model.ir_version)
    )
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, feeds), (binding.bind_output, results)):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    return lambda: session.run_with_iobinding(binding)


@pytest.mark.network
@pytest.mark.parametrize(
    "prepare", [prepare_jitgemm_products, prepare_onnxruntime_products], ids=["jitgemm", "onnxruntime"]
)
def test_minilm_products(measure_call, minilm, prepare):
    expected = [minilm.values[node.output[0]] for node in minilm.nodes]
    outs = [np.zeros_like(x) for x in expected]
    call = prepare(minilm, outs)
    call()
    assert min(map(compute_cosine, outs, expected)) > 0.999999
    measure_call(call, f"{minilm.title}: its products")


@pytest.mark.network
@pytest.mark.parametrize("load", [Evaluator, make_session], ids=["jitgemm", "onnxruntime"])
def test_minilm_model(measure_call, minilm, load):
    runtime = load(minilm.model)

    def run_model():
        return runtime.run(None, minilm.feeds)[0]

    assert compute_cosine(run_model(), minilm.values["last_hidden_state"]) > get_min_cosine(minilm.variant)
    measure_call(run_model, f"{minilm.title}: the whole model")
