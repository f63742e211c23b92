import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from jitgemm import describe, pack
from tests.support.dispatcher import assert_no_compilation


@given(mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_dims=4, max_side=4))
def test_shapes_counts_and_indices_agree_with_numpy(shapes):
    a, b = (np.arange(np.prod(shape), dtype=float).reshape(shape) for shape in shapes.input_shapes)
    with assert_no_compilation():
        product = describe(a, b)
    assert product.shape == shapes.result_shape
    assert product.flops == 2 * (np.ones_like(a) @ np.ones_like(b)).sum()
    assert product.nbytes == a.nbytes + b.nbytes + (a @ b).nbytes
    (a_count, b_count, result_count), (a_indices, b_indices) = product.matrix_counts, product.batch_indices()
    assert result_count == np.prod(product.batch_shape)
    gathered = a.reshape(a_count, product.m, product.k)[a_indices], b.reshape(b_count, product.k, product.n)[b_indices]
    assert np.array_equal(np.matmul(*gathered).reshape(product.shape), a @ b)


def test_c_adds_its_bytes_and_one_flop_per_element():
    product = describe(np.ones((5, 2, 3), np.int8), pack(np.ones((3, 4), np.float16)), np.ones(4))
    assert (product.dtype, product.flops, product.nbytes) == (np.float64, 240 + 40, 30 + 12 * 2 + 4 * 8 + 40 * 8)


def test_shape_operand_uses_dtype_or_float32():
    assert describe((2, 3), (3, 4)).nbytes == 4 * 26
    assert describe((2, 3), (3, 4), (4,), dtype="int8").nbytes == 30
    assert describe((2, 3), np.ones((3, 4))).dtype == np.float64
    assert describe((2, 3), (3, 4), 0.5).dtype == np.float32


def test_transposes():
    product = describe((7, 3, 2), (5, 3), transpose_a=True, transpose_b=True)
    assert (product.shape, product.m, product.k, product.n) == ((7, 2, 5), 2, 3, 5)


def test_flop_count_exceeds_64_bits():
    size = np.int64(2**40)
    assert describe((size, size), (size, size)).flops == 2**121


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        (((2, -3), (3, 4)), ValueError, "a has a negative size"),
        (((2, 3), (3, 4.0)), TypeError, "b is a tuple"),
        (((2, 3), (3, 4), (2,)), ValueError, "c of shape"),
    ],
)
def test_invalid_shapes(operands, error, message):
    with pytest.raises(error, match=message):
        describe(*operands)
