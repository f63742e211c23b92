"""The attention ops with a KV cache, and the small ops of decoders."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

from jitgemm.jit import compiler
from jitgemm.onnx import Evaluator, make_op
from jitgemm.onnx.ops import attention
from tests.onnx.graphs import run_onnxruntime
from tests.onnx.test_microsoft_ops import assert_rejected, check_against_onnxruntime, make_microsoft_node, make_model
from tests.support.operands import make_random_array
from tests.support.reference import assert_bitwise_equal

OUTPUTS = ("y", "present_key", "present_value")
HEADS = {"num_heads": 4, "kv_num_heads": 2}


def make_group_query_inputs(rng, length, total_lengths, capacity, pair_count=8, is_packed=True, dtype=np.float32):
    batch_size = len(total_lengths)
    packed = make_random_array(rng, (batch_size, length, 8 * 16), dtype)
    projections = [packed, None, None] if is_packed else [x.copy() for x in np.split(packed, [64, 96], axis=2)]
    past = [None if capacity is None else make_random_array(rng, (batch_size, 2, capacity, 16), dtype) for _ in "kv"]
    angles = rng.uniform(0, 6, (20, pair_count))
    lengths = np.int32(total_lengths) - 1, np.array(max(total_lengths), np.int32)
    return [*projections, *past, *lengths, np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]


@pytest.mark.parametrize(
    "attributes",
    [{}, {"do_rotary": 1, "scale": 0.3}, {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3}],
    ids=str,
)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("length", "total_lengths", "capacity"), [(5, [5, 5], None), (5, [5], 0), (1, [7], 6), (1, [7, 3], 6), (3, [9], 6)]
)
def test_group_query_attention(length, total_lengths, capacity, is_packed, attributes, rng):
    inputs = make_group_query_inputs(rng, length, total_lengths, capacity, is_packed=is_packed)
    check_against_onnxruntime("GroupQueryAttention", inputs, OUTPUTS, **HEADS, **attributes)


def test_group_query_attention_in_float16(rng):
    inputs = make_group_query_inputs(rng, 1, [7], 6, dtype=np.float16)
    check_against_onnxruntime("GroupQueryAttention", inputs, OUTPUTS, 3e-3, do_rotary=1, **HEADS)


@pytest.mark.parametrize(("length", "total_lengths"), [(1, [7, 3]), (5, [5, 2])])
def test_group_query_attention_updates_a_buffer_in_place(length, total_lengths, rng):
    inputs = make_group_query_inputs(rng, length, total_lengths, 12)
    node = make_microsoft_node("GroupQueryAttention", inputs, OUTPUTS, do_rotary=1, **HEADS)
    expected = run_onnxruntime(*make_model(node, inputs))
    originals = [x.copy() for x in inputs[3:5]]
    y, *presents = make_op(node, 21)(*inputs, out=(None, *inputs[3:5]))
    for index, total in enumerate(total_lengths):
        start = max(0, total - length)
        np.testing.assert_allclose(y[index, :total], expected[0][index, :total], atol=1e-5)  # padding is unspecified
        for present, past, original, reference in zip(presents, inputs[3:5], originals, expected[1:], strict=True):
            assert present is past
            np.testing.assert_allclose(present[index, :, :total], reference[index, :, :total], atol=1e-5)
            assert_bitwise_equal(present[index, :, start + length :], original[index, :, start + length :])


def test_group_query_attention_rejects_other_forms(rng):
    inputs = make_group_query_inputs(rng, 1, [7], 6)
    for name, value in {
        "softcap": 1.0,
        "smooth_softmax": 1,
        "causal": 0,
        "k_quant_type": "PER_TENSOR",
        "local_window_size": 0,
    }.items():
        assert_rejected("GroupQueryAttention", inputs, name, **HEADS, **{name: value})
    assert_rejected("GroupQueryAttention", [*inputs, None, None, inputs[0]], "head_sink", **HEADS)
    assert_rejected("GroupQueryAttention", inputs[:7], "cos_cache", do_rotary=1, **HEADS)
    assert_rejected("GroupQueryAttention", make_group_query_inputs(rng, 1, [8], 6), "seqlens_k has 7", **HEADS)
    quantized = [*inputs[:3], *[x.astype(np.int8) for x in inputs[3:5]], *inputs[5:]]
    assert_rejected("GroupQueryAttention", quantized, "quantized past_key", **HEADS)
    inputs = make_group_query_inputs(rng, 1, [21], 20)
    with pytest.raises(ValueError, match="position 20 is outside"):
        make_op(make_microsoft_node("GroupQueryAttention", inputs, do_rotary=1, **HEADS), 21)(*inputs)


def test_attention_appends_to_a_cache_without_copying_it(rng):
    op = make_op(helper.make_node("Attention", ["q", "k", "v", "", "pk", "pv"], OUTPUTS, is_causal=1), 24)
    current = make_random_array(rng, (3, 2, 2, 1, 16))
    buffer = make_random_array(rng, (2, 2, 2, 4096, 16)).swapaxes(0, 1)  # the keys and the values are interleaved
    expected = op(*current, None, *buffer[..., :4000, :])
    out = np.empty_like(expected[0]), *buffer[..., :4001, :]
    op(*current, None, *buffer[..., :4000, :], out=out)
    tracemalloc.start()
    results = op(*current, None, *buffer[..., :4000, :], out=out)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < buffer.nbytes // 20
    for result, target, reference in zip(results, out, expected, strict=True):
        assert result is target
        np.testing.assert_allclose(result, reference, atol=1e-6)

    swapped = op(*current, None, *buffer[..., :4000, :], out=(None, out[2], out[1]))
    assert_bitwise_equal(np.stack(swapped[1:]), np.stack(expected[1:]))
    with pytest.raises(ValueError, match="an element for each of the outputs"):
        op(*current, None, *buffer[..., :4000, :], out=out[:2])
    with pytest.raises(TypeError, match="float64 for a present"):
        op(*current, None, *buffer[..., :4000, :], out=(None, out[1].astype(float), None))


def test_attention_reads_only_the_valid_keys(rng, monkeypatch):
    key_counts = []
    kernel = attention.attention
    monkeypatch.setattr(attention, "attention", lambda *x, **y: key_counts.append(x[1].shape[2]) or kernel(*x, **y))
    op = make_op(helper.make_node("Attention", ["q", "k", "v", "", "", "", "n"], ["y"], is_causal=1), 24)
    query, (key, value) = make_random_array(rng, (3, 2, 1, 16)), make_random_array(rng, (2, 3, 2, 64, 16))
    y = op(query, key, value, None, None, None, np.array([5, 9, 0]))
    assert key_counts == [5, 9, 0]
    for index, count in enumerate(key_counts):
        assert_bitwise_equal(y[index], kernel(query[index], key[index, :, :count], value[index, :, :count]))


def test_microsoft_attention_writes_its_present_to_out(rng):
    buffer = make_random_array(rng, (2, 1, 2, 9, 4))
    inputs = [make_random_array(rng, (1, 2, 8)), make_random_array(rng, (8, 24)), None, None, buffer[:, :, :, :3]]
    op = make_op(make_microsoft_node("Attention", inputs, ["y", "present"], num_heads=2, unidirectional=1), 17)
    expected = op(*inputs)
    assert_bitwise_equal(op(*inputs, out=(None, buffer[:, :, :, :5]))[0], expected[0])
    assert_bitwise_equal(buffer[:, :, :, :5].copy(), expected[1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 3e-3)])
def test_rms_normalizations(dtype, tolerance, rng):
    x, skip = make_random_array(rng, (2, 2, 3, 21), dtype)
    gamma, bias = make_random_array(rng, (2, 21), dtype)
    for inputs, outputs in (([x, skip, gamma], ["y"]), ([x, skip, gamma, bias], ["y", "", "", "sum"])):
        check_against_onnxruntime("SkipSimplifiedLayerNormalization", inputs, outputs, tolerance, epsilon=0.1)
    for scale, axis in ((gamma, -1), (skip[0], 1)):
        model, feeds = make_model(
            helper.make_node("SimplifiedLayerNormalization", ["x0", "x1"], ["y"], axis=axis), [x, scale]
        )
        (expected,) = run_onnxruntime(model, feeds)
        evaluator = Evaluator(model)
        for y in (evaluator.run(None, feeds)[0], evaluator.run(None, feeds, intermediate=True)["y"]):
            np.testing.assert_allclose(y, expected, atol=4 * tolerance, strict=True)


def test_fast_gelu(rng):
    x = make_random_array(rng, (2, 3, 5))
    check_against_onnxruntime("FastGelu", [x])
    check_against_onnxruntime("FastGelu", [x, x[0, 0]])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 32), (2, 2, 3, 16)])
@pytest.mark.parametrize("position_ids", [[4], [[0, 5, 2], [7, 7, 1]]], ids=str)
@pytest.mark.parametrize("pair_count", [8, 3])
def test_rotary_embedding(pair_count, position_ids, shape, interleaved, rng):
    inputs = [make_random_array(rng, shape), np.array(position_ids), *make_random_array(rng, (2, 9, pair_count))]
    attributes = {} if pair_count == 8 else {"num_heads": 2, "rotary_embedding_dim": 6}
    check_against_onnxruntime("RotaryEmbedding", inputs, interleaved=interleaved, **attributes)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.uint8, 2), (np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)]
)
def test_gather_block_quantized(dtype, bits, has_zero_points, rng):
    codes_per_element = 8 // bits if dtype == np.uint8 else 1
    data, zero_points = (rng.integers(0, 256, (5, -(-size // codes_per_element))).astype(dtype) for size in (48, 3))
    inputs = [data, np.array([[4, -1], [0, 5]]), make_random_array(rng, (5, 3)), *[zero_points][:has_zero_points]]
    node = make_microsoft_node("GatherBlockQuantized", inputs, bits=bits, block_size=16)
    model, feeds = make_model(node, inputs)
    model.graph.initializer.append(numpy_helper.from_array(feeds.pop("x0"), "x0"))
    del model.graph.input[:]
    np.testing.assert_allclose(Evaluator(model).run(None, {})[0], run_onnxruntime(model, {})[0], rtol=1e-6, strict=True)


def test_small_ops_reject_other_forms(rng):
    x = make_random_array(rng, (1, 2, 16))
    rotary = [x, np.array([8]), *make_random_array(rng, (2, 9, 8))]
    gather = [np.zeros((16, 8), np.uint8), np.array([0]), np.ones((16, 1), np.float32)]
    for op_type, inputs, attributes, cause in [
        ("RotaryEmbedding", rotary, {"is_packed_batching": 1}, "is_packed_batching"),
        ("RotaryEmbedding", rotary, {}, "position 9 is outside"),
        ("GatherBlockQuantized", gather, {"quantize_axis": 0}, "quantize_axis=0"),
    ]:
        model, feeds = make_model(make_microsoft_node(op_type, inputs, **attributes), inputs)
        with pytest.raises(ValueError, match=f"{op_type} node 'layer': .*{cause}"):
            Evaluator(model).run(None, feeds)


def test_a_plan_for_one_token_covers_every_length(rng, monkeypatch):
    """One query needs no mask, a prompt the causal kernel, and a later chunk a boolean mask."""
    inputs = make_group_query_inputs(rng, 1, [7], 6)
    op = make_op(make_microsoft_node("GroupQueryAttention", inputs, OUTPUTS, do_rotary=1, **HEADS), 21)
    op.plan(*inputs)
    loaded = set(compiler._addresses)
    for length, total_lengths, capacity in [(5, [5], 0), (3, [9], 6), (1, [7, 3], 12), (1, [4], 3)]:
        op(*make_group_query_inputs(rng, length, total_lengths, capacity))
    assert set(compiler._addresses) == loaded


def test_the_memory_of_a_present_is_reused_only_after_its_last_view(rng):
    inputs = make_group_query_inputs(rng, 1, [4001], 4000)
    op = make_op(make_microsoft_node("GroupQueryAttention", inputs, OUTPUTS, **HEADS), 21)
    view = op(*inputs)[1][0, 1]
    presents = op(*inputs)[1:]
    assert not any(np.shares_memory(view, x) for x in presents)
    addresses = {x.ctypes.data for x in presents}
    del presents
    assert {x.ctypes.data for x in op(*inputs)[1:]} == addresses
