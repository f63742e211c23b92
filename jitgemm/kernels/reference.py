"""The executable specification of batched matmul: the tuned kernels' algorithm, as plain loops on arrays.

The driver runs one task per output tile of each matrix, and a task accumulates over K one block at a
time. The tuned path adds packing, register-tiled microkernels and block sizes that depend on the CPU, so
its floating-point results may differ by rounding. Only tests and notebooks import this module.
"""

from __future__ import annotations

from math import prod

import numpy as np
from numba import njit, prange

from jitgemm.runtime.threads import start_numba_pool
from jitgemm.spec.dtypes import get_accumulator_dtype, get_result_dtype, has_kernel
from jitgemm.spec.shapes import Shape, infer_gemm_shape

TILE_M, TILE_N, BLOCK_K = 16, 64, 128  # in elements


def reference_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a @ b` as an array, with the shape and dtype that `batch_matmul` gives. Copies both operands."""
    gemm, dtype = infer_gemm_shape(a.shape, b.shape), get_result_dtype(a.dtype, b.dtype)
    if not has_kernel(dtype):
        raise TypeError(f"a and b have dtypes {a.dtype} and {b.dtype}, which promote to {dtype}, which has no kernel")
    # The final cast from uint64 wraps to any narrower integer, and maps a nonzero count to True.
    accumulator_dtype = np.dtype(np.uint64) if dtype.kind in "biu" else get_accumulator_dtype(dtype)
    a_indices, b_indices = (_map_batch_indices(x.shape[:-2], gemm.batch_shape) for x in (a, b))
    a = a.astype(accumulator_dtype, order="C").reshape(prod(a.shape[:-2]), gemm.m, gemm.k)
    b = b.astype(accumulator_dtype, order="C").reshape(prod(b.shape[:-2]), gemm.k, gemm.n)
    out = np.zeros((prod(gemm.batch_shape), gemm.m, gemm.n), accumulator_dtype)
    start_numba_pool()  # on TBB if possible, which shares cores with other pools
    _multiply_batch(a, b, a_indices, b_indices, out)
    return out.astype(dtype).reshape(gemm.shape)


def _map_batch_indices(operand_batch_shape: Shape, batch_shape: Shape) -> np.ndarray:
    """Return, for each output matrix, the flat index of the operand's matrix. A broadcast axis repeats indices."""
    indices = np.arange(prod(operand_batch_shape)).reshape(operand_batch_shape)
    return np.broadcast_to(indices, batch_shape).flatten()


@njit(parallel=True)
def _multiply_batch(
    a: np.ndarray, b: np.ndarray, a_indices: np.ndarray, b_indices: np.ndarray, out: np.ndarray
) -> None:
    """Add `a[a_indices[i]] @ b[b_indices[i]]` to `out[i]`. Tasks write disjoint tiles, so they need no locks."""
    batch_size, m, n = out.shape
    row_tile_count, col_tile_count = (m + TILE_M - 1) // TILE_M, (n + TILE_N - 1) // TILE_N
    for task_index in prange(batch_size * row_tile_count * col_tile_count):
        batch_index, tile_index = divmod(np.int64(task_index), row_tile_count * col_tile_count)
        row = tile_index // col_tile_count * TILE_M
        col = tile_index % col_tile_count * TILE_N
        a_panel = a[a_indices[batch_index], row : row + TILE_M]  # slicing clips the tail tiles
        _multiply_tile(a_panel, b[b_indices[batch_index]], out[batch_index, row : row + TILE_M], col)


@njit
def _multiply_tile(a_panel: np.ndarray, b: np.ndarray, out_panel: np.ndarray, col_start: int) -> None:
    """Add `a_panel @ b` to `TILE_N` columns of `out_panel`. Summing each K block separately limits rounding error."""
    col_count = min(TILE_N, b.shape[1] - col_start)
    accumulators = np.empty(col_count, out_panel.dtype)
    for k_start in range(0, len(b), BLOCK_K):
        for row in range(len(out_panel)):
            accumulators[:] = 0
            for k in range(k_start, min(k_start + BLOCK_K, len(b))):
                a_value = a_panel[row, k]
                b_row = b[k, col_start:]
                for col in range(col_count):  # unit stride, so LLVM vectorizes it
                    accumulators[col] += a_value * b_row[col]
            for col in range(col_count):
                out_panel[row, col_start + col] += accumulators[col]
