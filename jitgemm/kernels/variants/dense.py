"""`KernelVariant`: the interface of a kernel variant, implemented for dense operands of any dtype."""

from __future__ import annotations

import sys
from dataclasses import replace
from itertools import groupby

from jitgemm.codegen.arithmetic import Arithmetic, select_fastest_arithmetic, select_generic_arithmetic
from jitgemm.codegen.copy_emitter import CopyEmitter
from jitgemm.codegen.element import FLOAT32, INT8, INT16, UINT8, Element
from jitgemm.codegen.epilogue import ScaleEpilogue
from jitgemm.codegen.microkernel import (
    MAX_TILE_ROWS,
    Microkernel,
    VectorAxis,
    get_generic_tile_shapes,
    get_panel_span,
    get_tile_limits,
)
from jitgemm.jit.compiler import KernelSpec
from jitgemm.jit.lock import cached_property
from jitgemm.kernels.context import (
    Capabilities,
    KernelContext,
    KernelSlot,
    Operand,
    OperandTraits,
    PrepackedTraits,
    make_kernel_mask,
)
from jitgemm.kernels.copy import build_copy, build_copy_dispatch, build_interleave
from jitgemm.kernels.driver import run_driver
from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.macrokernel import build_macrokernel
from jitgemm.kernels.mirror import mirror_upper_triangle
from jitgemm.kernels.output_stage import build_reduction, build_scale_epilogue, run_output_stage
from jitgemm.kernels.packing import pack_block
from jitgemm.kernels.prepacked import unpack_rows
from jitgemm.kernels.tuning import get_tuning

_COPY_SLOTS = {
    Operand.A: KernelSlot.COPY_A,
    Operand.B: KernelSlot.COPY_B,
    Operand.C: KernelSlot.COPY_C,
    Operand.OUT: KernelSlot.COPY_OUT,
}
_STRIDED_SLOTS = {
    KernelSlot.MACROKERNEL_N: KernelSlot.MACROKERNEL_N_STRIDED,
    KernelSlot.MACROKERNEL_N_FUSED: KernelSlot.MACROKERNEL_N_STRIDED_FUSED,
}
_INTERLEAVE_SLOTS = {Operand.A: KernelSlot.INTERLEAVE_A, Operand.B: KernelSlot.INTERLEAVE_B}


class KernelVariant:
    """Owns a variant's arithmetic, tile sizes, and pack, compute and epilogue functions."""

    def __init__(self, key: KernelKey) -> None:
        self.key = key
        self.target = key.target
        self.result = Element.from_dtype(key.result)
        self.elements = {
            Operand.A: replace(Element.from_dtype(key.a), is_conjugated=key.conjugate_a),
            Operand.B: replace(Element.from_dtype(key.b), is_conjugated=key.conjugate_b),
            Operand.C: Element.from_dtype(key.c or key.result),
            Operand.OUT: Element.from_dtype(key.out),
        }

    @classmethod
    def supports(cls, key: KernelKey) -> bool:
        return True

    @cached_property
    def arithmetic(self) -> Arithmetic:
        if self.key.is_small_k:
            return select_generic_arithmetic(self.target, self.result)
        is_small_b = self.key.b_format is not None and self.key.b_format.is_small
        a, b = self.elements[Operand.A], self.elements[Operand.B]
        return select_fastest_arithmetic(self.target, a, b, self.result, is_small_b)

    def create_context(self) -> KernelContext:
        """Return the numbers that the planner and the driver need. The kernel table is left empty."""
        arithmetic, key, target = self.arithmetic, self.key, self.target
        context = KernelContext(
            lane_count=arithmetic.lane_count,
            k_pack=arithmetic.k_pack,
            k_alignment=arithmetic.k_pack,
            k_granularity=4,
            packed_element_bytes=arithmetic.a_element.itemsize,
            acc_bytes=arithmetic.acc_element.itemsize,
            supports_mask=target.supports_mask(arithmetic.a_element.real.itemsize),
            half_cycles_per_vector=arithmetic.accumulators_per_output * (1 if arithmetic.is_fused else 2),
            tile_vector_count=get_tile_limits(arithmetic, VectorAxis.N)[1],
            has_plain_operands=arithmetic.k_pack == 1
            and all(map(self.is_native, (Operand.A, Operand.B, Operand.OUT)))
            and (key.b_format, key.activation) == (None, None),
            capabilities=Capabilities(
                can_reorient=key.b_format is None,
                can_split_k=key.b_format is None,
                can_specialize=True,
                can_compute_triangle=self.elements[Operand.A] == self.elements[Operand.B] and key.b_format is None,
                packs_addend=True,
            ),
            has_c_dtype=key.c is not None,
            has_activation=key.activation is not None,
            has_fused_epilogue=KernelSlot.MACROKERNEL_N_FUSED in self.microkernels,
            tuning=get_tuning(target),
        )
        for vector_count in range(1, context.tile_vector_count + 1):
            context.tile_row_counts[vector_count] = get_tile_limits(arithmetic, VectorAxis.N, vector_count)[0]
        for row_count in range(1, len(context.panel_spans)):
            context.panel_spans[row_count] = get_panel_span(arithmetic, row_count)
        context.dot_mr, context.dot_nr = get_tile_limits(arithmetic, VectorAxis.K)
        context.batch_mr, context.batch_nr = get_tile_limits(arithmetic, VectorAxis.BATCH)
        for operand, element in self.elements.items():
            context.traits[operand] = OperandTraits(
                itemsize=element.itemsize,
                is_native=self.is_native(operand),
                is_convertible=operand <= Operand.B and element == self.elements[Operand.B] and self._is_b_convertible,
                supports_mask=target.supports_mask(element.real.itemsize),
                copy_slot=_COPY_SLOTS[operand],
                interleave_slot=_INTERLEAVE_SLOTS.get(operand, 0),
            )
        if key.b_format is not None:
            is_loadable = self.is_native(Operand.B) or self._is_b_convertible
            context.prepacked = PrepackedTraits(
                is_readable=is_loadable and key.b_format.k_pack == arithmetic.k_pack,
                max_in_place_rows=sys.maxsize,
                max_in_place_tile_rows=MAX_TILE_ROWS,
                unpack_kernel_mask=make_kernel_mask(
                    KernelSlot.UNPACK_B, KernelSlot.COPY_DISPATCH, KernelSlot.RAW_COPY_B
                ),
                k_pack=key.b_format.k_pack,
                unpacked_itemsize=key.b.itemsize,
            )
        return context

    def list_specs(self) -> dict[KernelSlot, KernelSpec]:
        """Return every function that a GEMM with this key can call, whatever its shapes and strides."""
        key, arithmetic = self.key, self.arithmetic
        specs = {slot: KernelSpec(build_macrokernel, (x,)) for slot, x in self.microkernels.items()}
        specs |= {
            KernelSlot.DRIVER: KernelSpec(run_driver),
            KernelSlot.PACK: KernelSpec(pack_block),
            KernelSlot.OUTPUT_STAGE: KernelSpec(run_output_stage),
            KernelSlot.COPY_DISPATCH: KernelSpec(build_copy_dispatch),
            KernelSlot.RAW_COPY_OUT: self._get_raw_copy_spec(Operand.OUT),
        }
        for operand, slot in _COPY_SLOTS.items():
            if operand != Operand.C or key.c is not None:
                specs[slot] = KernelSpec(build_copy, (self._get_copy_emitter(operand),))
        for operand, slot in _INTERLEAVE_SLOTS.items():
            if arithmetic.k_pack > 1 and (operand == Operand.B or key.b_format is None):
                specs[slot] = KernelSpec(build_interleave, (self._get_copy_emitter(operand),))
        accumulation = select_generic_arithmetic(self.target, arithmetic.acc_element)
        if self.result.kind != "b":
            epilogue = ScaleEpilogue(accumulation, self.result, key.activation)
            specs[KernelSlot.EPILOGUE] = KernelSpec(build_scale_epilogue, (epilogue,))
        if key.b_format is None:
            specs[KernelSlot.MIRROR] = KernelSpec(mirror_upper_triangle)
            specs[KernelSlot.ADD_PARTIAL_SUMS] = KernelSpec(build_reduction, (accumulation,))
        else:
            specs[KernelSlot.UNPACK_B] = KernelSpec(unpack_rows)
            specs[KernelSlot.RAW_COPY_B] = self._get_raw_copy_spec(Operand.B)
        return specs

    @cached_property
    def microkernels(self) -> dict[KernelSlot, Microkernel]:
        """The generic microkernel of each macrokernel slot that exists for this key."""
        key = self.key
        along_n = self.make_microkernel(VectorAxis.N)
        microkernels = {KernelSlot.MACROKERNEL_N: along_n}
        if self._is_b_convertible:
            microkernels[KernelSlot.MACROKERNEL_N_CONVERTING] = replace(along_n, b_element=self.elements[Operand.B])
        if key.b_format is None:
            along_k = microkernels[KernelSlot.MACROKERNEL_K] = self.make_microkernel(VectorAxis.K)
            if self._is_b_convertible:
                microkernels[KernelSlot.MACROKERNEL_K_CONVERTING] = replace(along_k, b_element=self.elements[Operand.B])
            if self.arithmetic.k_pack == 1:
                microkernels[KernelSlot.MACROKERNEL_BATCH] = self.make_microkernel(VectorAxis.BATCH)
        has_addend = key.c is not None
        has_relu = key.activation == "relu"
        is_fusable = self.result.kind in "fc" and self.is_native(Operand.C) and self.is_native(Operand.OUT)
        if is_fusable and (has_relu or (has_addend and key.activation is None)):
            microkernels[KernelSlot.MACROKERNEL_N_FUSED] = replace(
                along_n, fuses_addend=has_addend, fuses_relu=has_relu
            )
        if self._can_gather_b:
            for slot, strided_slot in _STRIDED_SLOTS.items():
                if slot in microkernels:
                    microkernels[strided_slot] = microkernels[slot].make_strided()
        return microkernels

    @property
    def _can_gather_b(self) -> bool:
        has_native_operand = self.is_native(Operand.A) or self.is_native(Operand.B)
        return has_native_operand and self.arithmetic.k_pack == 1 and self.key.b_format is None

    def make_microkernel(self, vector_axis: VectorAxis) -> Microkernel:
        arithmetic = self.arithmetic
        tile_shapes = get_generic_tile_shapes(arithmetic, vector_axis)
        return Microkernel(arithmetic, vector_axis, arithmetic.b_element, arithmetic.lane_count, tile_shapes)

    def get_cast_chain(self, operand: Operand) -> tuple[Element, ...]:
        """Return the types that an input passes through to the microkernel, or the accumulators to `out`."""
        arithmetic = self.arithmetic
        element = self.elements[operand]
        if operand == Operand.C:
            return element, arithmetic.acc_element
        if operand == Operand.OUT:
            return arithmetic.acc_element, self.result, element
        return element, self.result, arithmetic.a_element if operand == Operand.A else arithmetic.b_element

    def flips_sign_bit(self, operand: Operand) -> bool:
        return False

    def is_native(self, operand: Operand) -> bool:
        """Whether the cast chain leaves the operand's bytes unchanged."""
        chain = self.get_cast_chain(operand)
        if self.result.kind == "b" and operand != Operand.OUT:  # any nonzero byte is true until it has been packed
            return self.key.b_format is not None and operand == Operand.B
        if all(element.is_integer and not element.is_swapped for element in chain):
            is_narrowed = operand == Operand.OUT and self.result.itemsize < chain[0].itemsize
            return chain[0].itemsize == chain[-1].itemsize and not is_narrowed and not self.flips_sign_bit(operand)
        return len(set(chain)) == 1

    @property
    def _is_b_convertible(self) -> bool:
        """Whether one instruction widens B as the microkernel loads it."""
        element = self.elements[Operand.B]
        packed_element = self.arithmetic.b_element
        if element.is_half:
            return packed_element == FLOAT32 and not element.is_swapped and self.result in (element, FLOAT32)
        return element in (INT8, UINT8) and packed_element == INT16

    def _get_copy_emitter(self, operand: Operand) -> CopyEmitter:
        chain = tuple(element for element, _ in groupby(self.get_cast_chain(operand)))
        return CopyEmitter(self.target, chain * 2 if len(chain) == 1 else chain, self.flips_sign_bit(operand))

    def _get_raw_copy_spec(self, operand: Operand) -> KernelSpec:
        return KernelSpec(build_copy, (CopyEmitter(self.target, (self.elements[operand].plain,) * 2),))
