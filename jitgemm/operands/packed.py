"""`Packed`: a constant right operand, laid out once in the panels that the microkernel reads."""

from __future__ import annotations

import ctypes
from math import prod
from typing import Any, NoReturn, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

import jitgemm
from jitgemm.dispatch.python_entry import OBJECTS, PrepackedHeader, PrepackedOperand
from jitgemm.dispatch.request import ArrayView
from jitgemm.kernels.descriptor import PanelLayout
from jitgemm.kernels.prepacked import PanelFormat
from jitgemm.spec.shapes import Shape, get_contiguous_strides, get_matrices_shape

_key_words: dict[tuple[PanelFormat, str, int], object] = {}


@final
class Packed(PrepackedOperand):
    """A right operand that `pack` or `pack_quantized` has laid out. It is immutable, and threads may share it."""

    __slots__ = ("_column_sums", "_format", "_panels", "_shape")
    _column_sums: np.ndarray | None  # (..., 1, N), for the zero points of 8-bit products
    _format: PanelFormat
    _panels: np.ndarray  # (matrix, panel, ...)
    _shape: Shape

    @property
    def shape(self) -> Shape:
        """(..., K, N), or (K,) for a vector."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._format.dtype

    @property
    def nbytes(self) -> int:
        """The memory that the packed weights take, with their padding and scales."""
        return self._panels.nbytes + (0 if self._column_sums is None else self._column_sums.nbytes)

    def unpack(self) -> NDArray[Any]:
        """Return the values in a new C-contiguous array."""
        return self._format.read_values(self._panels, *get_matrices_shape(self.shape)[1:]).reshape(self.shape)

    def __new__(cls, b: ArrayLike) -> Packed:
        """The same as `pack(b)`."""
        return jitgemm.pack(b)

    __array_ufunc__ = None  # makes `ndarray @ packed` defer to `__rmatmul__`

    def __rmatmul__(self, a: ArrayLike) -> NDArray[Any]:
        return jitgemm.batch_matmul(a, self)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Packed is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Packed is immutable")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Packed can only be the operand b of a matrix product: unpack() returns its values")

    def __reduce__(self) -> tuple[object, ...]:
        return jitgemm._restore_packed, self._format.serialize(self._panels, self.shape)

    def __repr__(self) -> str:
        values = {name: getattr(self._format, name, None) for name in ("bits", "activation_bits")}
        options = "".join(f", {name}={value}" for name, value in values.items() if value)
        return f"Packed(shape={self.shape}, dtype={self.dtype}{options})"


OBJECTS.prepacked_type = id(Packed)


def create_packed(
    shape: Shape, panel_format: PanelFormat, width: int, *arrays: np.ndarray, column_sums: np.ndarray | None = None
) -> Packed:
    """`arrays` are what `panel_format.write_panels` takes."""
    panels = panel_format.write_panels(width, *arrays)
    rank = len(shape)
    panels.flags.writeable = False
    panel_stride = prod(panels.shape[2:]) * panels.itemsize
    strides = (*get_contiguous_strides(shape[:-2], panels.shape[1] * panel_stride), *panel_format.get_strides(width))
    header_words = np.array([0] * (ctypes.sizeof(PrepackedHeader) // 8) + [*shape, *strides[:rank]], np.int64)
    header = PrepackedHeader.from_address(header_words.ctypes.data)
    shape_address = header_words[-2 * rank :].ctypes.data
    header.key_word = id(_key_words.setdefault((panel_format, panel_format.dtype.char, rank), object()))
    header.layout = PanelLayout(width, panel_stride)
    header.view = ArrayView(
        panels.ctypes.data, rank, panel_format.dtype.itemsize, shape_address, shape_address + 8 * rank
    )
    packed = object.__new__(Packed)
    fields = {"_header": header_words, "_column_sums": column_sums, "_format": panel_format, "_panels": panels}
    for name, value in (fields | {"_shape": shape}).items():
        object.__setattr__(packed, name, value)
    return packed


def check_not_transposed(transpose_b: bool) -> None:
    if transpose_b:
        raise ValueError("transpose_b cannot apply to a Packed b: pass it to pack() instead")
