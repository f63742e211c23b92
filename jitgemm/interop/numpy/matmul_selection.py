"""Reads the shapes and strides of a call of a ufunc's inner loop, and selects the calls that stay with NumPy."""

from __future__ import annotations

from typing import Annotated

from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, load_word, multiply_saturating
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import Operand

# Break-even points against NumPy 2.4 with OpenBLAS, on two cores of an AMD EPYC. A volume counts multiply-adds.
MIN_FLOAT_VOLUME, MIN_INTEGER_VOLUME = 128, 1024  # below these, the fixed cost of the call path dominates
_MIN_GEMM_BATCH_SIZE, _MIN_GEMV_BATCH_SIZE, _MIN_DOT_BATCH_SIZE = 4, 32, 64  # NumPy calls BLAS once per matrix
_MIN_GEMM_VOLUME = 1 << 15  # for a smaller batch
_LARGE_GEMM_SIZE = 32  # from this M, N and K, BLAS is as fast as a generic kernel
_LONG_DOT_K, _MIN_LONG_DOT_VOLUME = 64, 1 << 19  # a long dot product gains only from a second thread
_MIN_INT64_MATRIX_VOLUME = 32  # AVX2 and NEON have no 64-bit vector multiply
_MAX_BOOL_K, _MAX_BOOL_SKINNY_K, _MIN_WIDE_SIZE = 256, 16, 16


class LoopTraits(Struct):
    has_m: bool  # False where A is a vector: vecmat and vecdot
    has_n: bool  # False where B is a vector: matvec and vecdot
    itemsize: int
    float_bytes: int  # of one real component, or 0 for an integer dtype
    is_bool: bool
    min_volume: int  # NumPy keeps a smaller call; if 0, it keeps none


class OperandLayout(Struct):
    shape: Annotated[list[int], 3]  # batch, rows, columns
    strides: Annotated[list[int], 3]


class LoopLayout(Struct):
    operands: Annotated[list[OperandLayout], Operand.OUT + 1]


@jitable
def read_layout(layout: LoopLayout, traits: LoopTraits, dimensions: int, steps: int) -> None:
    """Describe a call as a batch of matrix products.

    `dimensions` is (batch, M, K, N). `steps` is the three batch strides, then the strides of A, B and `out` in turn.
    Both omit an axis that the ufunc does not have.
    """
    always_inline()
    a, b, out = layout.operands[Operand.A], layout.operands[Operand.B], layout.operands[Operand.OUT]
    has_m, has_n = traits.has_m, traits.has_n
    m = _read_optional(dimensions, 1, has_m, 1)
    k = load_word(dimensions + 8 * (1 + has_m))
    n = _read_optional(dimensions, 2 + has_m, has_n, 1)
    a.shape[0] = b.shape[0] = out.shape[0] = load_word(dimensions)
    a.shape[1], a.shape[2], b.shape[1], b.shape[2], out.shape[1], out.shape[2] = m, k, k, n, m, n
    a.strides[0] = load_word(steps)
    b.strides[0] = load_word(steps + 8)
    out.strides[0] = load_word(steps + 16)
    a.strides[1] = _read_optional(steps, 3, has_m, 0)
    a.strides[2] = load_word(steps + 8 * (3 + has_m))
    b.strides[1] = load_word(steps + 8 * (4 + has_m))
    b.strides[2] = _read_optional(steps, 5 + has_m, has_n, traits.itemsize)
    out.strides[1] = _read_optional(steps, 5 + has_m + has_n, has_m, 0)
    out.strides[2] = _read_optional(steps, 5 + 2 * has_m + has_n, has_n, traits.itemsize)


@jitable
def _read_optional(address: int, index: int, is_present: int, default: int) -> int:
    always_inline()
    return load_word(address + 8 * index) if is_present else default


@jitable
def is_numpy_faster(layout: LoopLayout, traits: LoopTraits) -> bool:
    """It depends on neither the values nor the thread count, so the same call always gives the same bits."""
    always_inline()
    a, b = layout.operands[Operand.A], layout.operands[Operand.B]
    batch_size, m, k, n = a.shape[0], a.shape[1], a.shape[2], b.shape[2]
    volume = multiply_saturating(batch_size * m * n, k)
    if volume < traits.min_volume or traits.min_volume == 0:
        return traits.min_volume != 0
    if traits.is_bool:  # NumPy stops a sum at its first True
        return k > (_MAX_BOOL_SKINNY_K if min(m, n) < _MIN_WIDE_SIZE else _MAX_BOOL_K)
    if traits.float_bytes == 0:
        return traits.itemsize == 8 and multiply_saturating(m * n, k) < _MIN_INT64_MATRIX_VOLUME
    if traits.float_bytes < 4 or k == 1 or not (_fits_blas(a, traits.itemsize) and _fits_blas(b, traits.itemsize)):
        return False  # NumPy runs a scalar loop, or copies the operands
    if m == 1 and n == 1:
        return batch_size < _MIN_DOT_BATCH_SIZE or (k >= _LONG_DOT_K and volume < _MIN_LONG_DOT_VOLUME)
    if m == 1 or n == 1:
        is_matrix_shared = (b.strides[0] if m == 1 else a.strides[0]) == 0  # then the batch becomes one GEMM
        return batch_size < (_MIN_GEMM_BATCH_SIZE if is_matrix_shared else _MIN_GEMV_BATCH_SIZE)
    return batch_size < _MIN_GEMM_BATCH_SIZE and (volume < _MIN_GEMM_VOLUME or min(m, n, k) >= _LARGE_GEMM_SIZE)


@jitable
def _fits_blas(operand: OperandLayout, itemsize: int) -> bool:
    """Whether NumPy passes the operand to BLAS in place: a vector, or a matrix with one contiguous axis."""
    always_inline()
    row_stride, col_stride = operand.strides[1], operand.strides[2]
    if operand.shape[1] == 1 or operand.shape[2] == 1:
        return (col_stride if operand.shape[1] == 1 else row_stride) > 0
    return min(row_stride, col_stride) == itemsize
