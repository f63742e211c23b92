"""The products of float activations with weights that are quantized in blocks."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from jitgemm.api.matmul import gemm
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.jit.sizes import ceil_div
from jitgemm.onnx.errors import UnsupportedError
from jitgemm.onnx.node import Node
from jitgemm.onnx.ops.base import BoundFunction, Epilogue, Operands, Result, Translation
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack, pack_quantized
from jitgemm.spec.shapes import Shape

# The values of the 4-bit codes of bitsandbytes, by `quant_type`: FP4 and NF4.
_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# fmt: off
_BNB4_CODEBOOKS = {
    0: np.array([*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES], np.float32),
    1: np.array([
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ], np.float32),
}
# fmt: on


class BlockQuantizedMatMul(Translation):
    """Weights that are not constant are decoded and packed in every call."""

    b_index = None
    shape_indices = (0,)
    fuses_bias_and_activation = True

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        self.k: int = node.attributes["K"]
        self.n: int = node.attributes["N"]
        self.block_size: int = node.attributes["block_size"]
        if self.k < 1 or self.n < 1:
            raise ValueError(f"K and N must be positive, but are {self.k} and {self.n}")
        if self.block_size < 16 or self.block_size.bit_count() != 1:
            raise ValueError(f"block_size must be a power of 2 and at least 16, but is {self.block_size}")
        self.transpose_b = False  # `pack_weights` applies transB
        self.weight_shape = self.k, self.n

    def get_packing_key(self) -> Hashable:
        return self.node.op_type, *sorted(self.node.attributes.items())

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        _, fused_bias, activation = self.epilogue
        get_weights = itemgetter(*self.encoded_weight_indices)
        node = self.node
        bias_index = self.bias_index
        bias_shape = (self.n,)

        def run_matmul(x: Operands, out: np.ndarray | None) -> Result:
            bias = fused_bias
            if bias_index is not None and x[bias_index] is not None:
                node.check_shape(bias_index, bias := x[bias_index], bias_shape)
            b = x[1] if is_prepacked else self.pack_weights(get_weights(x))
            return gemm(x[0], b, bias, activation=activation, out=out, _cache=cache)

        return run_matmul

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        return super().infer_cost(shapes[0], self.weight_shape)


class MatMulBnb4(BlockQuantizedMatMul):
    """The weights are dequantized to the dtype of the activations, and then packed."""

    encoded_weight_indices = (1, 2)

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        if node.attributes["quant_type"] not in _BNB4_CODEBOOKS:
            raise UnsupportedError(f"quant_type must be 0 (FP4) or 1 (NF4), but is {node.attributes['quant_type']}")
        if not node.attributes["transB"]:
            self.weight_shape = self.n, self.k

    def pack_weights(self, weights: Operands) -> Packed:
        data, absmax = weights
        weight_count = self.n * self.k
        self.node.check_size(1, data, ceil_div(weight_count, 2))
        self.node.check_size(2, absmax, ceil_div(weight_count, self.block_size))
        codes = np.stack([data >> 4, data & 15], axis=-1).ravel()[:weight_count]  # the high nibble is first
        values = _BNB4_CODEBOOKS[self.node.attributes["quant_type"]][codes]
        values *= np.repeat(absmax.astype(np.float32), min(self.block_size, weight_count))[:weight_count]
        matrix = values.astype(absmax.dtype.type, copy=False).reshape(self.n, self.k)
        return pack(matrix, transpose_b=bool(self.node.attributes["transB"]))


def unpack_bits(data: np.ndarray, bit_count: int) -> np.ndarray:
    """Return one code for each `bit_count` bits of each row, starting from the low bits of each byte."""
    if bit_count == 8:
        return data
    codes = np.empty((*data.shape[:-1], data.shape[-1] * 8 // bit_count), np.uint8)
    for index in range(8 // bit_count):
        np.bitwise_and(data >> index * bit_count, 2**bit_count - 1, out=codes[..., index :: 8 // bit_count])
    return codes


class MatMulNBits(BlockQuantizedMatMul):
    """The weights stay quantized, except with `g_idx`, which assigns rows to blocks in any order."""

    encoded_weight_indices = (1, 2, 3, 4)
    bias_index = 5

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        if node.attributes["bits"] not in (2, 4, 8):
            raise UnsupportedError(f"bits must be 2, 4 or 8, but is {node.attributes['bits']}")
        if node.attributes["weight_prepacked"]:
            raise UnsupportedError("weight_prepacked selects the layout of a GPU, which is not supported")
        if node.attributes["accuracy_level"] not in range(5):
            raise ValueError(f"accuracy_level must be 0 to 4, but is {node.attributes['accuracy_level']}")
        self.recoverable_indices = () if node.has_input(4) else (1, 2)

    def recover_weights(self, packed: Any) -> Sequence[np.ndarray]:
        bit_count = self.node.attributes["bits"]
        codes, scales, _ = packed._format.read_arrays(packed._panels, self.k, self.n)
        padded = np.pad(codes[0].T, ((0, 0), (0, -self.k % self.block_size)))
        padded = padded.reshape(self.n, -1, self.block_size * bit_count // 8, 8 // bit_count)
        data = np.bitwise_or.reduce(padded << np.arange(0, 8, bit_count, dtype=np.uint8), axis=-1)
        rows = np.arange(0, self.k, self.block_size) // packed._format.block_k
        return data, scales[0, rows].T.astype(packed.dtype)

    def pack_weights(self, weights: Operands) -> Packed:
        data, scales, zero_points, block_indices = weights
        node = self.node
        n = self.n
        bit_count = self.node.attributes["bits"]
        block_count = ceil_div(self.k, self.block_size)
        if not data.size:
            raise UnsupportedError("an empty B, which stands for an omitted projection, is not supported")
        node.check_shape(1, data, (n, block_count, self.block_size * bit_count // 8))
        codes = unpack_bits(data.reshape(n, -1), bit_count)[:, : self.k].T
        scales = self._reshape_parameter(2, scales, block_count).T
        if zero_points is None:
            zero_points = np.full(scales.shape, 2 ** (bit_count - 1), np.uint8)
        elif zero_points.dtype == np.uint8:
            zero_points = self._reshape_parameter(3, zero_points, ceil_div(block_count * bit_count, 8))
            zero_points = unpack_bits(zero_points, bit_count)[:, :block_count].T
        else:
            zero_points = self._reshape_parameter(3, zero_points, block_count).T
        if block_indices is None:
            # Without zero points, the kernel for symmetric weights applies, unless 2-bit codes are widened to 4 bits.
            zero_points = None if weights[2] is None and bit_count > 2 else zero_points
            # Levels 1 to 3 are minimum precisions, which float arithmetic meets.
            activation_bits = 8 if node.attributes["accuracy_level"] == 4 else None
            return pack_quantized(
                codes,
                scales,
                zero_points,
                bits=max(bit_count, 4),
                block_size=self.block_size,
                activation_bits=activation_bits,
            )
        if block_indices.shape not in ((self.k,), (block_count * self.block_size,)):
            raise ValueError(f"{node.format_input(4)} has shape {block_indices.shape}, but K is {self.k}")
        block_indices = block_indices[: self.k]
        if not 0 <= block_indices.min() <= block_indices.max() < block_count:
            raise ValueError(f"{node.format_input(4)} has values outside the range of {block_count} blocks")
        values = (codes - zero_points[block_indices].astype(np.float32)) * scales[block_indices].astype(np.float32)
        return pack(values.astype(scales.dtype.type, copy=False))

    def _reshape_parameter(self, index: int, parameter: np.ndarray, col_count: int) -> np.ndarray:
        """Return it with shape (N, col_count). Older quantizers write it flat."""
        if parameter.shape != (self.n * col_count,):
            self.node.check_shape(index, parameter, (self.n, col_count))
        return parameter.reshape(self.n, col_count)
