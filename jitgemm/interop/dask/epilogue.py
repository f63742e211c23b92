"""Lazy `batch_matmul` and `gemm` on Dask arrays. Imported only when an operand is one."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from jitgemm.api.describe import describe
from jitgemm.api.matmul import batch_matmul, gemm, gemm_with_cache, matmul_with_cache
from jitgemm.interop.dask.chunks import as_dask_array, check_no_out, serial_cache, unwrap_chunk
from jitgemm.operands.convert import as_array
from jitgemm.operands.labels import check_matmul_labels
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack
from jitgemm.spec.dtypes import get_accumulator_dtype

_PYTHON_NUMBER_TYPES = (bool, int, float, complex)


def lazy_batch_matmul(
    a: object,
    b: object,
    out: None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`jitgemm.batch_matmul` as a Dask graph."""
    lhs, rhs, _ = _prepare_operands(a, b, None, out, transpose_a, transpose_b, conjugate_a, conjugate_b)
    result_dtype = batch_matmul(_make_empty_matrix(lhs), _make_empty_matrix(rhs), dtype=dtype).dtype
    return _build_graph(_ChunkTasks(result_dtype, None), lhs, rhs, None)


def lazy_gemm(
    a: object,
    b: object,
    c: Any = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
    activation: Any = None,
    dtype: DTypeLike | None = None,
    out: None = None,
) -> da.Array:
    """`jitgemm.gemm` as a Dask graph."""
    scalar_c, array_c = (c, None) if type(c) in _PYTHON_NUMBER_TYPES else (None, c)
    lhs, rhs, addend = _prepare_operands(a, b, array_c, out, transpose_a, transpose_b, conjugate_a, conjugate_b)
    # The eager function on empty operands checks the options and gives the result's dtype.
    empty_operands = _make_empty_matrix(lhs), _make_empty_matrix(rhs)
    empty_c = scalar_c if addend is None else _make_empty_matrix(addend)
    result_dtype = gemm(*empty_operands, empty_c, alpha=alpha, beta=beta, activation=activation, dtype=dtype).dtype
    alpha, beta = as_array("alpha", alpha).item(), as_array("beta", beta).item()
    if beta == 0:
        scalar_c = addend = None
    return _build_graph(_ChunkTasks(result_dtype, _Epilogue(alpha, beta, activation, scalar_c)), lhs, rhs, addend)


def _prepare_operands(
    a: object,
    b: object,
    c: object,
    out: object,
    transpose_a: bool,
    transpose_b: bool,
    conjugate_a: bool,
    conjugate_b: bool,
) -> tuple[da.Array, da.Array | Packed, da.Array | None]:
    """Check the shapes, and return the operands as Dask arrays with the transposes and conjugations applied."""
    check_no_out(out)
    lhs, rhs = as_dask_array("a", a), b if isinstance(b, Packed) else as_dask_array("b", b)
    addend = None if c is None else as_dask_array("c", c)
    describe(lhs, rhs, None if addend is None else addend.shape, transpose_a=transpose_a, transpose_b=transpose_b)
    check_matmul_labels(a, b, c, transpose_a=transpose_a, transpose_b=transpose_b)
    if not isinstance(rhs, Packed):
        rhs = _transform_operand(rhs, transpose_b, conjugate_b)
    elif conjugate_b and rhs.dtype.kind == "c":
        rhs = pack(rhs.unpack().conj())
    return _transform_operand(lhs, transpose_a, conjugate_a), rhs, addend


def _transform_operand(x: da.Array, transpose: bool, conjugate: bool) -> da.Array:
    if transpose and x.ndim > 1:
        x = x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    return x.map_blocks(np.conjugate, dtype=x.dtype) if conjugate and x.dtype.kind in "cO" else x


def _make_empty_matrix(x: da.Array | Packed) -> np.ndarray:
    return np.empty((0, 0), x.dtype)


def _build_graph(tasks: _ChunkTasks, a: da.Array, b: da.Array | Packed, c: da.Array | None) -> da.Array:
    """Give vector operands an M or N axis of length 1, and remove it from the result."""
    has_m_axis, has_n_axis = a.ndim > 1, len(b.shape) > 1
    if c is not None:
        c = c[(None,) * max(0, has_m_axis + has_n_axis - c.ndim)]
        c = c if has_n_axis else c[..., None]
        c = c if has_m_axis else c[..., None, :]
    a = a if has_m_axis else a[None]
    if isinstance(b, Packed):
        result = _multiply_packed(tasks, a, b, c)
    else:
        result = _multiply_chunked(tasks, a, b if has_n_axis else b[:, None], c)
    return result[..., slice(None) if has_m_axis else 0, slice(None) if has_n_axis else 0]


def _multiply_chunked(tasks: _ChunkTasks, a: da.Array, b: da.Array, c: da.Array | None) -> da.Array:
    if a.numblocks[-1] == b.numblocks[-2] == 1:
        return _map_chunks(tasks.multiply, tasks.dtype, (a, "mk"), (b, "kn"), (c, "mn"))
    accumulator_dtype = get_accumulator_dtype(tasks.dtype)
    partial_sums = _map_chunks(tasks.compute_partial_sums, accumulator_dtype, (a, "mk"), (b, "kn"), split_k=True)
    sums = partial_sums.sum(axis=0, dtype=accumulator_dtype)
    return _map_chunks(tasks.apply_epilogue, tasks.dtype, (sums, "mn"), (c, "mn"))


def _multiply_packed(tasks: _ChunkTasks, a: da.Array, b: Packed, c: da.Array | None) -> da.Array:
    """K is not split and every task uses a packed `b`, so a row's bits are independent of the chunking."""
    a = a.rechunk({-1: -1})
    if len(b.shape) != 2:
        values = as_dask_array("b", b.unpack() if len(b.shape) > 1 else b.unpack()[:, None])
        return _map_chunks(tasks.pack_and_multiply, tasks.dtype, (a, "mk"), (values, "kn"), (c, "mn"))
    # As the element of an object array, `b` is one node of the graph, which all tasks share.
    container = np.empty((1, 1), object)
    container[0, 0] = b
    shared_b = da.from_array(container, chunks=-1, name=f"packed-{hashlib.sha256(pickle.dumps(b)).hexdigest()}")
    c = None if c is None else c.rechunk({-1: -1})
    operands = (a, "mk"), (shared_b, "uv"), (c, "mw")  # the result lacks u, v and w, so those axes are passed whole
    return _map_chunks(tasks.multiply_shared, tasks.dtype, *operands, new_axes={"n": b.shape[1]})


def _map_chunks(
    function: Callable[..., np.ndarray],
    dtype: np.dtype,
    *operands: tuple[da.Array | None, str],
    split_k: bool = False,
    new_axes: dict[str, int] | None = None,
) -> da.Array:
    """Call `function` on corresponding chunks. Each operand comes with index labels for its last two axes."""
    present = [(x, labels) for x, labels in operands if x is not None]
    batch_labels = [f"batch{axis}" for axis in range(max(x.ndim for x, _ in present) - 2)]
    arguments: list[object] = []
    for x, labels in present:
        arguments += x, (*batch_labels[len(batch_labels) + 2 - x.ndim :], *labels)
    result_labels = (*"k" * split_k, *batch_labels, *"mn")
    return da.blockwise(
        function,
        result_labels,
        *arguments,
        dtype=dtype,
        meta=np.empty((0,) * len(result_labels), dtype),
        adjust_chunks={"k": 1} if split_k else None,
        new_axes=new_axes,
        token="jitgemm",
    )


def _scale_complex(factor: complex, x: np.ndarray) -> np.ndarray:
    """Multiply as the kernels do: a zero imaginary part of `factor` does not turn an infinity into NaN."""
    result = np.empty(x.shape, x.dtype)
    result.real, result.imag = factor.real * x.real, factor.real * x.imag
    if factor.imag != 0:
        result.real -= factor.imag * x.imag
        result.imag += factor.imag * x.real
    return result


class _Epilogue(NamedTuple):
    alpha: complex
    beta: complex
    activation: str | None
    scalar_c: complex | None  # a Python number, which takes the precision of the result


class _ChunkTasks(NamedTuple):
    """The functions that the graph's tasks call."""

    dtype: np.dtype
    epilogue: _Epilogue | None

    def multiply(self, a: object, b: object, c: object = None, out: np.ndarray | None = None) -> np.ndarray:
        a, b = unwrap_chunk(a), unwrap_chunk(b)
        if self.epilogue is None:
            return matmul_with_cache(serial_cache, a, b, out, False, False, self.dtype)
        alpha, beta, activation, scalar_c = self.epilogue
        c = scalar_c if c is None else unwrap_chunk(c)
        return gemm_with_cache(serial_cache, a, b, c, alpha, beta, False, False, activation, self.dtype, out)

    def multiply_shared(self, a: object, container: object, c: object = None) -> np.ndarray:
        return self.multiply(a, unwrap_chunk(container).item(), c)

    def pack_and_multiply(self, a: object, b: object, c: object = None) -> np.ndarray:
        return self.multiply(a, pack(unwrap_chunk(b)), c)

    def compute_partial_sums(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        accumulator_dtype = get_accumulator_dtype(self.dtype)
        if accumulator_dtype != self.dtype:  # the operands are still rounded to the half type first
            a, b = a.astype(self.dtype, copy=False), b.astype(self.dtype, copy=False)
        return _ChunkTasks(accumulator_dtype, None).multiply(a, b)[None]

    def apply_epilogue(self, sums: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        if self.epilogue is None:
            return sums.astype(self.dtype, copy=False)
        if self.dtype.kind == "c":  # no activation; and a product with 1+0j would turn an infinity into NaN
            alpha, beta, _, scalar_c = self.epilogue
            addend = scalar_c if c is None else c
            with np.errstate(all="ignore"):
                result = _scale_complex(alpha, sums)
                return result if addend is None else result + _scale_complex(beta, np.asarray(addend, self.dtype))
        # The epilogue of the exact product [[1]] @ sums, so that the result is rounded once.
        out, as_rows = np.empty(sums.shape, self.dtype), np.s_[..., None, :]
        one, c = np.ones((1, 1), sums.dtype), None if c is None else c[as_rows]
        self._replace(dtype=sums.dtype).multiply(one, sums[as_rows], c, out[as_rows])
        return out
