"""Lazy `einsum` and `multi_dot` on Dask arrays. Imported only when an operand is one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_letters
from typing import NamedTuple

import dask.array as da
import numpy as np

from jitgemm.api.chains import ChainCall
from jitgemm.api.einsum import einsum_with_cache
from jitgemm.api.multi_dot import MAX_FUSED_LENGTH, multi_dot_with_cache
from jitgemm.interop.dask.chunks import as_dask_array, check_no_out, serial_cache, unwrap_chunk
from jitgemm.planner.contraction_order import Optimize, find_path
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.subscripts import Labels


class _Term(NamedTuple):
    array: da.Array
    labels: Labels


def lazy_chain(call: ChainCall, out: object) -> da.Array:
    """Run the whole chain in each task if that repeats no work, and otherwise contract two operands at a time."""
    check_no_out(out)
    inputs, output = call.subscripts
    terms = [_Term(as_dask_array("an operand", x), labels) for x, labels in zip(call.operands, inputs, strict=True)]
    addends = [] if call.c is None else [_Term(as_dask_array("c", call.c), output[len(output) - call.c.ndim :])]
    chunked_labels = _list_chunked_labels(terms + addends)
    if set(chunked_labels) <= set(output) and any(set(chunked_labels) <= set(labels) for labels in inputs):
        if call.kind.is_matrix_chain:
            task = partial(_run_multi_dot, len(terms), call.result)
        else:
            task = partial(_run_einsum, call.text, call.result, call.result, call.optimize, 0)
        return _map_chunks(task, terms + addends, output, [], call.result)
    total = _contract_pairwise(call, terms)
    for addend, _ in addends:
        total = total + addend.astype(total.dtype)
    return total.astype(call.result)


def _list_chunked_labels(terms: Sequence[_Term]) -> list[str]:
    pairs = (pair for array, labels in terms for pair in zip(labels, array.numblocks, strict=True))
    return list(dict.fromkeys(label for label, chunk_count in pairs if chunk_count > 1))


def _contract_pairwise(call: ChainCall, terms: list[_Term]) -> da.Array:
    """One task for each combination of all labels' chunks would make the graph exponential in the operand count."""
    output, operand_dtype = call.subscripts.output, call.result if len(terms) <= 2 else None
    is_short_matrix_chain = call.kind.is_matrix_chain and len(terms) <= MAX_FUSED_LENGTH
    for indices in find_path(call.subscripts, call.sizes, call.optimize, is_short_matrix_chain):
        group, terms = [terms[i] for i in indices], [x for i, x in enumerate(terms) if i not in indices]
        if len(group) > 1:
            needed = {*output, *(label for term in terms for label in term.labels)}
            labels = tuple(dict.fromkeys(label for term in group for label in term.labels if label in needed))
            group = [_contract(group, labels if terms else output, operand_dtype, call.result)]
        terms += group
    return (terms[0] if terms[0].labels == output else _contract(terms, output, operand_dtype, call.result)).array


def _contract(terms: Sequence[_Term], output: Labels, operand_dtype: np.dtype | None, result: np.dtype) -> _Term:
    """Compute a partial sum for each chunk of the summed labels, and add them, in the accumulator dtype of `result`."""
    dtype, split_labels = get_accumulator_dtype(result), [x for x in _list_chunked_labels(terms) if x not in output]
    letters = dict(zip(dict.fromkeys(label for term in terms for label in term.labels), ascii_letters, strict=False))
    *inputs, result_text = ("".join(map(letters.__getitem__, x)) for x in (*(term.labels for term in terms), output))
    text = f"{','.join(inputs)}->{result_text}"
    task = partial(_run_einsum, text, operand_dtype or dtype, dtype, None, len(split_labels))
    sums = _map_chunks(task, terms, output, split_labels, dtype)
    return _Term(sums.sum(axis=tuple(range(len(split_labels))), dtype=dtype) if split_labels else sums, output)


def _map_chunks(
    task: Callable[..., np.ndarray], terms: Sequence[_Term], output: Labels, split_labels: list[str], dtype: np.dtype
) -> da.Array:
    """The result has a leading axis for each of `split_labels`, with one element per chunk."""
    labels = (*split_labels, *output)
    return da.blockwise(
        task,
        labels,
        *(argument for term in terms for argument in term),
        dtype=dtype,
        meta=np.empty((0,) * len(labels), dtype),
        adjust_chunks=dict.fromkeys(split_labels, 1),
        token="jitgemm",
    )


def _as_chunk(result: object, dtype: np.dtype) -> np.ndarray:
    return result if isinstance(result, np.ndarray) else np.array(result, dtype)


def _run_einsum(
    text: str, operand_dtype: np.dtype, dtype: np.dtype, optimize: Optimize, split_count: int, *chunks: object
) -> np.ndarray:
    operands = list(map(unwrap_chunk, chunks))
    if operand_dtype != dtype:  # the operands are rounded to a half type, but their partial sum is not
        operands = [x.astype(operand_dtype, copy=False) for x in operands]
    order = optimize and ["einsum_path", *optimize]
    result = _as_chunk(einsum_with_cache(serial_cache, text, *operands, dtype=dtype, optimize=order), dtype)
    return result.reshape((1,) * split_count + result.shape)


def _run_multi_dot(operand_count: int, dtype: np.dtype, *chunks: object) -> np.ndarray:
    """`chunks` are those of the operands, and then that of `c` if there is one."""
    arrays = list(map(unwrap_chunk, chunks))
    return _as_chunk(
        multi_dot_with_cache(serial_cache, arrays[:operand_count], *arrays[operand_count:], dtype=dtype), dtype
    )
