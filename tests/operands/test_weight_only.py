"""Float activations against narrow packed weights: block-quantized codes, 8-bit integers and bfloat16."""

import copy
import itertools
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jitgemm import batch_matmul, gemm, matmul_integer, pack, pack_quantized, plan, set_num_threads
from jitgemm.spec.dtypes import get_accumulator_dtype
from tests.support.cases import copy_next_to_guard_pages
from tests.support.dispatcher import assert_no_compilation, use_cpu_target
from tests.support.operands import FLOAT_DTYPES, LAYOUTS, make_exact_array, make_poisoned_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

FORMAT_2_PATH = Path(__file__).parents[1] / "fixtures" / "packed-format-2.pickle"


def make_quantized(rng, shape, bits=4, block_size=32, dtype=np.float32, has_zero_point=False):
    """Return a Packed, and its weights, which are exact before they are rounded to the accumulator dtype of `dtype`."""
    *batch_shape, k, n = shape
    parameter_shape = (*batch_shape, -(-k // block_size), n)
    codes, scale = rng.integers(0, 2**bits, shape, np.uint8), make_random_array(rng, parameter_shape, dtype) / 2**bits
    scale, rows = scale.astype(dtype), np.s_[..., np.arange(k) // block_size, :]
    zero_point = rng.integers(0, 2**bits, parameter_shape, np.uint8) if has_zero_point else None
    steps = codes.astype(np.float64) - (zero_point[rows] if has_zero_point else 2 ** (bits - 1))
    packed = pack_quantized(codes, scale, zero_point, bits=bits, block_size=block_size)
    return packed, (steps * scale.astype(np.float64)[rows]).astype(get_accumulator_dtype(np.dtype(dtype)))


def make_lossless(rng, shape, dtype):
    values = make_random_array(rng, shape, dtype)
    return pack(values), values


WEIGHT_FORMATS = {
    "4-bit": make_quantized,
    "4-bit-zero-point": lambda rng, shape: make_quantized(rng, shape, 4, 16, has_zero_point=True),
    "8-bit": lambda rng, shape: make_quantized(rng, shape, 8),
    "8-bit-per-column": lambda rng, shape: make_quantized(rng, shape, 8, 10**6, has_zero_point=True),
    "int8": lambda rng, shape: make_lossless(rng, shape, "int8"),
    "uint8": lambda rng, shape: make_lossless(rng, shape, "uint8"),
    "bfloat16": lambda rng, shape: make_lossless(rng, shape, "bfloat16"),
}


def check_products(rng, make_weights, sizes, a_dtype=np.float32):
    """Also check that the bits of a row depend neither on M nor on the thread count."""
    for k, n in sizes:
        (packed, weights), a = make_weights(rng, (k, n)), make_random_array(rng, (53, k), a_dtype)
        set_num_threads(1)
        expected = batch_matmul(a, packed)
        assert_matmul_close(expected, a, weights, is_b_decoded=True)
        set_num_threads(2)
        for m in (1, 2, 3, 7, 53):
            for rows, out in copy_next_to_guard_pages(a[:m], make_poisoned_array((m, n), expected.dtype)):
                assert_bitwise_equal(batch_matmul(rows, packed, out), expected[:m])


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_tails_of_k_and_n(rng, name):
    sizes = itertools.product([0, 1, 3, 7, 8, 9, 31, 32, 33, 127, 130], [0, 1, 7, 16, 17, 63, 64, 65, 131])
    check_products(rng, WEIGHT_FORMATS[name], [*sizes, (1100, 259), (9001, 5)])


@pytest.mark.parametrize("block_size", [16, 48, 64, 80, 256, 300, 301])
def test_block_sizes(rng, block_size):
    check_products(rng, lambda rng, shape: make_quantized(rng, shape, 4, block_size), [(300, 70)])


@pytest.mark.parametrize(
    ("a_dtype", "scale_dtype"),
    [
        *((dtype.name, dtype.name) for dtype in FLOAT_DTYPES[1:]),
        ("float32", "float16"),
        ("float32", "float64"),
        ("bfloat16", "float32"),
        ("float64", "float32"),
        ("complex64", "float32"),
    ],
)
def test_dtypes_of_activations_and_scales(rng, a_dtype, scale_dtype):
    check_products(rng, lambda rng, shape: make_quantized(rng, shape, dtype=scale_dtype), [(1, 1), (550, 70)], a_dtype)


@pytest.mark.parametrize(("a_dtype", "name"), [("float16", "int8"), ("bfloat16", "uint8"), ("float64", "int8")])
def test_other_activations_with_lossless_weights(rng, a_dtype, name):
    check_products(rng, WEIGHT_FORMATS[name], [(3, 1), (550, 70)], a_dtype)


@pytest.mark.parametrize(
    ("target_name", "name"),
    [
        ("baseline", "4-bit"),
        ("avx2", "4-bit-zero-point"),
        ("avx512", "4-bit"),
        ("neon-dot", "8-bit-per-column"),
        ("neon-dot", "int8"),
        ("avx512-bf16", "bfloat16"),
    ],
)
def test_other_cpu_targets(rng, target_name, name):
    packed, weights = WEIGHT_FORMATS[name](rng, (70, 35))
    stored, a = pickle.dumps(packed), make_random_array(rng, (3, 70))
    with use_cpu_target(target_name):
        check_products(rng, WEIGHT_FORMATS[name], [(1, 1), (33, 17), (550, 131)])
        assert_matmul_close(batch_matmul(a, pickle.loads(stored)), a, weights)


@pytest.mark.parametrize("name", ["4-bit", "int8"])
def test_stacks_vectors_and_layouts(rng, name):
    packed, weights = WEIGHT_FORMATS[name](rng, (2, 3, 70, 35))
    for a_shape, layout in itertools.product([(70,), (5, 70), (3, 1, 70), (4, 2, 1, 20, 70)], LAYOUTS.values()):
        a = make_random_array(rng, a_shape)
        out = layout(make_poisoned_array((a @ weights).shape))
        assert_matmul_close(batch_matmul(layout(a), packed, out), a, weights)
        assert_bitwise_equal(out, batch_matmul(a, packed))


@pytest.mark.parametrize("name", ["4-bit", "int8"])
def test_nan_in_a_reaches_only_its_row(rng, name):
    (packed, _), a = WEIGHT_FORMATS[name](rng, (37, 20)), make_random_array(rng, (3, 37))
    a[1, 0] = np.nan  # adjoins the tail of row 0
    assert np.isnan(batch_matmul(a, packed)).sum(1).tolist() == [0, 20, 0]


@pytest.mark.parametrize("magnitude", [1e-42, 1e-36, 1e-30, 1e30, 2e37, 0])
def test_extreme_scales(rng, magnitude):
    codes, scale = rng.integers(0, 16, (64, 20), np.uint8), np.float32(rng.uniform(0.5, 1, (2, 20)) * magnitude)
    packed, identity = pack_quantized(codes, scale, bits=4, block_size=32), np.eye(64, dtype=np.float32)
    weights = (codes.astype(np.float32) - 8) * scale.repeat(32, 0)
    assert np.array_equal(packed.unpack(), weights)
    assert np.array_equal(batch_matmul(identity, packed), weights)
    assert np.array_equal(batch_matmul(identity[:, None], packed)[:, 0], weights)
    assert np.array_equal(batch_matmul(identity[7], packed), weights[7])


def test_fractional_zero_points(rng):
    codes, zero_point = rng.integers(0, 16, (16, 20), np.uint8), np.float32(rng.integers(-8, 80, (1, 20)) / 4)
    packed = pack_quantized(codes, np.full((1, 20), 0.5, np.float32), zero_point, bits=4, block_size=16)
    a, weights = make_exact_array(rng, (2, 16)), (codes - zero_point) / 2
    assert_bitwise_equal(pickle.loads(pickle.dumps(packed)).unpack(), weights)
    assert np.array_equal(batch_matmul(a, packed), a @ weights)


def test_epilogue_and_plan(rng):
    (packed, weights), bias = make_quantized(rng, (550, 70)), make_random_array(rng, (70,))
    a, options = make_random_array(rng, (53, 550)), {"alpha": 0.5, "activation": "relu"}
    expected, planned = gemm(a, packed, bias, **options), plan(a[:1], packed, bias, **options)
    assert_matmul_close(expected, a, weights, bias, **options)
    with assert_no_compilation():
        for m in (1, 2, 53):
            assert_bitwise_equal(planned(a[:m], packed, bias), expected[:m])
        for other in (pack(weights), pack(weights, bits=8)):
            with pytest.raises(TypeError, match="packed with other bits"):
                planned(a, other, bias)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_unpack_and_pickle_are_exact(rng, dtype, bits):
    for shape, block_size, has_zero_point in itertools.product(
        [(0, 3), (3, 0), (0, 5, 3), (1, 1), (33, 7), (2, 1, 300, 67)], [16, 48, 1000], [False, True]
    ):
        packed, weights = make_quantized(rng, shape, bits, block_size, dtype, has_zero_point)
        weights = weights.astype(dtype)
        for x in (packed, pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
            assert (x.shape, x.dtype, x.nbytes) == (shape, dtype, packed.nbytes)
            assert x.unpack().flags.c_contiguous
            assert_bitwise_equal(x.unpack(), weights)


def test_pack_quantized_owns_its_data_in_any_layout(rng):
    arrays = (
        rng.integers(0, 16, (2, 32, 5), np.uint8),
        make_random_array(rng, (2, 2, 5)),
        rng.integers(0, 16, (2, 2, 5)),
    )
    expected = pack_quantized(*arrays, bits=4, block_size=16).unpack()
    for layout in [*LAYOUTS.values(), lambda x: x.astype(x.dtype.newbyteorder())]:
        copies = [layout(x) for x in arrays]
        packed = pack_quantized(*copies, bits=np.int8(4), block_size=np.uint8(16))
        for x in copies:
            x[...] = 0
        assert_bitwise_equal(packed.unpack(), expected)


def test_format_2_pickle_loads():
    codes, stored = np.arange(35 * 3).reshape(35, 3), pickle.loads(FORMAT_2_PATH.read_bytes())
    scale, zero_point = (np.arange(1, 10).reshape(3, 3).repeat(16, 0)[:35] * factor for factor in (0.25, 1))
    assert list(stored) == [("float32", 4), ("bfloat16", 4), ("float64", 8)]
    for (name, bits), packed in stored.items():
        assert_bitwise_equal(packed.unpack(), ((codes % 2**bits - zero_point) * scale).astype(name))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_pack_with_bits_rounds_to_the_nearest_code(rng, dtype, bits):
    b = make_random_array(rng, (2, 96, 9), dtype)
    b[0, :32], b[1, :, 0] = 0, abs(b[1, :, 0])
    packed = pack(b, bits=bits)
    assert (packed.shape, packed.dtype) == (b.shape, dtype)
    assert_bitwise_equal(pack(b.mT, transpose_b=True, bits=bits).unpack(), packed.unpack())
    assert_bitwise_equal(pack(pack(b), bits=bits).unpack(), packed.unpack())
    blocks, rounded = (x.astype(np.float64).reshape(2, 3, 32, 9) for x in (b, packed.unpack()))
    step = abs(blocks).max(2, keepdims=True) / 2 ** (bits - 1)
    is_clipped = abs(blocks) > step * (2 ** (bits - 1) - 0.5)  # one sign has one code fewer
    tolerance = step * (0.5 + 0.5 * is_clipped) + float(ml_dtypes.finfo(dtype).eps) * abs(rounded)
    assert (abs(rounded - blocks) <= tolerance).all()


@pytest.mark.parametrize("shape", [(40,), (0,), (0, 3), (3, 0), (0, 3, 3), (1,) * 62 + (40, 3)])
def test_pack_with_bits_accepts_any_shape(shape):
    b, a = np.full(shape, 3, np.float32), np.ones(shape[-2:][0], np.float32)
    assert_bitwise_equal(pack(b, bits=4).unpack(), b)
    assert_bitwise_equal(batch_matmul(a, pack(b, bits=4)), a @ b)


@pytest.mark.parametrize(("options", "bits_per_weight"), [({}, 32), ({"bits": 8}, 9), ({"bits": 4}, 5)])
def test_nbytes(options, bits_per_weight):
    assert pack(np.ones((256, 512), np.float32), **options).nbytes == 256 * 512 * bits_per_weight // 8


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"codes": np.full((40, 3), 16, np.uint8)}, ValueError, "codes contains 16"),
        ({"codes": np.ones((40, 3), np.int8)}, TypeError, "codes has dtype int8"),
        ({"codes": np.ones(40, np.uint8)}, ValueError, "codes has shape"),
        ({"scale": np.ones((2, 3))}, ValueError, r"scale has shape \(2, 3\).*need \(3, 3\)"),
        ({"scale": np.ones((3, 3), np.int32)}, TypeError, "scale has dtype int32"),
        ({"zero_point": np.ones(3)}, ValueError, "zero_point has shape"),
        ({"zero_point": np.ones((3, 3), complex)}, TypeError, "zero_point has dtype"),
        ({"bits": 2}, ValueError, "bits must be 4 or 8"),
        ({"bits": 4.0}, TypeError, "bits must be an integer"),
        ({"block_size": 0}, ValueError, "block_size must be"),
        ({"block_size": 24}, ValueError, "block_size must be"),
        ({"block_size": None}, TypeError, "block_size must be an integer"),
    ],
)
def test_invalid_quantization_is_rejected(overrides, error, message):
    arguments = {"codes": np.ones((40, 3), np.uint8), "scale": np.ones((3, 3)), "bits": 4, "block_size": 16}
    with pytest.raises(error, match=message):
        pack_quantized(**arguments | overrides)


@pytest.mark.parametrize(
    ("b", "error"), [([[np.nan]], ValueError), ([[-np.inf]], ValueError), ([[1]], TypeError), ([[1j]], TypeError)]
)
def test_pack_with_bits_needs_finite_floats(b, error):
    with pytest.raises(error, match="bits="):
        pack(b, bits=8)


def test_bits_may_be_a_narrow_numpy_integer():
    b = np.float32([[-128], [127]])
    assert_bitwise_equal(pack(b, bits=np.int8(8)).unpack(), b)
    packed = pack_quantized(np.uint8([[0], [255]]), np.float32([[1]]), bits=np.uint8(8), block_size=np.int8(16))
    assert_bitwise_equal(packed.unpack(), b)


def test_quantized_weights_are_rejected_in_integer_products():
    with pytest.raises(TypeError, match="int8 or uint8"):
        matmul_integer(np.ones((2, 16), np.uint8), pack(np.ones((16, 2)), bits=8))


def test_padding_of_k_decodes_to_a_finite_weight():
    codes, scale = np.full((5, 3), 200, np.uint8), np.full((1, 3), 400, np.float16)
    packed = pack_quantized(codes, scale, codes[:1], bits=8, block_size=16)
    for m in (1, 53):
        np.testing.assert_array_equal(batch_matmul(np.ones((m, 5), np.float32), packed), np.zeros((m, 3)))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("dtype", "magnitude"), [("f2", 3e-6), ("f2", 1e-5), ("f4", 1e-43), (ml_dtypes.bfloat16, 1e-39), ("f8", 1e-322)]
)
def test_tiny_weights_are_within_a_quantization_step(rng, dtype, magnitude, bits):
    weights = (magnitude * rng.uniform(0.5, 1, (32, 5))).astype(dtype)
    packed = pickle.loads(pickle.dumps(pack(weights, bits=bits)))
    assert packed.dtype == dtype
    for values in (packed.unpack(), batch_matmul(np.eye(32, dtype=dtype), packed)):
        error = np.abs(values.astype(np.longdouble) - weights.astype(np.float64))
        assert error.max() <= np.longdouble(magnitude) / 2 ** (bits - 1) + float(
            ml_dtypes.finfo(dtype).smallest_subnormal
        )
