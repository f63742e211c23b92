"""Rejects labelled operands (pandas, xarray) whose labels disagree, because jitgemm matches elements by index."""

from __future__ import annotations

import re
import reprlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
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
    if not has_two_labelled([operand for _, operand, _ in operands]):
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


def has_two_labelled(operands: Sequence[object]) -> bool:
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
