"""The `com.microsoft` ops, against ONNX Runtime's schemas and results."""

import pickle
from itertools import product

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

from jitgemm.onnx import Evaluator, cost, make_op
from jitgemm.onnx.schemas import MICROSOFT_DOMAIN, MICROSOFT_SCHEMAS
from tests.onnx.graphs import run_onnxruntime
from tests.support.operands import assert_still_poisoned, make_poisoned_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close


def make_microsoft_node(op_type, inputs, outputs=("y",), **attributes):
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    return helper.make_node(op_type, names, outputs, "layer", domain=MICROSOFT_DOMAIN, **attributes)


def make_model(node, inputs):
    """Return a model whose first input is fed and whose others are initializers, and its feeds."""
    first = helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(inputs[0].dtype), inputs[0].shape)
    constants = [numpy_helper.from_array(np.asarray(x), f"x{i}") for i, x in enumerate(inputs) if i and x is not None]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(MICROSOFT_DOMAIN, 1)]
    graph = helper.make_graph([node], "g", [first], outputs, constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {"x0": inputs[0]}


def check_against_onnxruntime(op_type, inputs, outputs=("y",), tolerance=2e-5, **attributes):
    """Check `Evaluator`, and for a product also `cost` and `make_op` with and without constants."""
    node = make_microsoft_node(op_type, inputs, outputs, **attributes)
    model, feeds = make_model(node, inputs)
    expected, results = run_onnxruntime(model, feeds), Evaluator(model).run(None, feeds)
    candidates = [results]
    if op_type in MICROSOFT_SCHEMAS:
        op = pickle.loads(pickle.dumps(make_op(node, 17, dict(zip(node.input[1:], inputs[1:], strict=True)))))
        out = make_poisoned_array(expected[0].shape, expected[0].dtype)
        first_only = [inputs[0]] + [None] * len(inputs[1:])
        op.plan(*first_only)
        op(*first_only, out=out)
        assert_bitwise_equal(out, results[0])
        unpacked = op(*inputs)
        candidates.append([x for x in unpacked if x is not None] if len(outputs) > 1 else [unpacked])
        (row,) = cost(model)
        assert (row.shape, row.nbytes) == (out.shape, sum(x.nbytes for x in (*inputs, *expected) if x is not None))
    for candidate in candidates:
        for actual, reference in zip(candidate, expected, strict=True):
            assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
            np.testing.assert_allclose(actual.astype(float), reference, atol=tolerance * np.abs(reference * 1.0).max())


def assert_rejected(op_type, inputs, cause, **attributes):
    out = make_poisoned_array((2, 2))
    with pytest.raises(ValueError, match=f"{op_type} node 'layer': .*{cause}"):
        make_op(make_microsoft_node(op_type, inputs, **attributes), 17)(*inputs, out=out)
    assert_still_poisoned(out)


def make_weights(rng, shape, dtype=np.int8):
    """Return 7-bit values: with larger int8 weights, ONNX Runtime's sums saturate on AVX2."""
    return make_random_array(rng, shape, dtype) // 2


def make_scale(rng, shape=(), dtype=np.float32):
    return np.asarray(rng.uniform(0.01, 0.02, shape), dtype)


@pytest.mark.parametrize("op_type", MICROSOFT_SCHEMAS)
def test_schemas_equal_the_published_ones(op_type):
    (published,) = [x for x in get_all_operator_schema() if (x.domain, x.name) == (MICROSOFT_DOMAIN, op_type)]
    schema = MICROSOFT_SCHEMAS[op_type]
    for actual, expected in ((schema.inputs, published.inputs), (schema.outputs, published.outputs)):
        assert [(x.name, x.type_str, x.option.name) for x in actual] == [
            (x.name, x.typeStr, x.option.name) for x in expected
        ]
    actual_types, expected_types = (
        {x.type_param_str: set(x.allowed_type_strs) for x in owner.type_constraints} for owner in (schema, published)
    )
    assert actual_types == expected_types
    assert {name: (x.type.name, x.required, x.default_value) for name, x in schema.attributes.items()} == {
        name: (x.type.name, x.required, AttributeProto.FromString(x._default_value))
        for name, x in published.attributes.items()
    }


@pytest.mark.parametrize("flags", list(product([0, 1], repeat=4)), ids=str)
def test_fused_matmul(flags, rng):
    operands = []
    for shape, transposes, transposes_batch in zip([(2, 3, 4, 5), (2, 3, 5, 6)], flags[:2], flags[2:], strict=True):
        x = make_random_array(rng, shape)
        x = x.mT if transposes else x
        operands.append(np.ascontiguousarray(np.moveaxis(x, -2, 0) if transposes_batch else x))
    attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    check_against_onnxruntime("FusedMatMul", operands, alpha=0.3, **attributes)


def test_fused_matmul_does_not_transpose_vectors(rng):
    vector, matrix = make_random_array(rng, (3,)), make_random_array(rng, (3, 3))
    check_against_onnxruntime("FusedMatMul", [vector, matrix], transA=1, transB=1)
    check_against_onnxruntime("FusedMatMul", [matrix, vector], transB=1)
    op = make_op(make_microsoft_node("FusedMatMul", [matrix, vector], transA=1), 17)
    assert_matmul_close(op(matrix, vector), matrix.T, vector)  # ONNX Runtime is no oracle for transA with a vector B
    assert_rejected("FusedMatMul", [matrix, matrix], "transBatch needs equal ranks", transBatchA=1)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *[(name, []) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")],
        *[(name, ["alpha"]) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")],
        *[(name, ["alpha", "beta"]) for name in ("HardSigmoid", "ParametricSoftplus", "ScaledTanh")],
        ("Selu", ["alpha", "gamma"]),
    ],
)
def test_fused_gemm(activation, parameters, rng):
    inputs = [make_random_array(rng, shape) for shape in ((4, 3), (5, 4), (5,))]
    attributes = {f"activation_{name}": value for name, value in zip(parameters, (0.3, 0.6), strict=False)}
    options = {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    check_against_onnxruntime("FusedGemm", inputs, activation=activation, **options, **attributes)


def test_unsupported_activations_are_named():
    inputs = [np.ones((2, 2), np.float32)] * 2
    assert_rejected("FusedGemm", inputs, "activation 'Mish' is not one of", activation="Mish")
    assert_rejected("FusedGemm", inputs, r"takes the attributes \['activation_alpha'\]", activation="Elu")
    assert_rejected("FusedGemm", inputs, "node has .*activation_beta", activation="Relu", activation_beta=1.0)


@pytest.mark.parametrize(("b_dtype", "parameter_shape"), [(np.int8, ()), (np.uint8, (5,))])
@pytest.mark.parametrize("input_count", [3, 4, 5])
def test_dynamic_quantize_matmul(input_count, b_dtype, parameter_shape, rng):
    a, b, bias = make_random_array(rng, (2, 3, 40)), make_weights(rng, (40, 5), b_dtype), make_scale(rng, (5,))
    inputs = [a, b, make_scale(rng, parameter_shape), make_random_array(rng, parameter_shape, b_dtype), bias]
    check_against_onnxruntime("DynamicQuantizeMatMul", inputs[:input_count])


@pytest.mark.parametrize(("a_scale_shape", "b_scale_shape"), [((), ()), ((1,), (5,)), ((5,), ()), ((2, 5, 1), (5,))])
@pytest.mark.parametrize("input_count", [4, 7])
def test_matmul_integer_to_float(input_count, a_scale_shape, b_scale_shape, rng):
    a, b = make_random_array(rng, (2, 5, 40), np.uint8), make_weights(rng, (40, 5))
    zero_points = np.array(100, np.uint8), make_random_array(rng, b_scale_shape, np.int8)
    inputs = [a, b, make_scale(rng, a_scale_shape), make_scale(rng, b_scale_shape), *zero_points, make_scale(rng, (5,))]
    if len(a_scale_shape) > 1:
        inputs[6] = None  # ONNX Runtime would apply a per-row scale to the bias too
    check_against_onnxruntime("MatMulIntegerToFloat", inputs[:input_count])


def test_matmul_integer_to_float_with_half_scales():
    inputs = [
        np.uint8([[200, 100]]),
        np.int8([[3], [4]]),
        np.float16(0.5),
        np.float16([0.25]),
        None,
        None,
        np.float16([1]),
    ]
    result = make_op(make_microsoft_node("MatMulIntegerToFloat", inputs), 17)(*inputs)
    assert_bitwise_equal(result, np.float16([[126]]))
    assert_rejected("MatMulIntegerToFloat", [*inputs[:4], np.uint8([1, 2])], r"input 4 .* size must be 1")


@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(0, 0), (1, 1)])
@pytest.mark.parametrize(("c_shape", "parameter_shape"), [(None, ()), ((5,), (5,)), ((3, 1), ())])
@pytest.mark.parametrize("is_requantized", [False, True])
def test_qgemm(is_requantized, c_shape, parameter_shape, transpose_a, transpose_b, rng):
    a = make_random_array(rng, (40, 3) if transpose_a else (3, 40), np.uint8)
    b = make_weights(rng, (5, 40) if transpose_b else (40, 5))
    c = None if c_shape is None else rng.integers(-20000, 20000, c_shape, np.int32)
    b_parameters = make_scale(rng, parameter_shape), make_random_array(rng, parameter_shape, np.int8)
    inputs = [a, make_scale(rng), np.array(128, np.uint8), b, *b_parameters, c]
    inputs += [np.array(0.1, np.float32), np.array(120, np.uint8)] * is_requantized
    check_against_onnxruntime("QGemm", inputs, alpha=0.5, transA=transpose_a, transB=transpose_b)
    assert_rejected("QGemm", [*inputs[:7], np.float32(1)], "y_scale and y_zero_point must both")


@pytest.mark.parametrize("quant_type", [0, 1], ids=["fp4", "nf4"])
@pytest.mark.parametrize(("k", "n", "block_size"), [(64, 4, 32), (21, 5, 16)])
def test_matmul_bnb4(k, n, block_size, quant_type, rng):
    data, absmax = make_random_array(rng, (-(-k * n // 2),), np.uint8), make_scale(rng, (-(-k * n // block_size),))
    attributes = {"K": k, "N": n, "block_size": block_size, "quant_type": quant_type}
    inputs = [make_random_array(rng, (2, 3, k)), data, absmax]
    check_against_onnxruntime("MatMulBnb4", inputs, **attributes)

    def decode(row_count, **options):
        op = make_op(make_microsoft_node("MatMulBnb4", inputs, **attributes, **options), 17)
        return op(np.eye(row_count, dtype=np.float32), data, absmax)

    np.testing.assert_array_equal(decode(n, transB=0), decode(k).T)
    assert_rejected("MatMulBnb4", [inputs[0], data[1:], absmax], "input 1 .* size must be", **attributes)
    assert_rejected("MatMulBnb4", inputs, "quant_type must be 0", **attributes | {"quant_type": 2})
    assert_rejected("MatMulBnb4", inputs, "block_size must be a power of 2", **attributes | {"block_size": 24})


def make_nbits_inputs(rng, k, bits, zero_point_format, block_size=16, n=5):
    block_count = -(-k // block_size)
    zero_points = {
        "omitted": None,
        "packed": make_random_array(rng, (n, -(-block_count * bits // 8)), np.uint8),
        "float": rng.uniform(0, 2**bits - 1, (n, block_count)).astype(np.float32),
    }[zero_point_format]
    data = make_random_array(rng, (n, block_count, block_size * bits // 8), np.uint8)
    inputs = [make_random_array(rng, (2, 3, k)), data, make_scale(rng, (n, block_count)), zero_points]
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": block_size}


@pytest.mark.parametrize("k", [64, 41])
@pytest.mark.parametrize(
    ("bits", "zero_point_format"), [*product([2, 4, 8], ["omitted", "packed"]), (4, "float")], ids=str
)
def test_matmul_nbits(bits, zero_point_format, k, rng):
    inputs, attributes = make_nbits_inputs(rng, k, bits, zero_point_format)
    check_against_onnxruntime("MatMulNBits", inputs, **attributes)
    check_against_onnxruntime("MatMulNBits", [*inputs, None, make_scale(rng, (5,))], accuracy_level=1, **attributes)


def test_matmul_nbits_with_flat_parameters_and_reordered_blocks(rng):
    (a, data, scales, zero_points), attributes = make_nbits_inputs(rng, 64, 4, "packed")
    check_against_onnxruntime("MatMulNBits", [a, data, scales.ravel(), zero_points.ravel()], **attributes)
    ordered_indices = np.arange(64, dtype=np.int32) // 16
    block_indices = rng.permutation(ordered_indices)
    check_against_onnxruntime("MatMulNBits", [a, data, scales, None, block_indices], **attributes)
    inputs = [a, data, scales, zero_points, ordered_indices]  # ONNX Runtime ignores zero points if there is a g_idx
    op = make_op(make_microsoft_node("MatMulNBits", inputs, **attributes), 17)
    np.testing.assert_allclose(op(*inputs), op(*inputs[:4], None), atol=1e-5)
    assert_rejected("MatMulNBits", [a, data, scales, None, block_indices - 1], "outside the range", **attributes)


def test_one_overridden_input_of_matmul_nbits_replaces_the_packed_weights(rng):
    inputs, attributes = make_nbits_inputs(rng, 32, 4, "packed")
    node = make_microsoft_node("MatMulNBits", inputs, **attributes)
    op = make_op(node, 17, dict(zip(node.input, inputs, strict=True)))
    assert_bitwise_equal(op(None, None, 2 * inputs[2], None), 2 * op(None, None, None, None))


def test_unsupported_forms_of_matmul_nbits_are_named(rng):
    (a, data, scales, _), attributes = make_nbits_inputs(rng, 32, 4, "omitted")
    for name, value in {"bits": 3, "weight_prepacked": 1, "accuracy_level": 5, "K": 0}.items():
        assert_rejected("MatMulNBits", [a, data, scales], name, **attributes | {name: value})
    assert_rejected("MatMulNBits", [a, data[:0], scales], "an empty B", **attributes)
    assert_rejected("MatMulNBits", [a, data, scales.T], r"input 2 .* must have \(5, 2\)", **attributes)


def make_attention_inputs(rng, col_count=24):
    return [make_random_array(rng, shape) / 2 for shape in ((2, 3, 6), (6, col_count), (col_count,))]


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past_length", [0, 2])
@pytest.mark.parametrize("mask_format", ["omitted", "ends", "ends and starts", "keys", "pairs"])
def test_attention(mask_format, past_length, unidirectional, rng):
    key_count = 3 + past_length
    mask_index = {
        "omitted": None,
        "ends": np.int32([key_count, 2]),
        "ends and starts": np.int32([key_count, 2, 1, 0]),
        "keys": rng.integers(0, 2, (2, key_count), np.int32),
        "pairs": rng.integers(0, 2, (2, 3, key_count), np.int32),
    }[mask_format]
    inputs = [*make_attention_inputs(rng), mask_index]
    attributes = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    if past_length:
        past = make_random_array(rng, (2, 2, 2, past_length, 4))
        check_against_onnxruntime("Attention", [*inputs, past], ["y", "present"], **attributes)
    else:
        check_against_onnxruntime("Attention", inputs, ["y", "present"], **attributes)
        bias = make_random_array(rng, (1, 2, 3, key_count))
        check_against_onnxruntime("Attention", [*inputs, None, bias], scale=0.3, **attributes)


def test_attention_with_unequal_hidden_sizes(rng):
    inputs = [*make_attention_inputs(rng, 14), np.int32([3, 1])]
    check_against_onnxruntime("Attention", inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 6])
    node = make_microsoft_node("Attention", inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 6])
    assert cost(make_model(node, inputs)[0])[0].flops == 6 * 14 * (2 * 6 + 1) + 2 * 6 * 3 * (4 + 6)
    assert_rejected("Attention", inputs, "the hidden sizes", num_heads=2)


def test_unsupported_forms_of_attention_are_named(rng):
    inputs = make_attention_inputs(rng)
    for name in ("do_rotary", "past_present_share_buffer"):
        assert_rejected("Attention", inputs, name, num_heads=2, **{name: 1})
    assert_rejected("Attention", [*inputs, None, None, None, np.int32([0])], "past_sequence_length", num_heads=2)
    assert_rejected("Attention", [*inputs, np.ones((2, 1, 3, 3), np.int32)], "mask_index of rank 4", num_heads=2)
    op = make_op(make_microsoft_node("Attention", [*inputs, 0], num_heads=2), 17)
    with pytest.raises(NotImplementedError, match=r"mask_index has shape \(8,\)"):
        op(*inputs, np.ones(8, np.int32))


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 37)])
def test_gelu(shape, rng):
    x = np.asarray(make_random_array(rng, shape) * 3)
    check_against_onnxruntime("Gelu", [x])
    if shape:
        check_against_onnxruntime("BiasGelu", [x, make_random_array(rng, shape[-1:])])


@pytest.mark.parametrize("outputs", [["y"], ["y", "", "", "total"]], ids=len)
@pytest.mark.parametrize(("skip_shape", "input_count"), [((2, 3, 37), 5), ((1, 3, 37), 4), ((3, 37), 3)])
def test_skip_layer_normalization(skip_shape, input_count, outputs, rng):
    inputs = [make_random_array(rng, shape) for shape in ((2, 3, 37), skip_shape, (37,), (37,), (37,))]
    check_against_onnxruntime("SkipLayerNormalization", inputs[:input_count], outputs, epsilon=0.1)


def test_training_outputs_are_rejected():
    inputs = [np.ones(2, np.float32)] * 3
    with pytest.raises(NotImplementedError, match=r"node 'layer': output 1 \(mean\)"):
        Evaluator(make_model(make_microsoft_node("SkipLayerNormalization", inputs, ["y", "mean"]), inputs)[0])


@pytest.mark.parametrize("omitted", [(), (1, 4), (7, 8), (8,)], ids=str)
def test_embed_layer_normalization(omitted, rng):
    ids, segments, positions = (rng.integers(0, limit, (2, 4), np.int32) for limit in (9, 2, 6))
    tables = [make_random_array(rng, shape) for shape in ((9, 20), (6, 20), (2, 20), (20,), (20,))]
    inputs = [ids, segments, *tables, np.int32([[1, 1, 1, 1], [1, 1, 0, 0]]), positions]
    inputs = [None if index in omitted else x for index, x in enumerate(inputs)]
    check_against_onnxruntime("EmbedLayerNormalization", inputs, ["y", "mask_index", "total"], epsilon=0.1)
    model, _ = make_model(make_microsoft_node("EmbedLayerNormalization", inputs), inputs)
    with pytest.raises(ValueError, match="node 'layer': input_ids range from -1 to -1"):
        Evaluator(model).run(None, {"x0": np.full_like(ids, -1)})


def test_an_invalid_node_of_an_added_op_is_rejected_while_the_model_loads():
    for input_count, attributes, cause in [(3, {"axis": 0}, "attribute 'axis'"), (2, {}, "input size 2")]:
        inputs = [np.ones(2, np.float32)] * input_count
        model, _ = make_model(make_microsoft_node("SkipLayerNormalization", inputs, **attributes), inputs)
        with pytest.raises(ValueError, match=f"node 'layer': {cause}"):
            Evaluator(model)


def test_a_past_of_another_shape_is_named(rng):
    inputs = [*make_attention_inputs(rng), None, make_random_array(rng, (2, 2, 2, 1, 5))]
    op = make_op(make_microsoft_node("Attention", inputs, num_heads=2), 17)
    with pytest.raises(ValueError, match=r"input 4 .* must have \(2, 2, 2, 1, 4\)"):
        op(*inputs)


@pytest.mark.parametrize("scale_shapes", [((5,), (2, 3, 1)), ((1, 5), (3, 1)), ((), (3, 1)), ((3, 1), (2, 3, 1))])
def test_either_scale_of_matmul_integer_to_float_may_be_per_row(scale_shapes, rng):
    a = make_random_array(rng, (2, 3, 40), np.uint8)
    b = make_weights(rng, (40, 5))
    a_scale, b_scale = (make_scale(rng, shape) for shape in scale_shapes)
    inputs = [a, b, a_scale, b_scale]
    result = make_op(make_microsoft_node("MatMulIntegerToFloat", inputs), 17)(*inputs)
    np.testing.assert_allclose(result, a.astype(np.int64) @ b * a_scale * b_scale, rtol=1e-6)


HALF_ROW = np.float16([40000, 39936, 40064, 40128])
HALF_ONES = np.ones(4, np.float16)
HALF_TOKENS = np.tile(HALF_ROW, (2, 1, 1))


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs"),
    [
        ("SkipLayerNormalization", [HALF_TOKENS, HALF_TOKENS, HALF_ONES], ["y", "", "", "total"]),
        ("SkipLayerNormalization", [HALF_TOKENS, HALF_TOKENS[0], HALF_ONES], ["y"]),
        ("EmbedLayerNormalization", [np.int32([[0], [0]]), None, *HALF_TOKENS, None, HALF_ONES, 0 * HALF_ONES], ["y"]),
    ],
)
def test_half_inputs_of_a_normalization_are_summed_in_float32(op_type, inputs, outputs):
    model, feeds = make_model(make_microsoft_node(op_type, inputs, outputs), inputs)
    row = HALF_ROW.astype(float)
    expected = np.tile((row - row.mean()) / row.std(), (2, 1, 1)).astype(np.float16)
    np.testing.assert_allclose(Evaluator(model).run(None, feeds)[0], expected, atol=1e-3, strict=True)
