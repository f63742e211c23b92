"""Block-quantized weights against activations that are quantized to 8 bits as they are packed."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from jitgemm.codegen.block_dot import BlockDot, BlockDotMicrokernel
from jitgemm.codegen.decoder import BlockDecoder
from jitgemm.codegen.microkernel import MEDIUM_TILE_ROWS, Microkernel, VectorAxis
from jitgemm.jit.builder import make_intrinsic
from jitgemm.jit.compiler import KernelSpec
from jitgemm.jit.lock import cached_property
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.kernels.context import KernelContext, KernelSlot, Operand, make_kernel_mask
from jitgemm.kernels.descriptor import TaskState
from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.variants.weight_only import BlockQuantizedFormat, WeightOnlyKernel
from jitgemm.spec.dtypes import get_accumulator_dtype

_MAX_KC = 4096  # a lane adds one term per block, and long runs of a panel suit the prefetcher


class Int8ActivationKernel(WeightOnlyKernel):
    @classmethod
    def supports(cls, key: KernelKey) -> bool:
        """A result with more precision than float32 keeps float arithmetic."""
        if not (isinstance(key.b_format, BlockQuantizedFormat) and key.b_format.activation_bits):
            return False
        return get_accumulator_dtype(key.b) == get_accumulator_dtype(key.result) == np.float32

    @property
    def _block_decoder(self) -> BlockDecoder:
        assert isinstance(self.decoder, BlockDecoder)
        return self.decoder

    def create_context(self) -> KernelContext:
        context = super().create_context()
        context.prepacked.is_readable = True
        context.prepacked.max_in_place_rows = sys.maxsize
        context.capabilities.required_kernel_mask = make_kernel_mask(KernelSlot.QUANTIZE_A)
        context.k_alignment = self._block_decoder.block_k
        context.tuning.max_kc = _MAX_KC
        return context

    def list_specs(self) -> dict[KernelSlot, KernelSpec]:
        specs = super().list_specs()
        del specs[KernelSlot.UNPACK_B], specs[KernelSlot.COPY_B]
        return specs | {KernelSlot.QUANTIZE_A: KernelSpec(build_row_quantizer, (BlockDot(self._block_decoder),))}

    @cached_property
    def microkernels(self) -> dict[KernelSlot, Microkernel]:
        arithmetic = self.arithmetic
        max_width = 2 * (self.target.register_count // 8)
        shapes = self.make_microkernel(VectorAxis.N).tile_shapes
        shapes = tuple(shape for shape in shapes if shape[0] <= MEDIUM_TILE_ROWS and shape[1] <= max_width)
        microkernel = BlockDotMicrokernel(
            arithmetic, VectorAxis.N, arithmetic.b_element, arithmetic.lane_count, shapes, decoder=self._block_decoder
        )
        return {KernelSlot.MACROKERNEL_N_CONVERTING: microkernel}

    def is_native(self, operand: Operand) -> bool:
        return operand != Operand.A and super().is_native(operand)


def build_row_quantizer(dot: BlockDot) -> Callable[[int], int]:
    quantize_row = make_intrinsic(dot.quantize_row)

    def quantize_rows(task_address: int) -> int:
        """Quantize the packed block of A in place."""
        params = cast_to_struct(TaskState, task_address).params
        a = params.a
        for matrix in range(params.batch_size if a.batch_stride else 1):
            for row in range(params.m):
                quantize_row(a.address + matrix * a.batch_stride + row * a.row_stride, params.k)
        return 0

    return quantize_rows
