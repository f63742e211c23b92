"""What a product computes and what it costs."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from jitgemm.spec.shapes import Shape


@dataclass(frozen=True)
class Product:
    """A batched product of M x K by K x N matrices."""

    shape: Shape
    dtype: np.dtype
    m: int
    n: int
    k: int
    batch_shape: Shape
    a_batch_shape: Shape
    b_batch_shape: Shape
    flops: int  # 2·M·N·K a matrix, plus M·N with a c
    nbytes: int  # each operand and the result once

    @property
    def matrix_counts(self) -> tuple[int, int, int]:
        """The number of matrices in a, in b and in the result."""
        return prod(self.a_batch_shape), prod(self.b_batch_shape), prod(self.batch_shape)

    def batch_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """For each matrix of the result, the flat index of its a and of its b."""
        a, b = (
            np.broadcast_to(np.arange(prod(shape)).reshape(shape), self.batch_shape).flatten()
            for shape in (self.a_batch_shape, self.b_batch_shape)
        )
        return a, b
