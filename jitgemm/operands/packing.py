"""`pack` and `pack_quantized`: validate weights, choose their format, and build a `Packed`."""

from __future__ import annotations

import itertools
import operator
from typing import SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from jitgemm.codegen.arithmetic import SMALL_B_LIMIT
from jitgemm.dispatch.loader import get_kernel_loader
from jitgemm.jit.sizes import ceil_div, round_up
from jitgemm.kernels.variants import choose_panel_format
from jitgemm.kernels.variants.weight_only import BlockQuantizedFormat
from jitgemm.operands.convert import as_array
from jitgemm.operands.packed import Packed, check_not_transposed, create_packed
from jitgemm.planner.tiling import choose_panel_width
from jitgemm.spec.dtypes import get_accumulator_dtype, has_kernel, is_real_float
from jitgemm.spec.shapes import get_matrices_shape
from jitgemm.targets import get_active_target

DEFAULT_BLOCK_SIZE = 32
_BLOCK_GRANULARITY = 16


def pack(
    b: ArrayLike | Packed,
    *,
    transpose_b: bool = False,
    bits: int | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    activation_bits: int | None = None,
) -> Packed:
    """Lay out a constant right operand for the kernels. The result stands in for `b` in matrix products.

    With it, the bits of a row of the product do not depend on the other rows or matrices. `bits`, 4 or 8, rounds float
    weights to the nearest code, with one scale per `block_size` elements of K. Without it, packing is lossless.
    With `activation_bits=8`, a product also quantizes each row of `a`, and multiplies integers.
    """
    if bits is None and activation_bits is not None:
        raise ValueError("activation_bits needs quantized weights: pass bits=4 or bits=8")
    if isinstance(b, Packed):
        check_not_transposed(transpose_b)
        return (
            b if bits is None else pack(b.unpack(), bits=bits, block_size=block_size, activation_bits=activation_bits)
        )
    b = as_array("b", b)
    if b.ndim == 0:
        raise ValueError("b has shape (), but a matrix product needs at least one axis")
    if not has_kernel(b.dtype):
        raise TypeError(f"b has dtype {b.dtype}, which has no kernel to pack for")
    b = b.mT if transpose_b and b.ndim > 1 else b
    return _pack_values(b) if bits is None else _quantize_and_pack(b, bits, block_size, activation_bits)


def _pack_values(b: np.ndarray) -> Packed:
    dtype = np.dtype(b.dtype.type)
    matrices = b.reshape(get_matrices_shape(b.shape))
    is_small = bool(dtype == np.int8 and b.min(initial=0) >= -SMALL_B_LIMIT and b.max(initial=0) <= SMALL_B_LIMIT)
    panel_format, key = choose_panel_format(get_active_target(), dtype, is_small)
    context = get_kernel_loader(key).context
    width = max(1, choose_panel_width(context, matrices.shape[2]))
    width = round_up(width, context.lane_count) if width > context.lane_count else width
    column_sums = (
        matrices.sum(1, np.int32).reshape(*b.shape[:-2], 1, matrices.shape[2]).copy() if key.has_zero_points else None
    )
    return create_packed(b.shape, panel_format, width, matrices, column_sums=column_sums)


def _check_quantization(bits: int, block_size: int, k: int, activation_bits: int | None) -> tuple[int, int]:
    """Return `bits` and `block_size` as Python integers, which cannot overflow. The block size is lowered to K."""
    for name, value in (("bits", bits), ("block_size", block_size)):
        if not isinstance(value, SupportsIndex):
            raise TypeError(f"{name} must be an integer, not {value!r:.100}")
    bits, block_size = operator.index(bits), operator.index(block_size)
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    if activation_bits not in (None, 8):
        raise ValueError(f"activation_bits must be None or 8, not {activation_bits!r:.100}")
    if block_size < 1 or (block_size < k and block_size % _BLOCK_GRANULARITY):
        raise ValueError(
            f"block_size must be a positive multiple of {_BLOCK_GRANULARITY} or at least K = {k}, not {block_size}"
        )
    return bits, max(1, min(block_size, k))


def _quantize_and_pack(b: np.ndarray, bits: int, block_size: int, activation_bits: int | None) -> Packed:
    """The weight of largest magnitude in each block gets the code that is farthest from the default zero point."""
    if not is_real_float(b.dtype):
        raise TypeError(f"bits= needs float weights, but b has dtype {b.dtype}")
    dtype = np.dtype(b.dtype.type)
    matrices = b.reshape(get_matrices_shape(b.shape))
    matrix_count, k, n = matrices.shape
    bits, size = _check_quantization(bits, block_size, k, activation_bits)
    zero_point = 1 << bits - 1
    real = get_accumulator_dtype(dtype)  # a scale is smaller than the weights, so a half type would lose its bits
    codes = np.empty(matrices.shape, np.uint8)
    scale = np.empty((matrix_count, ceil_div(k, size), n), real)
    for index in range(scale.shape[1]):
        rows = np.s_[:, index * size : (index + 1) * size]
        block = matrices[rows].astype(real)
        if not np.isfinite(block).all():
            raise ValueError("b contains NaN or infinity, which bits= cannot represent")
        lowest, highest = block.min(1), block.max(1)
        extremes = np.where(highest > -lowest, highest, lowest)
        with np.errstate(under="ignore"):
            step = extremes / -zero_point
            is_rounded_down = np.abs(step * zero_point) < np.abs(extremes)  # only a subnormal step can be
            scale[:, index] = np.where(is_rounded_down, np.nextafter(step, -extremes), step)
        divisor = scale[:, index, None]
        steps = np.divide(block, divisor, out=np.zeros_like(block), where=divisor != 0)
        codes[rows] = np.clip(np.rint(steps) + zero_point, 0, 2**bits - 1)
    return pack_codes(b.shape, dtype, codes, scale, None, bits, size, activation_bits)


def pack_quantized(
    codes: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    bits: int,
    block_size: int,
    activation_bits: int | None = None,
) -> Packed:
    """Lay out the weights `(codes - zero_point) * scale`, keeping them at `bits` bits each.

    `codes` is uint8 of shape (..., K, N). `scale` and `zero_point` are (..., ceil(K / block_size), N), and the default
    zero point is `2**(bits - 1)`. `activation_bits` is as in `pack`.
    """
    codes, scale = as_array("codes", codes), as_array("scale", scale)
    zero_point = None if zero_point is None else as_array("zero_point", zero_point)
    if codes.dtype != np.uint8:
        raise TypeError(f"codes has dtype {codes.dtype}, but must be uint8")
    if not is_real_float(scale.dtype):
        raise TypeError(f"scale has dtype {scale.dtype}, but must be float64, float32, float16 or bfloat16")
    if zero_point is not None and zero_point.dtype.kind not in "iu" and not is_real_float(zero_point.dtype):
        raise TypeError(f"zero_point has dtype {zero_point.dtype}, but must be an integer or float type")
    if codes.ndim < 2:
        raise ValueError(f"codes has shape {codes.shape}, but must have the shape (..., K, N)")
    *batch_shape, k, n = codes.shape
    bits, size = _check_quantization(bits, block_size, k, activation_bits)
    expected_shape = (*batch_shape, ceil_div(k, size), n)
    for name, x in (("scale", scale), ("zero_point", zero_point)):
        if x is not None and x.shape != expected_shape:
            raise ValueError(
                f"{name} has shape {x.shape}, but codes of shape {codes.shape} with block_size {block_size} "
                f"need {expected_shape}"
            )
    if codes.max(initial=0) >= 2**bits:
        raise ValueError(f"codes contains {codes.max()}, which does not fit in {bits} bits")
    matrices = codes.reshape(get_matrices_shape(codes.shape))
    return pack_codes(codes.shape, np.dtype(scale.dtype.type), matrices, scale, zero_point, bits, size, activation_bits)


def pack_codes(
    shape: tuple[int, ...],
    dtype: np.dtype,
    codes: np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray | None,
    bits: int,
    block_size: int,
    activation_bits: int | None = None,
) -> Packed:
    k = codes.shape[1]
    default_zero_point = 1 << bits - 1
    scale = scale.astype(get_accumulator_dtype(dtype), copy=False).reshape(get_matrices_shape(scale.shape))
    zero_point = (
        np.full(scale.shape, default_zero_point, np.uint8) if zero_point is None else zero_point.reshape(scale.shape)
    )
    has_zero_points = bool((zero_point != default_zero_point).any())
    # A K that fits in a default block takes the default format, for which `precompile` has loaded the kernels.
    format_block_size = block_size if block_size < k else DEFAULT_BLOCK_SIZE if k <= DEFAULT_BLOCK_SIZE else None
    panel_format = BlockQuantizedFormat.choose(
        get_active_target(),
        dtype,
        scale,
        has_zero_points,
        bits,
        format_block_size,
        activation_bits and int(activation_bits),
    )
    rows = np.arange(0, k, panel_format.block_k) // block_size
    return create_packed(shape, panel_format, panel_format.panel_width, codes, scale[:, rows], zero_point[:, rows])


def list_example_weights(b: np.ndarray) -> list[np.ndarray | Packed]:
    """Return `b`, and weights of its shape and dtype in each format that `precompile` covers."""
    weights: list[np.ndarray | Packed] = [b, pack(b)]
    if is_real_float(b.dtype):
        codes = np.zeros(b.shape, np.uint8)
        for bits, zero_point in itertools.product((4, 8), (None, codes)):
            weights.append(pack_quantized(codes, np.ones_like(b), zero_point, bits=bits, block_size=DEFAULT_BLOCK_SIZE))
    return weights
