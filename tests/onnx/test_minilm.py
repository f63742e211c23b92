import numpy as np
import pytest

from jitgemm.onnx import Evaluator, cost, make_op
from tests.onnx.minilm import (
    VARIANTS,
    compute_cosine,
    download_model,
    find_products,
    get_min_cosine,
    load_initializers,
    make_tokens,
    trace_products,
)
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

pytestmark = pytest.mark.network
FEEDS = make_tokens(2, 16)
FLOPS_PER_SEQUENCE = 6 * 2 * 16 * 384 * (4 * 384 + 2 * 1536 + 2 * 16)


def check_evaluator(variant, model, values):
    evaluator = Evaluator(model)
    (result,) = evaluator.run(None, FEEDS)
    assert compute_cosine(result, values["last_hidden_state"]) > get_min_cosine(variant)
    (program,) = evaluator._programs.values()
    slow_ops = {"Softmax", "Erf", "ReduceMean", "MatMulInteger", "com.microsoft.Gelu", "com.microsoft.BiasGelu"}
    assert not slow_ops & {step.op_name for step in program.steps}


def check_each_product(model, values):
    constants = load_initializers(model)
    for node in find_products(model):
        result, expected = make_op(node, 11, constants)(*map(values.get, node.input)), values[node.output[0]]
        if node.op_type == "MatMulInteger":
            assert_bitwise_equal(result, expected)
        elif node.op_type == "MatMul":
            assert_matmul_close(result, *[(values | constants)[name] for name in node.input])
        else:
            np.testing.assert_allclose(result, expected, atol=2e-5 * np.abs(expected).max(), strict=True)


def check_cost(model, values):
    arrays, rows = values | load_initializers(model), cost(model, {"batch_size": 2, "sequence_length": 16})
    for row, node in zip(rows, find_products(model), strict=True):
        nbytes = sum(arrays[name].nbytes for name in (*node.input, *node.output) if name)
        assert (row.name, row.shape, row.nbytes) == (node.name, arrays[node.output[0]].shape, nbytes)
    bias_flops = sum(
        arrays[node.output[0]].size * (3 if node.op_type == "Attention" else 1)
        for node in find_products(model)
        if node.op_type in ("Attention", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
    )
    assert sum(row.flops for row in rows) == 2 * FLOPS_PER_SEQUENCE + bias_flops


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_agrees_with_onnx_runtime(variant):
    """One test for each variant, so that parallel workers do not generate it again."""
    model = VARIANTS[variant]()
    values = trace_products(model, FEEDS)
    check_evaluator(variant, model, values)
    check_each_product(model, values)
    check_cost(model, values)


def test_cost_resolves_a_batch_of_one():
    """onnx's own inference fails here, because a 1 that is broadcast with an unknown size stays unknown."""
    assert sum(row.flops for row in cost(download_model("model"), {"input_ids": (1, 16)})) == FLOPS_PER_SEQUENCE
