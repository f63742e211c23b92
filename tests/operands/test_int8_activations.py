"""`activation_bits=8`, against the float64 product of activations that NumPy has quantized."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest

from jitgemm import batch_matmul, gemm, pack, pack_quantized, plan, set_num_threads
from tests.support.cases import copy_next_to_guard_pages
from tests.support.dispatcher import assert_no_compilation, use_cpu_target
from tests.support.operands import LAYOUTS, make_poisoned_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

FIXTURE_PATH = Path(__file__).parents[1] / "fixtures" / "packed-format-3-plan-format-2.pickle"


def make_weights(rng, shape, bits=4, block_size=32, has_zero_point=False):
    parameter_shape = (*shape[:-2], -(-shape[-2] // block_size), shape[-1])
    codes, scale = rng.integers(0, 2**bits, shape, np.uint8), make_random_array(rng, parameter_shape)
    zero_point = rng.uniform(0, 2**bits - 1, parameter_shape).astype(np.float32) if has_zero_point else None
    return pack_quantized(codes, scale, zero_point, bits=bits, block_size=block_size, activation_bits=8)


def compute_expected(a, packed):
    """Return the product, and the bound of its rounding error."""
    block_k = packed._format.block_k
    quantized = np.empty(a.shape)
    for start in range(0, a.shape[-1], block_k):
        block = a[..., start : start + block_k].astype(np.float32)
        scale = np.maximum(np.abs(block).max(-1, keepdims=True) / 127, np.finfo(np.float32).tiny)
        quantized[..., start : start + block_k] = np.rint(block * (1 / scale)) * scale.astype(np.float64)
    weights = packed.unpack().astype(np.float64)
    return quantized @ weights, 2e-6 * (np.abs(quantized) @ np.abs(weights))


def assert_product_close(result, a, packed):
    expected, bound = compute_expected(a, packed)
    assert result.shape == expected.shape
    assert (np.abs(result - expected) <= bound).all()


@pytest.mark.parametrize(("bits", "block_size", "has_zero_point"), [(4, 32, 0), (4, 16, 1), (8, 128, 0)])
def test_rows_depend_on_neither_m_nor_threads(rng, bits, block_size, has_zero_point):
    for k, n in [(1, 1), (33, 7), (200, 41), (4200, 150)]:
        packed, a = make_weights(rng, (k, n), bits, block_size, has_zero_point), make_random_array(rng, (101, k))
        set_num_threads(1)
        expected = a @ packed
        assert_product_close(expected, a, packed)
        set_num_threads(2)
        for m in (1, 2, 3, 7, 101):
            for rows, out in copy_next_to_guard_pages(a[:m], make_poisoned_array((m, n), expected.dtype)):
                assert_bitwise_equal(batch_matmul(rows, packed, out), expected[:m])


@pytest.mark.parametrize(
    ("target_name", "bits"),
    [("avx2", 4), ("avx2", 8), ("avx2-vnni", 8), ("avx512", 4), ("neon-dot", 4), ("neon-dot", 8), ("baseline", 4)],
)
def test_sums_never_saturate_on_any_target(rng, target_name, bits):
    codes = rng.integers(0, 2**bits, (300, 19), np.uint8)
    codes[:, :2] = 0, 2**bits - 1
    a = make_random_array(rng, (5, 300))
    a[:2] = [[1], [-1]]
    zero_point = np.full((3, 19), 3) if (target_name, bits) in (("neon-dot", 4), ("avx2-vnni", 8)) else None
    with use_cpu_target(target_name):
        packed = pack_quantized(codes, np.ones((3, 19), "f"), zero_point, bits=bits, block_size=128, activation_bits=8)
        assert_product_close(a @ packed, a, packed)


def test_stacks_vectors_and_layouts(rng):
    packed = make_weights(rng, (2, 3, 70, 35))
    for a_shape, layout in itertools.product([(70,), (5, 70), (3, 1, 70), (4, 2, 1, 20, 70)], LAYOUTS.values()):
        a = make_random_array(rng, a_shape)
        assert_product_close(batch_matmul(layout(a), packed), a, packed)
    assert (np.ones((2, 0), "f") @ make_weights(rng, (0, 3))).tolist() == [[0] * 3] * 2


def test_special_values_reach_only_their_row(rng):
    packed, a = make_weights(rng, (100, 20)), make_random_array(rng, (7, 100))
    a[0, 99], a[1, 0], a[2, 40] = np.nan, np.inf, -np.inf
    a[3:6] *= np.float32([[0], [1e-30], [1e30]])
    result = a @ packed
    assert np.isnan(result[:3]).all()
    assert_product_close(result[3:], a[3:], packed)


def test_epilogue_and_other_dtypes(rng):
    weights, a, c = (make_random_array(rng, shape) for shape in [(64, 20), (5, 64), (20,)])
    packed = pack(weights, bits=4, activation_bits=8)
    assert_bitwise_equal(gemm(a, packed, c, activation="relu"), np.maximum(a @ packed + c, 0))
    assert_product_close(a.astype("f2") @ packed, a.astype("f2"), packed)
    assert_matmul_close(a.astype("f8") @ packed, a.astype("f8"), packed.unpack())
    half = pack(weights.astype("f2"), bits=4, activation_bits=8)
    assert_bitwise_equal(a.astype("f2") @ half, (a.astype("f2").astype("f") @ half).astype("f2"))


def test_pickles_keep_activation_bits():
    weights, a = np.arange(70 * 3, dtype="f").reshape(70, 3) - 100, np.sin(np.arange(140, dtype="f")).reshape(2, 70)
    original = pack(weights, bits=4, activation_bits=8)
    assert repr(original) == "Packed(shape=(70, 3), dtype=float32, bits=4, activation_bits=8)"
    for stored in (FIXTURE_PATH.read_bytes(), pickle.dumps((original, plan(a, original)))):
        packed, planned = pickle.loads(stored)
        with assert_no_compilation():
            assert_bitwise_equal(planned(a, packed), a @ original)


def test_invalid_activation_bits_raise():
    with pytest.raises(ValueError, match="activation_bits must be None or 8, not 4"):
        pack(np.ones((2, 2)), bits=4, activation_bits=4)
    with pytest.raises(ValueError, match="pass bits=4 or bits=8"):
        pack(np.ones((2, 2)), activation_bits=8)
