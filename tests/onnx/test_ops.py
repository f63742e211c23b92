import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from onnx import AttributeProto, defs, helper
from onnx.reference import ReferenceEvaluator

import jitgemm
from jitgemm.jit import compiler
from jitgemm.onnx import make_op, schemas
from tests.onnx.graphs import QLINEAR_INPUTS, make_node
from tests.support.operands import (
    assert_still_poisoned,
    make_byte_swapped_copy,
    make_exact_array,
    make_poisoned_array,
    make_random_array,
    make_strided_copy,
)
from tests.support.reference import (
    assert_bitwise_equal,
    assert_matmul_close,
    compute_matmul_integer,
    requantize_accumulators,
)

FLOAT_DTYPES, WIDE_INTEGERS = {"float16", "float32", "float64"}, {"int32", "int64", "uint32", "uint64"}
NARROW_INTEGERS = {"int8", "int16", "uint8", "uint16"}
ALL_TYPES = FLOAT_DTYPES | WIDE_INTEGERS | NARROW_INTEGERS | {"bfloat16", "bool", "complex64", "object"}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def make_qlinear_inputs(dtype=np.uint8, scale=np.float32):
    matrix, one, zero = ones(2, 2, dtype=dtype), ones(dtype=scale), np.zeros((), dtype)
    return [matrix, one, zero, matrix, one, zero, one, zero]


def test_every_version_in_onnx_is_known():
    history = [x for x in defs.get_all_schemas_with_history() if x.name in schemas.VERSIONS]
    assert len(history) >= 15
    assert [(x.name, x.since_version) for x in history if x.since_version not in schemas.VERSIONS[x.name]] == []


@pytest.mark.parametrize(
    ("op_type", "opset", "allowed"),
    [
        *[(op_type, opset, FLOAT_DTYPES) for op_type in ("MatMul", "Gemm") for opset in (1, 6, 7, 8)],
        *[(op_type, opset, FLOAT_DTYPES | WIDE_INTEGERS) for op_type in ("MatMul", "Gemm") for opset in (9, 11, 12)],
        *[(op, opset, FLOAT_DTYPES | WIDE_INTEGERS | {"bfloat16"}) for op in ("MatMul", "Gemm") for opset in (13, 29)],
        ("Einsum", 12, FLOAT_DTYPES | WIDE_INTEGERS | NARROW_INTEGERS),
        ("Einsum", 27, FLOAT_DTYPES | WIDE_INTEGERS | NARROW_INTEGERS),
        ("Einsum", 28, FLOAT_DTYPES | WIDE_INTEGERS | NARROW_INTEGERS | {"bfloat16"}),
    ],
)
def test_each_version_takes_its_own_types(op_type, opset, allowed, rng):
    names, attributes = "abc" if op_type == "Gemm" else "ab", {"equation": "ij,jk"} if op_type == "Einsum" else {}
    op = make_op(make_node(op_type, names, **attributes), opset)
    for dtype in sorted(allowed):
        inputs = [make_random_array(rng, shape, dtype) for shape in [(2, 3), (3, 4), (2, 4)][: len(names)]]
        assert op(*inputs).dtype == dtype
        assert_matmul_close(op(*inputs), *inputs)
    for dtype in ALL_TYPES - allowed:
        with pytest.raises(TypeError, match=rf"{op_type} node 'layer': input 0 \('a'\) has type {dtype}, but"):
            op(*[ones(2, 2, dtype=dtype)] * len(names))


@pytest.mark.parametrize("constants", ["", "b", "abc"])
@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(0, 0), (0, 1), (1, 0), (2, -1)])
@pytest.mark.parametrize(("a_shape", "c_shape"), [((5, 3), (5, 1)), ((2, 5, 3), (2, 1, 4)), ((3,), ()), ((2, 0), (4,))])
def test_gemm_attributes(a_shape, c_shape, transpose_a, transpose_b, constants, rng):
    a, b, c = (make_random_array(rng, shape) for shape in (a_shape, (a_shape[-1], 4), c_shape))
    arguments = {"a": a.mT if transpose_a and a.ndim > 1 else a, "b": b.T if transpose_b else b, "c": c}
    proto = make_node("Gemm", "abc", alpha=0.5, beta=-2.0, transA=transpose_a, transB=transpose_b)
    op = make_op(proto, 29, {name: arguments[name] for name in constants})
    assert_matmul_close(
        op(*[None if name in constants else x for name, x in arguments.items()]), a, b, c, alpha=0.5, beta=-2
    )
    assert_matmul_close(op(arguments["a"], -arguments["b"], -c), a, -b, -c, alpha=0.5, beta=-2)


@pytest.mark.parametrize("opset", [1, 6])
def test_old_gemm_broadcasts_only_when_told_to(opset):
    inputs = ones(2, 3), ones(3, 4), ones(4)
    assert_matmul_close(make_op(make_node("Gemm", "abc", broadcast=1), opset)(*inputs), *inputs)
    with pytest.raises(ValueError, match=r"'layer'.*without `broadcast` it must be \(2, 4\)"):
        make_op(make_node("Gemm", "abc"), opset)(*inputs)


@pytest.mark.parametrize("names", [["a", "b"], ["a", "b", ""]])
def test_gemm_without_c(names):
    op, a = make_op(make_node("Gemm", names), 11), ones(2, 2)
    assert op(a, a).tolist() == op(a, a, None).tolist() == [[2, 2], [2, 2]]
    with pytest.raises(ValueError, match="the node omits it"):
        op(a, a, a)


def test_gemm_scalars():
    big, one = np.array([[2**53 + 1]]), ones(1, 1, dtype=np.int64)
    assert make_op(make_node("Gemm", "abc", alpha=2.0), 13)(big, one, one).item() == 2**54 + 3
    assert make_op(make_node("Gemm", "abc", beta=0.0), 13)(ones(1, 1), ones(1, 1), make_poisoned_array(())).item() == 1
    with pytest.raises(ValueError, match="'layer': alpha must be an integer"):
        make_op(make_node("Gemm", alpha=0.5), 13)(one, one)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("a_type", "b_type"), [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_quantized_parameters_by_row_and_column(batch, a_type, b_type, packed, rng):
    a, b = (
        make_random_array(rng, (*batch, 5, 5), a_type),
        make_random_array(rng, (*batch, 5, 5), b_type),
    )  # square, so that swapped row and column parameters would broadcast
    a_zero, b_zero = make_random_array(rng, (*batch, 5, 1), a_type), make_random_array(rng, (*batch, 1, 5), b_type)
    a_scale, b_scale = (rng.uniform(0.5, 1, x.shape).astype(np.float32) for x in (a_zero, b_zero))
    sums, y_scale, y_zero = compute_matmul_integer(a, b, a_zero, b_zero), np.float32(300), a_type(3)
    parameters = [x if batch else x.ravel() for x in (a_scale, a_zero, b_scale, b_zero)]
    arguments = dict(zip(QLINEAR_INPUTS, [a, *parameters[:2], b, *parameters[2:], y_scale, y_zero], strict=True))
    constants = {name: x for name, x in arguments.items() if packed and name[0] != "a"}
    for op_type, names, expected in [
        ("MatMulInteger", ["a", "b"], compute_matmul_integer(a, b)),
        ("MatMulInteger", ["a", "b", "", "b_zero"], compute_matmul_integer(a, b, 0, b_zero)),
        ("MatMulInteger", ["a", "b", "a_zero", "b_zero"], sums),
        ("QLinearMatMul", QLINEAR_INPUTS, requantize_accumulators(sums, a_scale, b_scale, y_scale, y_zero)),
    ]:
        op = make_op(make_node(op_type, names), 10, constants)
        assert_bitwise_equal(op(*[None if name in constants else arguments.get(name) for name in names]), expected)


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_half_scales_are_not_rounded_again(half, rng):
    """The result is the specification's real-valued formula. A multiplier rounded to a half type would change it."""
    a, b, zero = make_random_array(rng, (40, 8), np.uint8), make_random_array(rng, (8, 40), np.uint8), np.uint8(128)
    a_scale, b_scale, y_scale = half(0.0066), half(0.00705), half(0.0107)
    result = make_op(make_node("QLinearMatMul", QLINEAR_INPUTS), 21)(a, a_scale, zero, b, b_scale, zero, y_scale, zero)
    real = compute_matmul_integer(a, b, zero, zero) * float(a_scale) * float(b_scale) / float(y_scale)
    np.testing.assert_array_equal(result, np.clip(np.rint(real) + 128, 0, 255))


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_half_scales_come_with_version_21(half):
    x, zero, scale = np.uint8([[100]]), np.uint8(0), half(2**-13)
    inputs, proto = (x, scale, zero, x, scale, zero, half(2**-19), zero), make_node("QLinearMatMul", QLINEAR_INPUTS)
    assert make_op(proto, 21)(*inputs).tolist() == [[78]]
    with pytest.raises(TypeError, match="QLinearMatMul-10 takes float32"):
        make_op(proto, 20)(*inputs)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij->ji", [(2, 3)]),
        ("ij", [(2, 3)]),
        ("... ii -> ...i", [(2, 3, 3)]),
        ("i->", [(600,)]),
        ("", [()]),
        ("aj,jB", [(2, 3), (3, 4)]),
        ("i , i", [(3,), (3,)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        (",".join("i" * 20), [(1,)] * 20),
    ],
)
def test_einsum_of_any_number_of_inputs(equation, shapes, dtype, rng):
    inputs = [make_exact_array(rng, shape, dtype) if len(shapes) < 20 else ones(1, dtype=dtype) for shape in shapes]
    op = make_op(make_node("Einsum", map(str, range(len(shapes))), equation=equation), 28)
    expected = np.asarray(np.einsum(equation, *[x.astype(np.int64) for x in inputs])).astype(dtype)
    result, out = op(*inputs), make_poisoned_array(expected.shape, dtype)
    assert type(result) is np.ndarray
    assert result.flags.c_contiguous
    assert not np.shares_memory(result, inputs[0])
    assert op(*inputs, out=out) is out
    np.testing.assert_array_equal(result, expected, strict=True)
    np.testing.assert_array_equal(out, expected, strict=True)


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("outputs", [["y"], ["y", "", "values"], ["y", "keys", "", "scores"]], ids=len)
def test_attention_returns_its_outputs_and_writes_a_strided_out(outputs, softcap, rng):
    inputs = {name: make_random_array(rng, (2, 3, size)) for name, size in {"q": 16, "k": 8, "v": 6}.items()}
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "softcap": softcap, "qk_matmul_output_mode": 1}
    proto = helper.make_node("Attention", list(inputs), outputs, **attributes)
    expected = ReferenceEvaluator(proto).run(None, inputs, intermediate=True)
    out = make_poisoned_array((12, 3, 2)).T
    result = make_op(proto, 23)(*inputs.values(), out=out)
    results = result if len(outputs) > 1 else (result,)
    assert results[0] is out
    for name, actual in zip(outputs, results, strict=True):
        if name:
            np.testing.assert_allclose(actual, expected[name], atol=1e-5, strict=True)
            assert not any(np.shares_memory(actual, x) for x in inputs.values())
        else:
            assert actual is None


@pytest.mark.parametrize("transpose_b", [0, 1])
def test_grouped_matmul_with_packed_weights(transpose_b, rng):
    a, weights, bias = (make_exact_array(rng, shape) for shape in ((6, 3), (4, 3, 5), (4, 5)))
    indices = rng.integers(0, 3, (6, 2))
    constants = {"w": weights.mT if transpose_b else weights, "c": bias}
    op = make_op(make_node("GroupedMatMul", "awic", transB=transpose_b), 29, constants)
    assert_bitwise_equal(op(a, None, indices, None), np.einsum("mk,mskn->msn", a, weights[indices]) + bias[indices])
    for invalid in (-1, 4):
        with pytest.raises(ValueError, match=rf"'layer': input 2 .* to {invalid}, but there are 4 groups"):
            op(a, None, np.full_like(indices, invalid), None)


def test_a_result_without_axes_is_an_array():
    result = make_op(make_node("MatMul"), 13)(ones(3), ones(3))
    assert (type(result), result.shape, result.item()) == (np.ndarray, (), 3)


def test_constants_are_the_ops_own(rng):
    a, b, c = (make_exact_array(rng, (3, 3)) for _ in "abc")
    constants = {"b": b.copy(), "c": c.copy(), "another node's": "is ignored"}
    op = make_op(make_node("Gemm", "abc"), 13, constants)
    constants["b"][...] = constants["c"][...] = np.nan
    assert_matmul_close(op(a, None, None), a, b, c)
    assert_matmul_close(make_op(make_node("Gemm", "ww", transB=1), 13, {"w": b})(None, None), b, b.T)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(("names", "transpose_b"), [("abc", 0), ("abc", 1), ("abb", 0), ("abb", 1), ("bba", 1)])
def test_an_op_is_duplicated_by_its_arguments(names, transpose_b, dtype, duplicate, rng):
    a, b, c = make_exact_array(rng, (3, 3, 3), dtype)
    op = make_op(make_node("Gemm", names, alpha=2.0, transB=transpose_b), 13, {"b": b, "c": c})
    inputs = [a if name == "a" else None for name in names]
    expected = op(*inputs)
    assert_bitwise_equal(duplicate(op)(*inputs), expected)
    assert repr(duplicate(op)) == repr(op)


def test_a_stored_op_loads():
    """The fixture is Gemm-13 with alpha=2, transB=1, B = [[1, 2], [3, 4], [5, 6]] and C = [10, 20, 30]."""
    op = pickle.loads((Path(__file__).parents[1] / "fixtures" / "op-format-1.pickle").read_bytes())
    assert op(np.float32([[1, 10]]), None, None).tolist() == [[52, 106, 160]]
    restore, (version, *fields) = op.__reduce__()
    assert (restore.__module__, restore.__name__, version) == ("jitgemm.onnx", "_restore_op", 1)
    with pytest.raises(ValueError, match="format 2, which needs a newer jitgemm"):
        restore(2, *fields)


def test_a_rows_values_do_not_depend_on_the_batch(rng):
    a, op = make_random_array(rng, (9, 300)), make_op(make_node("MatMul"), 13, {"b": make_random_array(rng, (300, 20))})
    assert_bitwise_equal(op(a[4], None), op(a, None)[4])


def test_inputs_need_not_be_native_ndarrays(rng):
    a, b, op = make_exact_array(rng, (2, 3)), make_exact_array(rng, (3, 4)), make_op(make_node("MatMul"), 13)
    for inputs in [(memoryview(a), b), (make_byte_swapped_copy(a), b), (a, jitgemm.pack(b))] * 2:
        assert_matmul_close(op(*inputs), a, b)
    assert_matmul_close(make_op(make_node("MatMul", domain="ai.onnx"), 13, {"b": jitgemm.pack(b)})(a, None), a, b)


def test_a_new_shape_is_not_checked_again(monkeypatch):
    op = make_op(make_node("Gemm"), 13, {"b": ones(3, 2)})
    op(ones(1, 3), None)
    monkeypatch.setattr("jitgemm.onnx.node.Node.check_dtypes", lambda *_: pytest.fail("checked again"))
    assert [op(ones(m, 3), None).shape for m in (2, 5)] == [(2, 2), (5, 2)]


def test_threads_share_an_op(rng):
    b = make_exact_array(rng, (8, 8))
    op, inputs = make_op(make_node("MatMul"), 13, {"b": b}), [make_exact_array(rng, (m % 9, 8)) for m in range(100)]
    with ThreadPoolExecutor(4) as pool:
        for a, result in zip(inputs, pool.map(lambda a: op(a, None), inputs), strict=True):
            assert_matmul_close(result, a, b)


@pytest.mark.parametrize(
    ("proto", "dtype", "constant"),
    [
        (make_node("MatMul"), np.float32, False),
        (make_node("Gemm", alpha=1.0), np.float32, True),
        (make_node("MatMulInteger"), np.uint8, True),
        (make_node("Einsum", equation="...k,kn->...n"), np.float32, False),
    ],
    ids=lambda x: getattr(x, "op_type", ""),
)
def test_a_planned_op_never_compiles(proto, dtype, constant, rng, monkeypatch):
    b, result = make_exact_array(rng, (24, 10), dtype), np.int32 if dtype == np.uint8 else dtype
    op, arguments = make_op(proto, 29, {"b": b} if constant else None), None if constant else b
    out = make_poisoned_array((4, 3, 10), result)
    op.plan((4, 3, 24) if constant else ones(4, 3, 24), arguments, out=out)
    assert_still_poisoned(out)

    class Frozen(dict):
        def __setitem__(self, key, value):
            pytest.fail(f"loaded {key}")

    monkeypatch.setattr(compiler, "_addresses", Frozen(compiler._addresses))
    # A plain call would now specialize every shape.
    monkeypatch.setattr("jitgemm.dispatch.specialization.specializer.SPECIALIZATION.initial_threshold_nanoseconds", 0)
    monkeypatch.setattr("jitgemm.dispatch.specialization.specializer.COMPILE_SECONDS", 0)
    for batch, m in [(4, 3), (1, 1), (0, 2), (7, 13), (40, 300)]:
        values = make_exact_array(rng, (batch, m, 24), dtype)
        for a in (values, values, values, make_strided_copy(values, [2, 1, 0], [1, -2, 1])):
            out = make_poisoned_array((batch, m, 10), result)
            assert op(a, arguments, out=out) is out
            assert_matmul_close(out, a, b)
            assert_bitwise_equal(op(a, arguments), out)


def _make_linked_gemm():
    proto = make_node("Gemm")
    proto.attribute.append(helper.make_attribute_ref("alpha", AttributeProto.FLOAT))
    return proto


@pytest.mark.parametrize(
    ("proto", "opset", "cause"),
    [
        (make_node("LSTM"), 13, "the supported ops are MatMul, Gemm"),
        (make_node("MatMul", domain="com.microsoft"), 1, "default domain"),
        (make_node("MatMul"), 0, "opset 0 is outside"),
        (make_node("MatMul"), 1000, "opset 1000 is outside"),
        (make_node("MatMulInteger"), 9, "opset 9 is outside 10 to"),
        (make_node("MatMul", "abc"), 13, "input size 3"),
        (make_node("MatMul", ["a", ""]), 13, "empty string"),
        (make_node("Gemm"), 10, "input size 2"),
        (make_node("Gemm", "abc", broadcast=1), 7, "attribute 'broadcast' is not in the schema of Gemm-7"),
        (make_node("Gemm", alpha="two"), 13, "'alpha' must have type FLOAT"),
        (_make_linked_gemm(), 13, "alpha has no value"),
        (make_node("Einsum"), 12, "'equation' is missing"),
        (make_node("Einsum", equation="i,j,k"), 12, "is for 3 inputs, but the node has 2"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_node_is_named(proto, opset, cause):
    with pytest.raises(ValueError, match=f"{proto.op_type} node 'layer': .*{cause}"):
        make_op(proto, opset)


def test_a_version_that_is_not_implemented_is_rejected(monkeypatch):
    monkeypatch.setitem(schemas.VERSIONS, "MatMul", (1, 9))
    with pytest.raises(NotImplementedError, match="opset 14 has version 13"):
        make_op(make_node("MatMul"), 14)


def test_a_bad_constant_is_rejected_at_once():
    proto = helper.make_node("MatMul", ["a", "b"], ["y"])
    with pytest.raises(TypeError, match=r"MatMul node with output 'y': input 1 \('b'\) has type int8"):
        make_op(proto, 13, {"b": ones(2, dtype=np.int8)})
    with pytest.raises(TypeError, match="NodeProto, not str"):
        make_op("MatMul", 13)


@pytest.mark.parametrize(
    ("proto", "inputs", "error", "cause"),
    [
        (make_node("MatMul"), [ones(2, 2)], ValueError, "2 inputs .* given 1"),
        (make_node("MatMul"), [ones(2, 2)] * 3, ValueError, "given 3"),
        (make_node("MatMul"), [ones(2, 2)] * 1000, ValueError, "given 1000"),
        (make_node("Gemm", "abc"), [ones(2, 2)] * 2, ValueError, "3 inputs .* given 2"),
        (make_node("MatMul"), [ones(2, 2), None], ValueError, "neither optional nor a constant"),
        (make_node("MatMul"), [ones(2, 2), ones(3, 2)], ValueError, "K is 2 in a and 3 in b"),
        (make_node("MatMul"), [ones(3, 2), ones(2, 2)], ValueError, "out has shape"),
        (make_node("MatMul"), [ones(2, 2), ones(2, 2, dtype=float)], TypeError, "float64, but must match input 0"),
        (make_node("MatMul"), [np.ma.ones((2, 2)), ones(2, 2)], TypeError, "masked"),
        (make_node("Gemm"), [ones(1, 2, 2), ones(2, 2)], ValueError, "Gemm-13 takes a matrix"),
        (make_node("Gemm"), [ones(2, 2), ones(2)], ValueError, r"input 1 \('b'\) has shape \(2,\)"),
        (make_node("Gemm", "abc"), [ones(2, 2), ones(2, 2), ones(3)], ValueError, "does not broadcast"),
        (make_node("MatMulInteger", "abz"), [*[ones(2, 2, dtype="u1")] * 2, np.int8(0)], TypeError, "must match"),
        (
            make_node("QLinearMatMul", QLINEAR_INPUTS),
            make_qlinear_inputs(float8_e4m3fn),
            TypeError,
            "no rule .* float8",
        ),
        (make_node("QLinearMatMul", QLINEAR_INPUTS), [*make_qlinear_inputs()[:6], None, None], ValueError, "y_scale"),
        (make_node("Attention", "qkv"), [ones(1, 2, 2)] * 3, ValueError, "need q_num_heads"),
        (make_node("Attention", "qkv"), [ones(2, 1, 2, 2), *[ones(1, 1, 2, 2)] * 2], ValueError, "do not match"),
        (make_node("Attention", "qkv"), [ones(1, 1, 2, 2)] * 3, ValueError, "out has shape"),
        (make_node("Einsum", "a", equation="ijk"), [ones(2, 2)], ValueError, "ijk|subscripts"),
        (make_node("Einsum", "a", equation="i"), [ones(2)], ValueError, "out has shape"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_inputs_name_the_node_and_write_nothing(proto, inputs, error, cause):
    op, out = make_op(proto, 28), make_poisoned_array((2, 2))
    for attempt in (op, op, op.plan):
        with pytest.raises(error, match=f"{proto.op_type} node 'layer': .*({cause})"):
            attempt(*inputs, out=out)
    assert_still_poisoned(out)


@pytest.mark.parametrize("softcap", [0.0, 5.0])
@pytest.mark.parametrize("mask", [np.ones((3, 1), bool), np.zeros((3, 1), np.float32)])
def test_a_short_attention_mask_broadcasts_in_version_23_and_is_padded_in_24(mask, softcap, rng):
    query, key, value = make_random_array(rng, (3, 1, 2, 3, 4))
    node = make_node("Attention", "qkvm", softcap=softcap)
    unmasked = make_op(make_node("Attention", "qkv", softcap=softcap), 23)(query, key, value)
    np.testing.assert_allclose(make_op(node, 23)(query, key, value, mask), unmasked, atol=1e-6)
    np.testing.assert_allclose(make_op(node, 24)(query, key, value, mask), value[:, :, [0, 0, 0]], atol=1e-6)
    with pytest.raises(ValueError, match="Attention node 'layer'"):
        make_op(node, 23)(query, key, value, np.tile(mask, 2))
