"""Loads the stored formats of `Packed`, which `PanelFormat.serialize` writes.

They hold plain little-endian values, which the CPU that loads them packs for itself.

Format 1: (1, dtype name, shape, values).
Format 2: (2, dtype name, shape, bits, block size, codes, scales, zero points). There is one byte per code, or two codes
per byte at 4 bits, the first in the low half. Scales and zero points are float64 for that dtype, and else float32.
Format 3: (3, the fields of format 2, activation bits).
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from jitgemm.jit.lock import import_lazily
from jitgemm.jit.sizes import ceil_div
from jitgemm.kernels.prepacked import to_little_endian
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack, pack_codes
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.shapes import get_matrices_shape


def _restore_packed(version: int, *fields: Any) -> Packed:
    if version not in (1, 2, 3):
        raise ValueError(f"this Packed was stored in format {version}, which needs a newer jitgemm")
    import_lazily("ml_dtypes")  # gives NumPy the name "bfloat16"

    if version == 1:
        name, shape, data = fields
        return pack(to_little_endian(np.frombuffer(data, name)).reshape(shape))
    name, shape, bits, block_size, code_data, *parameter_data = fields[:7]
    matrix_count, k, n = get_matrices_shape(shape)
    codes = np.frombuffer(code_data, np.uint8)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=1).ravel()[: prod(shape)]
    scale, zero_point = (
        to_little_endian(np.frombuffer(data, get_accumulator_dtype(np.dtype(name)))).reshape(
            matrix_count, ceil_div(k, block_size), n
        )
        for data in parameter_data
    )
    return pack_codes(
        shape, np.dtype(name), codes.reshape(matrix_count, k, n), scale, zero_point, bits, block_size, *fields[7:]
    )


_restore_packed.__module__ = "jitgemm"  # stored pickles name it there, wherever it moves
