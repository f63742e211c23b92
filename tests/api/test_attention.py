"""`attention` against a float64 softmax over whole rows of scores."""

import itertools
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from jitgemm import attention, set_num_threads
from tests.support.cases import copy_next_to_guard_pages
from tests.support.operands import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_still_poisoned,
    make_byte_swapped_copy,
    make_poisoned_array,
    make_random_array,
)
from tests.support.process import run_in_subprocess
from tests.support.reference import assert_bitwise_equal


def assert_attention_close(result, query, key, value, mask=None, *, scale=None, is_causal=False):
    q, k, v = (np.asarray(x).astype(np.float64) for x in (query, key, value))
    k, v = (
        x.repeat(q.shape[-3] // x.shape[-3], -3) if min(q.ndim, x.ndim) > 2 and 1 < x.shape[-3] < q.shape[-3] else x
        for x in (k, v)
    )
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(np.float64)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    expected, magnitude = weights @ v, weights @ abs(v)
    assert result.shape == expected.shape
    info, acc_eps = ml_dtypes.finfo(result.dtype), np.finfo(np.promote_types(result.dtype, np.float32)).eps
    tolerance = 32 * acc_eps * magnitude + float(info.eps) / 2 * abs(expected) + float(info.smallest_subnormal)
    assert (abs(result.astype(np.float64) - expected) <= tolerance).all()


def make_operands(rng, query_shape, key_length, value_size=None, key_head_count=None, dtype=np.float32):
    *batch_shape, _, head_size = query_shape
    if key_head_count:
        batch_shape[-1] = key_head_count
    value_size = head_size if value_size is None else value_size
    shapes = query_shape, (*batch_shape, key_length, head_size), (*batch_shape, key_length, value_size)
    return [make_random_array(rng, shape, dtype) for shape in shapes]


def check_attention(*operands, **options):
    result = attention(*operands, **options)
    assert_attention_close(result, *operands, **options)
    return result


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_dtypes_and_masks_next_to_guard_pages(rng, dtype, is_causal):
    for query_length, key_length, head_size, value_size in [
        (1, 1, 1, 1),
        (1, 67, 19, 5),
        (53, 33, 8, 35),
        (20, 401, 33, 17),
    ]:
        operands = make_operands(rng, (2, 4, query_length, head_size), key_length, value_size, 2, dtype)
        shape, out = (4, query_length, key_length), make_poisoned_array((2, 4, query_length, value_size), dtype)
        for mask in (None, rng.random(shape) < 0.5, make_random_array(rng, shape, dtype)):
            for *arrays, target in copy_next_to_guard_pages(*operands, mask, out):
                assert attention(*arrays, is_causal=is_causal, out=target) is target
                assert_attention_close(target, *operands, mask, is_causal=is_causal)


@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths_around_block_boundaries(rng, is_causal):
    for lengths in itertools.product([1, 16, 17, 48, 49, 193, 800], [1, 15, 17, 383, 385, 2049]):
        check_attention(*make_operands(rng, (lengths[0], 8), lengths[1]), is_causal=is_causal)


@pytest.mark.parametrize(("head_count", "key_head_count"), [(6, 1), (6, 2), (6, 3), (14, 2), (71, 1), (400, 2)])
def test_grouped_heads(rng, head_count, key_head_count):
    for query_length, is_causal in itertools.product([1, 3, 29], [False, True]):
        operands = make_operands(rng, (2, head_count, query_length, 9), 21, 5, key_head_count)
        check_attention(*operands, rng.random((head_count, 1, 21)) < 0.8, is_causal=is_causal)


@pytest.mark.parametrize(
    "batch_shapes",
    [
        ((), (3,), (3,)),
        ((1,), (3,), (1,)),
        ((), (), (2, 3)),
        ((2, 4), (), ()),
        ((2, 4), (1, 2), (2, 1)),
        ((2, 4), (1,), (2,)),
        ((2, 1, 4), (3, 2), (2, 1, 2)),
        ((1,) * 60 + (2, 2), (2,), (2,)),
    ],
)
def test_batch_axes_broadcast(rng, batch_shapes):
    matrix_shapes = (5, 3), (7, 3), (7, 4)
    check_attention(*(make_random_array(rng, x + y) for x, y in zip(batch_shapes, matrix_shapes, strict=True)))


def test_mask_broadcasts_along_any_axes(rng):
    operands = make_operands(rng, (2, 4, 19, 8), 400, key_head_count=2)
    for shape in [(), (400,), (19, 1), *itertools.product([1, 2], [1, 4], [1, 19], [1, 400])]:
        check_attention(*operands, np.asarray(rng.random(shape) < 0.7))
        check_attention(*operands, make_random_array(rng, shape))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(rng, layout):
    operands = [*make_operands(rng, (2, 4, 19, 11), 37, 9, 2), rng.random((4, 19, 37)) < 0.8]
    out = layout(make_poisoned_array((2, 4, 19, 9)))
    assert_attention_close(attention(*map(layout, operands), out=out), *operands)


def test_views_of_a_growing_kv_cache(rng):
    cache = make_poisoned_array((2, 70, 2, 16))  # (key or value, position, head, head_size)
    for length in range(1, 71):
        cache[:, length - 1] = make_random_array(rng, (2, 2, 16))
        check_attention(make_random_array(rng, (8, 1, 16)), *cache[:, :length].swapaxes(1, 2))


def test_mixed_dtypes_are_promoted(rng):
    query, key, value = make_operands(rng, (2, 5, 8), 9)
    mask = rng.standard_normal((5, 9)).astype(np.float16)
    assert check_attention(query, key.astype(np.float16), make_byte_swapped_copy(value), mask).dtype == np.float32
    assert check_attention([[1.0, 2.0]], [[0.5, 1.0], [1.0, 0.0]], [[1.0], [2.0]]).dtype == np.float64


@pytest.mark.parametrize("scale", [0, -0.25, 0.3, np.float32(0.5), np.array(0.125)])
def test_scale(rng, scale):
    check_attention(*make_operands(rng, (2, 20, 8), 400), rng.random(400) < 0.5, scale=scale, is_causal=True)


@pytest.mark.parametrize("query_length", [1, 20])
def test_long_keys_do_not_accumulate_error(rng, query_length):
    query, key, value = make_operands(rng, (query_length, 4), 100_003)
    check_attention(query, key, value + 10)
    check_attention(abs(query), np.sort(key, axis=0), value)  # every block raises the maximum score


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_extreme_scores_select_one_row(dtype):
    for index in (0, 2500, 4999):
        key, value = np.full((5000, 1), -100, dtype), (np.arange(5000) % 200).astype(dtype)[:, None]
        key[index] = 100
        assert_bitwise_equal(attention(np.full((1, 1), 100, dtype), key, value), value[[index]])


@pytest.mark.parametrize("hidden_value", [False, -np.inf])
def test_query_without_visible_key_gives_zeros(rng, hidden_value):
    operands, mask = make_operands(rng, (20, 8), 1000), np.ones((20, 1000), bool if hidden_value is False else "f4")
    mask[3], mask[4, :900], mask[5, 100:] = hidden_value, hidden_value, hidden_value
    assert not check_attention(*operands, mask)[3].any()
    assert not check_attention(*operands, mask, is_causal=True)[3:5].any()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2], ids=str)
def test_mask_of_the_lowest_finite_value_is_added(rng, dtype):
    """Transformer libraries pad with this value, and a row that has nothing else averages the values."""
    query, key, value = make_operands(rng, (20, 8), 500, dtype=dtype)
    is_kept = rng.random((20, 500)) < 0.5
    is_kept[0], is_kept[1, :450] = False, False
    result = attention(query, key, value, np.where(is_kept, 0, np.finfo(dtype).min).astype(dtype))
    assert_attention_close(result[1:], query[1:], key, value, is_kept[1:])
    assert_attention_close(result[:1], query[:1], key, value, scale=0)


def test_every_combination_of_empty_axes(rng):
    for batch_size, head_count, length, key_length, head_size, value_size in itertools.product([0, 2], repeat=6):
        operands = make_operands(rng, (batch_size, head_count, length, head_size), key_length, value_size)
        out = make_poisoned_array((batch_size, head_count, length, value_size))
        for mask in (None, np.ones((length, key_length), bool)):
            assert_attention_close(attention(*operands, mask, out=out), *operands)


@pytest.mark.parametrize("key_index", [0, 500, 999])
def test_nan_reaches_exactly_the_results_that_depend_on_it(rng, key_index):
    for operand_index, index, affected in [
        (0, np.s_[1, 3, 2], np.s_[1, 3]),
        (1, np.s_[1, key_index, 2], np.s_[1]),
        (2, np.s_[1, key_index, 2], np.s_[1, :, 2]),
        (3, np.s_[3, key_index], np.s_[:, 3]),
    ]:
        operands = [*make_operands(rng, (2, 20, 8), 1000), np.zeros((20, 1000), np.float32)]
        operands[operand_index][index], expected = np.nan, np.zeros((2, 20, 8), bool)
        expected[affected] = True
        assert_bitwise_equal(np.isnan(attention(*operands)), expected)


def test_nan_in_a_hidden_key_is_ignored(rng):
    query, key, value = make_operands(rng, (20, 8), 20)
    poisoned_key, mask = np.vstack([key[:-1], make_poisoned_array((1, 8))]), np.arange(20) < 19
    assert_attention_close(attention(query, poisoned_key, value, mask), query, key, value, mask)
    assert_attention_close(
        attention(query, poisoned_key, value, is_causal=True)[:-1], query[:-1], key, value, is_causal=True
    )


def test_out_may_overlap_any_operand_or_be_wider(rng):
    operands = list(make_random_array(rng, (4, 2, 100, 100)))
    expected = attention(*operands)
    for index in range(4):
        copies = [x.copy() for x in operands]
        assert_bitwise_equal(attention(*copies, out=copies[index]), expected)
    assert_bitwise_equal(attention(*operands, out=np.empty(expected.shape)), expected.astype(np.float64))


@pytest.mark.parametrize(("query_shape", "key_length"), [((2, 4, 130, 16), 500), ((8, 1, 32), 5000), ((700, 8), 700)])
def test_bits_do_not_depend_on_thread_count(rng, query_shape, key_length):
    operands = make_operands(rng, query_shape, key_length)
    for is_causal in (False, True):
        set_num_threads(1)
        expected = attention(*operands, is_causal=is_causal)
        for thread_count in (2, 3, 16):
            set_num_threads(thread_count)
            assert_bitwise_equal(attention(*operands, is_causal=is_causal), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_linear_in_the_lengths():
    def measure_peak_growth_bytes():
        import numpy as np

        import jitgemm
        from tests.support.memory import measure_peak_resident_growth

        x, mask = np.ones((8192, 4), np.float32), np.ones(8192, bool)
        jitgemm.attention(x[:800], x[:800], x[:800], mask[:800])
        return measure_peak_resident_growth(lambda: jitgemm.attention(x, x, x, mask))

    assert (
        run_in_subprocess(measure_peak_growth_bytes, JITGEMM_SPECIALIZE=0) < 8192**2 // 2
    )  # the scores are 8 times this


def make_ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"query": make_ones(8)}, ValueError, r"query has shape \(8,\).*at least"),
        ({"key": make_ones(2, 5, 7)}, ValueError, "head sizes"),
        ({"value": make_ones(2, 6, 8)}, ValueError, "lengths"),
        ({"key": make_ones(3, 5, 8), "value": make_ones(3, 5, 8)}, ValueError, "must divide"),
        ({"key": make_ones(8, 5, 8), "value": make_ones(8, 5, 8)}, ValueError, "must divide"),
        ({"key": make_ones(0, 5, 8), "value": make_ones(0, 5, 8)}, ValueError, "must divide"),
        ({"mask": make_ones(3, 4)}, ValueError, r"mask of shape \(3, 4\)"),
        ({"mask": make_ones(2, 3, 5)}, ValueError, "mask of shape"),
        ({"mask": make_ones(2, 4, 3, 5)}, ValueError, "mask of shape"),
        ({"mask": make_ones(3, 5, dtype=np.int64)}, TypeError, "mask has dtype int64"),
        ({"mask": np.ma.ones((3, 5))}, TypeError, "mask"),
        ({"query": make_ones(4, 3, 8, dtype=np.int8)}, TypeError, "query has dtype int8"),
        ({"value": make_ones(2, 5, 8, dtype=np.complex64)}, TypeError, "value has dtype complex64"),
        ({"scale": 1j}, TypeError, "scale must be a real"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"scale": [1, 2]}, TypeError, "scale must be a number"),
        ({"out": make_ones(4, 3, 7)}, ValueError, "out has shape"),
        ({"out": make_ones(4, 3, 8, dtype=np.int32)}, TypeError, "out's dtype"),
        ({"out": np.broadcast_to(make_ones(4, 3, 8), (4, 3, 8))}, ValueError, "read-only"),
        ({"out": as_strided(make_ones(96), (4, 3, 8), (4, 4, 4))}, ValueError, "overlaps itself"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, error, message):
    out = make_poisoned_array((4, 3, 8))
    arguments = {"query": make_ones(4, 3, 8), "key": make_ones(2, 5, 8), "value": make_ones(2, 5, 8), "out": out}
    with pytest.raises(error, match=message):
        attention(**arguments | overrides)
    assert_still_poisoned(out)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("garbage", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("key_length", [20, 900])
def test_hidden_keys_and_values_do_not_reach_the_result(rng, dtype, garbage, key_length):
    query = make_random_array(rng, (2, 4, 9, 8), dtype)
    key, value = make_random_array(rng, (2, 2, 2, key_length, 8), dtype)
    for options in ({"mask": np.arange(key_length) < 9}, {"is_causal": True}):
        expected = attention(query, key, value, **options)
        dirty_key, dirty_value = key.copy(), value.copy()
        dirty_key[..., 9:, :] = dirty_value[..., 9:, :] = garbage
        assert_bitwise_equal(attention(query, dirty_key, dirty_value, **options), expected)
        in_place = query.copy()
        assert_bitwise_equal(attention(in_place, dirty_key, dirty_value, out=in_place, **options), expected)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_nonfinite_value_reaches_exactly_the_queries_that_see_it(rng, dtype):
    query, key, value = make_random_array(rng, (3, 12, 4), dtype)
    expected = attention(query, key, value, is_causal=True)
    value[3, 0], value[5, 1], value[8, 1], value[10, 2] = np.nan, np.inf, -np.inf, -np.inf
    expected[3:, 0], expected[5:8, 1], expected[8:, 1], expected[10:, 2] = np.nan, np.inf, np.nan, -np.inf
    np.testing.assert_array_equal(attention(query, key, value, is_causal=True).astype(float), expected.astype(float))


@pytest.mark.parametrize(("head_count", "key_head_count"), [(1001, 1), (1158, 2)])
def test_many_query_heads_per_key_head(rng, head_count, key_head_count):
    query = make_random_array(rng, (2, head_count, 3, 8))
    key, value = make_random_array(rng, (2, 2, key_head_count, 50, 8))
    mask = rng.random((head_count, 1, 50)) < 0.8
    assert_attention_close(attention(query, key, value, mask), query, key, value, mask)
