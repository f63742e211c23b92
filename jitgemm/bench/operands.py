"""Random operands of a given shape, dtype and layout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  registers the dtype name "bfloat16"
import numpy as np

from jitgemm.spec.shapes import Shape

# Real values are multiples of 1 / _DENOMINATOR in [-1, 1), so float64 sums up to 2**22 of their products exactly.
_DENOMINATOR = 2**15


def _make_allocator(*outermost_first: int) -> Callable[[Shape, str], np.ndarray]:
    """Return an allocator that stores the trailing axes (negative indices) in the order `outermost_first`."""

    def allocate(shape: Shape, dtype: str) -> np.ndarray:
        order = [*range(len(shape) - len(outermost_first)), *(len(shape) + axis for axis in outermost_first)]
        return np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))

    return allocate


LAYOUTS: dict[str, Callable[[Shape, str], np.ndarray]] = {
    "contiguous": np.empty,
    "transposed": _make_allocator(-1, -2),
    "batch-last": _make_allocator(-2, -1, -3),
    "fortran": lambda shape, dtype: np.empty(shape, dtype, order="F"),
    "sliced": lambda shape, dtype: np.empty((*shape[:-1], shape[-1] + 3), dtype)[..., 3:],
    "stepped": lambda shape, dtype: np.empty((*shape, 2), dtype)[..., 0],
    "heads": _make_allocator(-2, -3, -1),  # (..., head, token, head_size) view of (..., token, head * head_size)
    "keys": _make_allocator(-1, -3, -2),  # (..., head, head_size, token) view of the same projection
}


@dataclass(frozen=True)
class Operand:
    shape: Shape
    dtype: str = "float32"
    layout: str = "contiguous"

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + f" {self.layout}" * (self.layout != "contiguous")

    def make_array(self, rng: np.random.Generator) -> np.ndarray:
        """Return random values. Integers span the dtype's range. Bools are sparse, so that some results are False."""
        x = LAYOUTS[self.layout](self.shape, self.dtype)
        if x.dtype.kind == "b":
            x[...] = rng.integers(0, 16, x.shape, np.uint8) == 0
        elif x.dtype.kind in "iu":
            x[...] = np.frombuffer(rng.bytes(x.nbytes), x.dtype).reshape(x.shape)
        else:
            for component in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
                component[...] = rng.integers(-_DENOMINATOR, _DENOMINATOR, x.shape, np.int16) / np.float32(_DENOMINATOR)
        return x


def transpose_to_memory_order(x: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return `x` with its axes in memory order, and the inverse permutation, for libraries without strides."""
    order = np.arange(x.ndim) if x.flags.c_contiguous else np.argsort(x.strides)[::-1]
    return x.transpose(order), np.argsort(order).tolist()
