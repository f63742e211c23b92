"""The operands of a pickled `Plan`. Only their types and layouts are stored, never their values.

An array is ("array", dtype name, is native-endian, shape, strides). A lossless `Packed` is ("packed", dtype name,
shape, has small int8 values). A quantized one is
("quantized", dtype name, shape, bits, block size, has zero points, activation bits). Format 1 lacks the last field.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jitgemm.jit.lock import import_lazily
from jitgemm.jit.sizes import ceil_div
from jitgemm.kernels.variants.weight_only import BlockQuantizedFormat
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack, pack_codes
from jitgemm.spec.shapes import get_matrices_shape

StoredOperand = tuple[Any, ...] | None


def store_operand(x: np.ndarray | Packed | None) -> StoredOperand:
    if x is None:
        return None
    if isinstance(x, np.ndarray):
        return "array", x.dtype.name, x.dtype.isnative, x.shape, x.strides
    layout = x._format
    if isinstance(layout, BlockQuantizedFormat):
        return (
            "quantized",
            x.dtype.name,
            x.shape,
            layout.bits,
            layout.block_k,
            layout.has_zero_points,
            layout.activation_bits,
        )
    return "packed", x.dtype.name, x.shape, layout.is_small


def restore_operand(stored: StoredOperand) -> Any:
    """Return an operand to plan with. An array has no memory behind it, so it must not be read."""
    if stored is None:
        return None
    import_lazily("ml_dtypes")  # gives NumPy the name "bfloat16"

    kind, name, *fields = stored
    if kind == "array":
        is_native, shape, strides = fields
        dtype = np.dtype(name) if is_native else np.dtype(name).newbyteorder()
        return as_strided(np.zeros(1, f"V{dtype.itemsize}"), shape, strides).view(dtype)
    if kind == "packed":
        shape, is_small = fields
        return pack(np.broadcast_to(np.array(0 if is_small else 127).astype(name), shape))
    shape, bits, block_size, has_zero_points = fields[:4]
    matrix_count, k, n = get_matrices_shape(shape)
    scale = np.zeros((matrix_count, ceil_div(k, block_size), n), name)
    codes = np.zeros((matrix_count, k, n), np.uint8)
    return pack_codes(
        shape, scale.dtype, codes, scale, scale if has_zero_points else None, bits, block_size, *fields[4:]
    )
