"""Float activations with narrow prepacked weights: block-quantized codes, 8-bit integers, or bfloat16 pairs.

For a few rows the microkernel decodes the weights in registers. For more, each block is decoded once into scratch.
Both compute the same weights and add in the same order, so the bits of a row do not depend on M.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jitgemm.codegen.arithmetic import Arithmetic, select_generic_arithmetic
from jitgemm.codegen.decoder import BlockDecoder, WeightDecoder
from jitgemm.codegen.element import Element
from jitgemm.codegen.microkernel import MEDIUM_TILE_ROWS, Microkernel
from jitgemm.jit.builder import make_intrinsic
from jitgemm.jit.compiler import KernelSpec
from jitgemm.jit.lock import cached_property
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.jit.sizes import ceil_div
from jitgemm.kernels.context import KernelContext, KernelSlot, Operand, PrepackedTraits, make_kernel_mask
from jitgemm.kernels.descriptor import IN_PLACE, GemmDescriptor, TaskState
from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.prepacked import PanelFormat, allocate_panels, to_little_endian
from jitgemm.kernels.variants.dense import KernelVariant
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.shapes import Shape, get_matrices_shape
from jitgemm.targets import CpuTarget

_MAX_BLOCK_K = 128  # divides `Tuning.max_kc`
_MIN_SIGNED_SCALE = 2.0**28  # in units of the smallest normal number: `BlockDecoder` divides scales by up to this


@dataclass(frozen=True, kw_only=True)
class BlockQuantizedFormat(PanelFormat):
    """The layout that `BlockDecoder` reads. Scales are float32 or float64, and a word holds `k_pack` codes."""

    panel_width: int
    block_k: int  # divides the user's block size; the scales of a larger block are repeated
    has_zero_points: bool
    activation_bits: int | None = None

    @classmethod
    def choose(
        cls,
        target: CpuTarget,
        dtype: np.dtype,
        scale: np.ndarray,
        has_zero_points: bool,
        bits: int,
        block_size: int | None,
        activation_bits: int | None,
    ) -> BlockQuantizedFormat:
        """`block_size` is None for one scale per column."""
        real = get_accumulator_dtype(dtype)
        header_row_bytes = target.vector_bytes * (target.register_count // 8)  # the width of a full tile
        magnitudes = np.abs(scale)
        has_tiny_scales = np.any((magnitudes > 0) & (magnitudes < np.finfo(real).tiny * _MIN_SIGNED_SCALE))
        return cls(
            dtype,
            32 // bits,
            panel_width=header_row_bytes // real.itemsize,
            block_k=math.gcd(
                block_size or 0, header_row_bytes, _MAX_BLOCK_K
            ),  # a whole number of bytes per element of K
            has_zero_points=has_zero_points or bool(has_tiny_scales),
            activation_bits=activation_bits,
        )

    @property
    def bits(self) -> int:
        return 32 // self.k_pack

    @property
    def _block_dtype(self) -> np.dtype:
        header = "header", get_accumulator_dtype(self.dtype), (1 + self.has_zero_points, self.panel_width)
        return np.dtype([header, ("codes", np.uint8, (self.block_k // self.k_pack, self.panel_width, 4))])

    def get_strides(self, width: int) -> tuple[int, int]:
        return self._block_dtype.itemsize // self.block_k, 4

    def write_panels(self, width: int, *arrays: np.ndarray) -> np.ndarray:
        """`arrays` are the codes, and the scales and zero points with one row per `block_k` elements of K."""
        codes, scale, zero_point = arrays
        matrix_count, k, n = codes.shape
        panel_count = ceil_div(n, width)
        block_count = ceil_div(k, self.block_k)
        panels = allocate_panels((matrix_count, panel_count, block_count), self._block_dtype)
        for index in range(panel_count):
            columns = np.s_[..., index * width : (index + 1) * width]
            col_count = scale[columns].shape[-1]
            for row, values in enumerate((scale, zero_point)[: 1 + self.has_zero_points]):
                panels["header"][:, index, :, row, :col_count] = values[columns]
            padded: np.ndarray = np.zeros((matrix_count, block_count * self.block_k, width), np.uint8)
            padded[:, :k, :col_count] = codes[columns] ^ self._sign_bit
            if self.has_zero_points and k:  # the padding must decode to a finite weight, since A's zeros multiply it
                nearest_codes = np.nan_to_num(zero_point[columns][:, -1:]).clip(0, 2**self.bits - 1)
                padded[:, k:, :col_count] = nearest_codes.round()
            if self.bits == 4:
                padded = padded[:, ::2] | padded[:, 1::2] << 4
            words = padded.reshape(matrix_count, block_count, self.block_k // self.k_pack, 4, width)
            panels["codes"][:, index] = words.swapaxes(-1, -2)
        return panels

    def read_arrays(self, panels: np.ndarray, k: int, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inverse of `write_panels`."""
        matrix_count, panel_count, block_count = panels.shape
        padded_n = panel_count * self.panel_width
        header = (
            panels["header"]
            .transpose(3, 0, 2, 1, 4)
            .reshape(1 + self.has_zero_points, matrix_count, block_count, padded_n)
        )
        codes = panels["codes"].transpose(0, 2, 3, 5, 1, 4)
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=4)
        codes = codes.reshape(matrix_count, block_count * self.block_k, padded_n)[:, :k, :n] ^ self._sign_bit
        zero_point = header[1] if self.has_zero_points else np.full_like(header[0], self._sign_bit)
        return codes, header[0, ..., :n], zero_point[..., :n]

    def read_values(self, panels: np.ndarray, k: int, n: int) -> np.ndarray:
        codes, scale, zero_point = self.read_arrays(panels, k, n)
        block_indices = np.arange(k) // self.block_k
        with np.errstate(all="ignore"):
            return ((codes - zero_point[:, block_indices]) * scale[:, block_indices]).astype(self.dtype, order="C")

    def serialize(self, panels: np.ndarray, shape: Shape) -> tuple[object, ...]:
        code_matrices, *parameters = self.read_arrays(panels, *get_matrices_shape(shape)[1:])
        codes: np.ndarray = code_matrices.ravel()
        if self.bits == 4:
            codes = np.pad(codes, (0, codes.size % 2))
            codes = codes[::2] | codes[1::2] << 4
        data = [to_little_endian(x).tobytes() for x in (codes, *parameters)]
        fields = self.dtype.name, shape, self.bits, self.block_k, *data
        return (3, *fields, self.activation_bits) if self.activation_bits else (2, *fields)

    @property
    def _sign_bit(self) -> int:
        """Toggling it subtracts the default zero point, in two's complement."""
        return 0 if self.has_zero_points else 1 << self.bits - 1


class WeightOnlyKernel(KernelVariant):
    @classmethod
    def supports(cls, key: KernelKey) -> bool:
        if key.b_format is None or isinstance(key.b_format, BlockQuantizedFormat):
            return key.b_format is not None
        b, result = Element.from_dtype(key.b), Element.from_dtype(key.result)
        is_exact = (b.is_integer and b.itemsize == 1) or (b.kind == "B" and result.kind == "f")
        return is_exact and key.b_format.k_pack > 1 and get_accumulator_dtype(key.result) == np.float32

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return select_generic_arithmetic(self.target, self.result)

    @cached_property
    def decoder(self) -> WeightDecoder:
        layout = self.key.b_format
        element = self.elements[Operand.B]
        assert layout is not None
        if isinstance(layout, BlockQuantizedFormat):
            return BlockDecoder(
                self.target, element, layout.k_pack, layout.panel_width, layout.block_k, layout.has_zero_points
            )
        return WeightDecoder(self.target, element, layout.k_pack)

    @property
    def _is_readable(self) -> bool:
        """Whether decoded weights need no further conversion. Otherwise they are decoded to rows, and then packed."""
        b = self.elements[Operand.B]
        decoded = self.decoder.decoded_element
        return self.arithmetic.b_element == decoded and (b.is_integer or self.result in (b, decoded))

    def create_context(self) -> KernelContext:
        context = super().create_context()
        decoder = self.decoder
        context.prepacked = PrepackedTraits(
            is_readable=self._is_readable,
            max_in_place_rows=context.tuning.max_decoded_rows,
            max_in_place_tile_rows=MEDIUM_TILE_ROWS,  # the scales and the codes need registers too
            unpacks_to_panels=True,
            unpack_kernel_mask=make_kernel_mask(KernelSlot.UNPACK_B),
            unpacked_itemsize=decoder.decoded_element.itemsize,
        )
        context.capabilities.can_specialize = False
        context.k_alignment = decoder.k_pack
        context.k_granularity = decoder.block_k if isinstance(decoder, BlockDecoder) else 4
        for row_count in range(1, len(context.panel_spans)):  # decoding leaves the multipliers half idle
            context.panel_spans[row_count] = max(1, context.panel_spans[row_count] // 2)
        return context

    def list_specs(self) -> dict[KernelSlot, KernelSpec]:
        specs = super().list_specs() | {KernelSlot.UNPACK_B: KernelSpec(build_block_decoder, (self.decoder,))}
        del specs[KernelSlot.RAW_COPY_B]
        return specs

    @cached_property
    def microkernels(self) -> dict[KernelSlot, Microkernel]:
        microkernels = super().microkernels
        if self._is_readable:
            along_n = microkernels[KernelSlot.MACROKERNEL_N]
            max_width = 2 * (self.target.register_count // 8)
            shapes = tuple(x for x in along_n.tile_shapes if x[0] <= MEDIUM_TILE_ROWS and x[1] <= max_width)
            microkernels[KernelSlot.MACROKERNEL_N_CONVERTING] = replace(
                along_n, decoder=self.decoder, tile_shapes=shapes
            )
        return microkernels

    def get_cast_chain(self, operand: Operand) -> tuple[Element, ...]:
        chain = super().get_cast_chain(operand)
        return (self.decoder.decoded_element, *chain[1:]) if operand == Operand.B else chain

    def is_native(self, operand: Operand) -> bool:
        return operand != Operand.B and super().is_native(operand)


def build_block_decoder(decoder: WeightDecoder) -> Callable[[int], int]:
    store_panel = make_intrinsic(decoder.store_panel)
    itemsize = decoder.decoded_element.itemsize
    lane_count = decoder.target.vector_bytes // itemsize

    def decode_block(task_address: int) -> int:
        """Decode whole panels: into the packed panels of B if no conversion follows, and otherwise side by side."""
        task = cast_to_struct(TaskState, task_address)
        gemm = cast_to_struct(GemmDescriptor, task.descriptor)
        params = task.params
        rows = task.unpacked_b
        panels = gemm.prepacked_b
        k_stride = gemm.k_axis.strides[Operand.B]
        first_col = task.first_col % panels.width
        panel_count = (first_col + params.n + panels.width - 1) // panels.width
        if gemm.scratch.unpack_offset == IN_PLACE:
            target = task.scratch_address + gemm.scratch.b_offset
            target_stride = params.panel_stride
            rows.row_stride = params.b.row_stride
        else:
            target = task.scratch_address + gemm.scratch.unpack_offset
            target_stride = panels.width * itemsize
            rows.row_stride = panel_count * target_stride + lane_count * itemsize
        rows.address = target + first_col * itemsize
        rows.col_stride = itemsize
        for index in range(panel_count):
            source = params.b.address + index * panels.stride
            store_panel(source, panels.width, params.k, k_stride, target + index * target_stride, rows.row_stride)
        return 0

    return decode_block
