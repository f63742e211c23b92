"""Parses einsum subscripts, once per string and ranks, and binds their labels to sizes."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from jitgemm.spec.shapes import MAX_RANK, Shape

Labels = tuple[str, ...]  # one per axis; those of an ellipsis are "...0", "...1", counted from the right

_abbreviator = reprlib.Repr()
_abbreviator.maxstring = 100
_quote = _abbreviator.repr


class Subscripts(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels


def name_operands(count: int) -> list[str]:
    """Return the operands' names for error messages."""
    return ["a", "b"][:count] if count <= 2 else [f"operand {index}" for index in range(count)]


def make_ellipsis_labels(count: int) -> Labels:
    return tuple(f"...{index}" for index in reversed(range(count)))


@lru_cache(1024)
def parse_subscripts(subscripts: str, ranks: tuple[int, ...]) -> Subscripts:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(ranks):
        raise ValueError(f"{_quote(subscripts)} has subscripts for {len(terms)} operands, but {len(ranks)} were given")
    labels = tuple(map(_parse_term, name_operands(len(ranks)), terms, ranks))
    all_labels = {label for term in labels for label in term}
    ellipsis_labels = make_ellipsis_labels(sum(len(label) > 1 for label in all_labels))
    if arrow:
        before, ellipsis, after = _split_term("the output", output)
        if ellipsis_labels and not ellipsis:
            raise ValueError(f"the output of {_quote(subscripts)} needs a '...' for the axes of the operands' '...'")
        for label in before + after:
            if label not in all_labels:
                raise ValueError(f"the output's label {label!r} is in no operand of {_quote(subscripts)}")
            if output.count(label) > 1:
                raise ValueError(f"the output of {_quote(subscripts)} repeats the label {label!r}")
    else:
        before = ""
        after = "".join(sorted(x for x in all_labels if len(x) == 1 and inputs.count(x) == 1))
    output_labels = (*before, *ellipsis_labels, *after)
    if len(output_labels) > MAX_RANK:
        raise ValueError(
            f"the result of {_quote(subscripts)} has {len(output_labels)} axes, but the limit is {MAX_RANK}"
        )
    return Subscripts(labels, output_labels)


def _split_term(name: str, term: str) -> tuple[str, str, str]:
    before, ellipsis, after = term.partition("...")
    for character in before + after:
        if character not in ascii_letters:
            raise ValueError(
                f"the subscripts {_quote(term)} of {name} contain {character!r}, which is not a letter or one '...'"
            )
    return before, ellipsis, after


def _parse_term(name: str, term: str, rank: int) -> Labels:
    before, ellipsis, after = _split_term(name, term)
    ellipsis_rank = rank - len(before + after)
    if ellipsis_rank < 0 or (ellipsis_rank and not ellipsis):
        raise ValueError(f"the subscripts {_quote(term)} do not match {name}, which has {rank} axes")
    return (*before, *make_ellipsis_labels(ellipsis_rank), *after)


def bind_label_sizes(subscripts: Subscripts, shapes: Sequence[Shape]) -> dict[str, int]:
    """Return the size of each label. An axis of size 1 broadcasts between operands."""
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}
    for name, labels, shape in zip(name_operands(len(shapes)), subscripts.inputs, shapes, strict=True):
        own_sizes: dict[str, int] = {}
        for label, size in zip(labels, shape, strict=True):
            if own_sizes.setdefault(label, size) != size:
                raise ValueError(f"the label {label!r} is repeated in {name} with sizes {own_sizes[label]} and {size}")
        for label, size in own_sizes.items():
            if sizes.get(label, 1) == 1:
                sizes[label] = size
                origins[label] = f"{name} of shape {shape}"
            elif size not in (1, sizes[label]):
                axis = f"the label {label!r}" if len(label) == 1 else "a batch axis"
                raise ValueError(
                    f"{axis} has size {sizes[label]} in {origins[label]}, but {size} in {name} of shape {shape}"
                )
    return sizes


class ProductLabels(NamedTuple):
    """The role of each label in a product of two operands."""

    batch: list[str]
    m: list[str]
    n: list[str]
    k: list[str]
    is_swapped: bool  # the second operand is A, because the result's last label should belong to N


def classify_labels(first: Collection[str], second: Collection[str], output: Sequence[str]) -> ProductLabels:
    """The labels of the result keep their order. One that is in neither operand counts as M."""
    is_swapped = bool(output) and output[-1] not in second
    a, b = (second, first) if is_swapped else (first, second)
    return ProductLabels(
        batch=[label for label in output if label in a and label in b],
        m=[label for label in output if label not in b],
        n=[label for label in output if label in b and label not in a],
        k=[label for label in dict.fromkeys([*a, *b]) if label not in output],
        is_swapped=is_swapped,
    )


def split_einsum_arguments(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Return the subscripts and the operands, also of the interleaved form `a, [0, 1], b, [1, 2], [0, 2]`."""
    first = arguments[0] if arguments else None
    if isinstance(first, str):
        return first, arguments[1:]
    operands = arguments[: len(arguments) // 2 * 2 : 2]
    if not operands or not all(map(np.iterable, arguments[1::2])):
        raise TypeError(f"subscripts must be a string such as 'ij,jk->ik', not {type(first).__name__}")
    inputs = ",".join(map(_format_sublist, arguments[1::2]))
    return f"{inputs}->{_format_sublist(arguments[-1])}" if len(arguments) % 2 else inputs, operands


def _format_sublist(sublist: Iterable[Any]) -> str:
    letters = sorted(ascii_letters)  # so that an implicit output is in ascending order
    labels = [label if label is Ellipsis else operator.index(label) for label in sublist]
    if not all(label is Ellipsis or 0 <= label < len(letters) for label in labels):
        raise ValueError(f"the labels {labels} must be from 0 to {len(letters) - 1}")
    return "".join("..." if label is Ellipsis else letters[label] for label in labels)
