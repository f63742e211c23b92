"""Builds the Dask graph of any `Operation` from its labels."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_letters
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from jitgemm.api.einsum import einsum
from jitgemm.api.multi_dot import MAX_FUSED_LENGTH
from jitgemm.api.operation import Operands, Operation, ProductSum
from jitgemm.interop.dask.epilogue import SERIAL_CACHE, apply_epilogue
from jitgemm.kernels.context import Operand
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack
from jitgemm.planner.contraction_order import find_path
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.subscripts import Labels, Subscripts, bind_label_sizes


class _Term(NamedTuple):
    array: da.Array
    labels: Labels


def build_graph(operation: Operation, operands: Operands) -> da.Array:
    """Run the whole operation in each task if that repeats no work, and otherwise contract two factors at a time."""
    if operands[Operand.OUT] is not None:
        raise TypeError("out cannot receive a lazy Dask result: use dask.array.store")
    operation.infer_shape([None if x is None else x.shape for x in operands])
    dtype = operation.infer_dtype(operands)
    product_sum = operation.get_product_sum(operands)
    labels = operation.get_labels(operands)
    output = labels[Operand.OUT]
    assert output is not None

    constants = list(operands)
    terms: dict[int, _Term] = {}
    for index, (x, operand_labels) in enumerate(zip(operands, labels, strict=False)):
        if x is not None and operand_labels is not None:
            constants[index] = None
            if product_sum is None or index in (*product_sum.factors, product_sum.addend):
                terms[index] = _make_term(_as_dask_array(x), operand_labels)

    is_packed = isinstance(operands[Operand.B], Packed)
    if product_sum is None or is_packed:  # with a packed B, a row's bits are then independent of the chunks
        core_labels = terms[Operand.B].labels if is_packed else [x for term in terms.values() for x in term.labels]
        terms = {index: _merge_chunks(term, core_labels) for index, term in terms.items()}
    elif _needs_several_steps(list(terms.values()), output):
        return _build_product_sum(operation, product_sum, terms, output, dtype)
    operation = replace(operation, dtype=dtype) if product_sum else operation  # type: ignore[call-arg]
    task = partial(_run_operation, operation, constants, list(terms), is_packed, dtype)
    return _map_chunks(task, list(terms.values()), output, [], dtype)


def _make_term(array: da.Array, labels: Labels) -> _Term:
    """Axes that repeat a label get the same chunks, which Dask ensures only between different operands."""
    labels = labels[len(labels) - array.ndim :]
    chunks = tuple(array.chunks[labels.index(label)] for label in labels)
    return _Term(array if chunks == array.chunks else array.rechunk(chunks), labels)


def _as_dask_array(x: Any) -> da.Array:
    """One packed matrix is a single node of the graph, which all tasks share. A stack is packed again by each task."""
    if isinstance(x, Packed) and len(x.shape) <= 2:
        name = f"packed-{hashlib.sha256(pickle.dumps(x)).hexdigest()}"
        container = np.full((1,) * len(x.shape), None)
        container.flat[0] = x
        meta = np.empty((0,) * len(x.shape), x.dtype)
        return da.from_array(container, chunks=-1, name=name).map_blocks(np.ndarray.item, chunks=x.shape, meta=meta)
    return x if isinstance(x, da.Array) else da.from_array(x.unpack() if isinstance(x, Packed) else x, chunks=-1)


def _merge_chunks(term: _Term, labels: Sequence[str]) -> _Term:
    """Give one chunk to each axis that has one of `labels`, unless it is a batch axis."""
    axes = [axis for axis, label in enumerate(term.labels) if label in labels and not label.startswith("...")]
    chunked_axes = {axis: -1 for axis in axes if term.array.numblocks[axis] > 1}
    return term._replace(array=term.array.rechunk(chunked_axes)) if chunked_axes else term


def _list_chunked_labels(terms: Sequence[_Term]) -> list[str]:
    pairs = (pair for array, labels in terms for pair in zip(labels, array.numblocks, strict=True))
    return list(dict.fromkeys(label for label, chunk_count in pairs if chunk_count > 1))


def _needs_several_steps(terms: Sequence[_Term], output: Labels) -> bool:
    """Whether a sum spans chunks, or one task for each chunk of the result would repeat an intermediate product."""
    chunked_labels = set(_list_chunked_labels(terms))
    has_intermediates = sum(not set(term.labels) <= set(output) for term in terms) > 2 or len(terms) > 3
    repeats_work = has_intermediates and not any(chunked_labels <= set(term.labels) for term in terms)
    return repeats_work or not chunked_labels <= set(output)


def _build_product_sum(
    operation: Operation, product_sum: ProductSum, terms: dict[int, _Term], output: Labels, dtype: np.dtype
) -> da.Array:
    """One task for each combination of all labels' chunks would make the graph exponential in the factor count."""
    for index in product_sum.conjugated:
        if (array := terms[index].array).dtype.kind in "cO":
            terms[index] = terms[index]._replace(array=array.map_blocks(np.conjugate, dtype=array.dtype))
    factors = [terms[index] for index in product_sum.factors]
    subscripts = Subscripts(tuple(x.labels for x in factors), output)
    sizes = bind_label_sizes(subscripts, [x.array.shape for x in factors])
    is_short_matrix_chain = getattr(operation, "is_matrix_chain", False) and len(factors) <= MAX_FUSED_LENGTH
    operand_dtype = dtype if len(factors) <= 2 else get_accumulator_dtype(dtype)
    for indices in find_path(subscripts, sizes, getattr(operation, "optimize", None), is_short_matrix_chain):
        group = [factors[index] for index in indices]
        factors = [x for index, x in enumerate(factors) if index not in indices]
        needed = {*output, *(label for term in factors for label in term.labels)}
        kept_labels = tuple(dict.fromkeys(label for term in group for label in term.labels if label in needed))
        factors.append(_contract(group, kept_labels if factors else output, operand_dtype))
    addends = [] if product_sum.addend is None else [terms[product_sum.addend]]
    return _map_chunks(partial(apply_epilogue, product_sum, dtype), factors + addends, output, [], dtype)


def _contract(terms: Sequence[_Term], output: Labels, operand_dtype: np.dtype) -> _Term:
    """Compute a partial sum for each chunk of the summed labels, and add them, in the accumulator dtype."""
    dtype = get_accumulator_dtype(operand_dtype)
    split_labels = [label for label in _list_chunked_labels(terms) if label not in output]
    letters = dict(zip(dict.fromkeys(label for term in terms for label in term.labels), ascii_letters, strict=False))
    *inputs, result = ("".join(map(letters.__getitem__, x)) for x in (*(term.labels for term in terms), output))
    task = partial(_run_einsum, f"{','.join(inputs)}->{result}", operand_dtype, len(split_labels))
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


def _unwrap_chunk(chunk: Any) -> Any:
    """Dask wraps a chunk in a list for each axis that the result lacks. `concatenate=True` would copy it."""
    return _unwrap_chunk(chunk[0]) if isinstance(chunk, list) else chunk


def _as_chunk(result: object, dtype: np.dtype) -> np.ndarray:
    return result if isinstance(result, np.ndarray) else np.array(result, dtype)


def _run_operation(
    operation: Operation, constants: Operands, indices: list[int], is_packed: bool, dtype: np.dtype, *chunks: object
) -> np.ndarray:
    operands = list(constants)
    for index, chunk in zip(indices, chunks, strict=True):
        operands[index] = _unwrap_chunk(chunk)
    if is_packed:
        operands[Operand.B] = pack(operands[Operand.B])
    return _as_chunk(operation.run(operands, SERIAL_CACHE), dtype)


def _run_einsum(subscripts_string: str, operand_dtype: np.dtype, split_count: int, *chunks: object) -> np.ndarray:
    dtype = get_accumulator_dtype(operand_dtype)
    operands = list(map(_unwrap_chunk, chunks))
    if operand_dtype != dtype:  # the operands are rounded to a half type, but their partial sum is not
        operands = [x.astype(operand_dtype, copy=False) for x in operands]
    result = _as_chunk(einsum(subscripts_string, *operands, dtype=dtype, _cache=SERIAL_CACHE), dtype)
    return result.reshape((1,) * split_count + result.shape)
