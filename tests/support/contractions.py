"""Hypothesis strategies for the arguments of `einsum` and `multi_dot`."""

from functools import reduce
from itertools import pairwise

import numpy as np
from hypothesis import strategies as st


@st.composite
def draw_contraction(draw, lengths, max_label_count, operand_count):
    """Draw subscripts and a shape per operand, with repeated, summed-out and broadcast labels, and ellipses."""
    sizes = {label: draw(st.sampled_from(lengths)) for label in "abZij"}
    ellipsis_shape = draw(st.lists(st.sampled_from([1, 2, 3]), max_size=2))
    terms, shapes = [], []
    for _ in range(operand_count):
        labels = draw(st.lists(st.sampled_from(list(sizes)), max_size=max_label_count, unique=draw(st.booleans())))
        operand_sizes = {label: draw(st.sampled_from([sizes[label]] * 6 + [1])) for label in labels}
        shape = [operand_sizes[label] for label in labels]
        if draw(st.booleans()):
            index, trailing_shape = (
                draw(st.integers(0, len(labels))),
                ellipsis_shape[draw(st.integers(0, len(ellipsis_shape))) :],
            )
            labels.insert(index, "...")
            shape[index:index] = [draw(st.sampled_from([length, 1])) for length in trailing_shape]
        terms.append(labels)
        shapes.append(tuple(shape))
    subscripts = ",".join(map("".join, terms))
    if draw(st.integers(0, 3)):
        output_labels = draw(st.permutations(sorted({label for term in terms for label in term})))
        subscripts += "->" + "".join(label for label in output_labels if label == "..." or draw(st.booleans()))
    return subscripts, *shapes


@st.composite
def draw_matrix_chain(draw, lengths, max_operand_count):
    """Draw the shapes of the operands, with broadcast batch axes and vectors at the ends, and that of `c` or None."""

    def draw_broadcastable(shape):
        return [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]

    batch_shape = draw(st.lists(st.sampled_from(lengths), max_size=2))
    sizes = draw(st.lists(st.sampled_from(lengths), min_size=3, max_size=max_operand_count + 1))
    shapes = [(*draw_broadcastable(batch_shape), *matrix_shape) for matrix_shape in pairwise(sizes)]
    if draw(st.integers(0, 3)) == 3:
        shapes[0] = (sizes[1],)
    if draw(st.integers(0, 3)) == 3:
        shapes[-1] = (sizes[-2],)
    result_shape = compute_chain([np.zeros(shape) for shape in shapes]).shape
    return shapes, draw_broadcastable(result_shape) if draw(st.booleans()) else None


def compute_chain(arrays, c=None):
    """`multi_dot` with NumPy, from left to right."""
    first, *middle, last = arrays
    total = reduce(
        np.matmul, [first if first.ndim > 1 else first[None], *middle, last if last.ndim > 1 else last[:, None]]
    )
    total = total[..., slice(None) if first.ndim > 1 else 0, slice(None) if last.ndim > 1 else 0]
    return total if c is None else total + c
