"""Rejects labelled operands (pandas, xarray) whose labels disagree, because jitgemm matches elements by index."""

from __future__ import annotations

import re
import reprlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice, permutations
from typing import Any, NamedTuple, Protocol

import numpy as np

from jitgemm.operands.nested import iterate_leaves

KeyedOperand = tuple[str, object, Sequence[Hashable]]  # argument name, operand, a key for each trailing axis
_DEFAULT_DIMENSION_NAME = re.compile(r"dim_\d+")  # what xarray assigns to an unnamed axis
_MAX_PRINTED_LABELS = 6
_ADVICE = "jitgemm does not align labels, so align the operands first, or pass np.asarray() of one"


class _Index(Protocol):
    """The part of `pandas.Index` that is used here."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Hashable]: ...
    def equals(self, other: object) -> bool: ...


class _AxisLabels(NamedTuple):
    dimension_name: Hashable | None
    coordinates: _Index | None


def check_labels(operands: Sequence[KeyedOperand]) -> None:
    """Raise ValueError if two operands have different labels on axes that share a key.

    Each entry is (argument name, the operand as the caller passed it, axis keys aligned with its last axes).
    """
    if not _has_two_labelled([operand for _, operand, _ in operands]):
        return
    axes_by_key: dict[Hashable, dict[int, list[_AxisLabels]]] = defaultdict(lambda: defaultdict(list))
    for operand_index, (_, operand, keys) in enumerate(operands):
        for leaf in iterate_leaves(operand):
            for key, labels in zip(reversed(keys), reversed(_get_axis_labels(leaf)), strict=False):
                axes_by_key[key][operand_index].append(labels)
    for axes in axes_by_key.values():
        for first, second in permutations(axes, 2):
            for labels in axes[second]:  # more than one if the operand is a list of labelled arrays
                _check_axis_pair(operands[first][0], axes[first][0], operands[second][0], labels)


def check_matmul_labels(
    a: object, b: object, c: object = None, *, transpose_a: bool = False, transpose_b: bool = False
) -> None:
    """Check the labels of `a @ b + c` on the batch, M, N and K axes."""
    if _has_two_labelled((a, b, c)):
        check_labels(_assign_matmul_keys(a, b, "c", c, transpose_a, transpose_b))


def check_quantized_labels(a: object, b: object, bias: object, parameters: Mapping[str, object]) -> None:
    """Check `a @ b + bias` and its scales and zero points, whose names in `parameters` start with "a_" or "b_"."""
    if not _has_two_labelled((a, b, bias, *parameters.values())):
        return
    operands = _assign_matmul_keys(a, b, "bias", bias, False, False)
    for name, parameter in parameters.items():
        rank, is_per_row = _get_rank(parameter), name.startswith("a_")
        matrix_keys = ("m",) if is_per_row and rank == 1 else ("m", name) if is_per_row else (name, "n")
        operands.append((name, parameter, (*_make_batch_keys(rank), *matrix_keys)))
    check_labels(operands)


def _assign_matmul_keys(
    a: object, b: object, addend_name: str, addend: object, transpose_a: bool, transpose_b: bool
) -> list[KeyedOperand]:
    a_rank, b_rank = _get_rank(a), _get_rank(b)
    batch_keys = _make_batch_keys(max(a_rank, b_rank))
    a_keys = "k" if a_rank < 2 else "km" if transpose_a else "mk"
    b_keys = "k" if b_rank < 2 else "nk" if transpose_b else "kn"
    result_keys = (a_keys + b_keys).replace("k", "")
    return [
        ("a", a, (*batch_keys, *a_keys)),
        ("b", b, (*batch_keys, *b_keys)),
        (addend_name, addend, (*batch_keys, *result_keys)),
    ]


def _make_batch_keys(rank: int) -> range:
    return range(2 - rank, 0)


def _get_rank(x: Any) -> int:
    return len(np.shape(x))  # a Packed has `shape`, but no `ndim`


def _has_two_labelled(operands: Sequence[object]) -> bool:
    candidates = [x for x in operands if x is not None and type(x) is not np.ndarray]
    return len(candidates) >= 2 and sum(any(map(_get_axis_labels, iterate_leaves(x))) for x in candidates) >= 2


def _get_axis_labels(x: Any) -> list[_AxisLabels]:
    """Return one entry per axis for the interfaces of xarray (`dims`) and pandas (`axes`), and none otherwise."""
    if hasattr(type(x), "dims") and isinstance(x.dims, tuple):
        indexes = getattr(x, "indexes", {})
        return [
            _AxisLabels(None if _DEFAULT_DIMENSION_NAME.fullmatch(str(name)) else name, indexes.get(name))
            for name in x.dims
        ]
    if hasattr(type(x), "axes") and isinstance(x.axes, list):
        return [_AxisLabels(None, index if hasattr(index, "equals") else None) for index in x.axes]
    return []


def _check_axis_pair(first_name: str, first: _AxisLabels, second_name: str, second: _AxisLabels) -> None:
    if None not in (first.dimension_name, second.dimension_name) and first.dimension_name != second.dimension_name:
        raise ValueError(
            f"dimension {first.dimension_name!r} of {first_name} is paired with dimension "
            f"{second.dimension_name!r} of {second_name}: {_ADVICE}"
        )
    if first.coordinates is None or second.coordinates is None:
        return
    # Axes of different lengths either broadcast, or fail the shape check.
    if len(first.coordinates) == len(second.coordinates) and not first.coordinates.equals(second.coordinates):
        pairs = enumerate(zip(first.coordinates, second.coordinates, strict=True))
        start = next((index for index, (left, right) in pairs if repr(left) != repr(right)), 0)
        raise ValueError(
            f"labels {_format_labels(first.coordinates, start)} of {first_name} differ from labels "
            f"{_format_labels(second.coordinates, start)} of {second_name}: {_ADVICE}"
        )


def _format_labels(coordinates: _Index, start: int) -> str:
    """Format a bounded number of labels that includes the one at index `start`."""
    start = 0 if start < _MAX_PRINTED_LABELS else start
    stop = start + _MAX_PRINTED_LABELS
    labels = map(reprlib.repr, islice(coordinates, start, stop))
    return f"[{', '.join([*['...'] * (start > 0), *labels, *['...'] * (stop < len(coordinates))])}]"
