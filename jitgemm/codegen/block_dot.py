"""Integer dot products over the blocks of quantized weights, and the quantization of activations for them.

A quantized row of A is a sequence of blocks. Each has its codes, then their scale and their sum as float32. The codes
of a group are in the order in which `BlockDot` extracts those of B from a word.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from llvmlite import ir

from jitgemm.codegen.arithmetic import Arithmetic, select_quantized_arithmetic
from jitgemm.codegen.decoder import BlockDecoder
from jitgemm.codegen.element import FLOAT32, INT8, INT16, INT32
from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.codegen.microkernel import Microkernel, TileOperands
from jitgemm.jit.builder import I32, Value, WordLike
from jitgemm.jit.structs import WORD

_MAX_CODE = 127
_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits of a float32
_MAX_INT16_RUN = 32  # elements of K whose 4-bit products fit in two int16 lanes: 16 * 15 * 127 < 2**15
_PREFETCH_BYTES = 1024


@dataclass(frozen=True)
class BlockDot:
    """The integer arithmetic for weights in the layout of `decoder`."""

    decoder: BlockDecoder

    @property
    def bits(self) -> int:
        return 32 // self.decoder.k_pack

    @property
    def arithmetic(self) -> Arithmetic:
        """Its A is the weights, since their codes are the unsigned operand. With 4 bits, no pair sum saturates."""
        return select_quantized_arithmetic(self.decoder.target, INT8, is_small_b=self.bits == 4)

    @property
    def step_count(self) -> int:
        """Dot-product instructions per word of B."""
        return self.decoder.k_pack // self.arithmetic.k_pack

    @property
    def code_bytes(self) -> int:
        """Of one block of A."""
        return self.decoder.block_k * self.arithmetic.b_element.itemsize

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + 2 * FLOAT32.itemsize

    @property
    def code_offset(self) -> int:
        """What `extract_codes` subtracts from the codes, for an instruction that takes signed bytes only."""
        return 128 if self.bits == 8 and self.arithmetic.a_element == INT8 else 0

    def quantize_row(self, e: Emitter, row: Value, k: Value) -> None:
        """Quantize float32 values in place. They are padded with zeros to whole blocks."""
        block_k, group_k = self.decoder.block_k, self.decoder.k_pack
        order = np.arange(block_k).reshape(-1, group_k // self.step_count, self.step_count).mT.ravel().tolist()

        def quantize_block(block: Value, _: list[Value]) -> list[Value]:
            values = FLOAT32.load(e, e.offset_address(row, block, block_k * FLOAT32.itemsize), block_k)
            magnitudes = e.bitcast_lanes(e.call_vector_intrinsic("fabs", values), I32)
            largest = e.call_external(f"llvm.vector.reduce.smax.v{block_k}i32", I32, magnitudes)  # NaN is largest
            peak = e.bitcast(largest, ir.FloatType())
            min_scale = peak.type(float(np.finfo(np.float32).tiny))
            scale = e.fdiv(peak, peak.type(_MAX_CODE))
            scale = e.select(e.fcmp_ordered("<", scale, min_scale), min_scale, scale)
            scale = e.fadd(scale, e.fsub(peak, peak))  # NaN unless `peak` is finite
            steps = e.fmul(values, e.splat(e.fdiv(peak.type(1), scale), block_k))
            bias = splat_constant(steps, _ROUNDING_BIAS)
            codes = e.sub(e.bitcast_lanes(e.fadd(steps, bias), I32), e.bitcast_lanes(bias, I32))
            code_sum = e.call_external(f"llvm.vector.reduce.add.v{block_k}i32", I32, codes)
            narrow_codes = e.trunc(codes, ir.VectorType(self.arithmetic.b_element.lane_type, block_k))
            target = e.offset_address(row, block, self.block_bytes)
            e.store_vector(target, e.shuffle(order, narrow_codes))
            e.store_unaligned(e.offset_address(target, self.code_bytes), scale)
            e.store_unaligned(e.offset_address(target, self.code_bytes + 4), e.sitofp(code_sum, peak.type))
            return []

        e.emit_loop(self.count_blocks(e, k), [], quantize_block)

    def count_blocks(self, e: Emitter, k: Value) -> Value:
        return e.udiv(e.add(k, WORD(self.decoder.block_k - 1)), WORD(self.decoder.block_k))

    def extract_codes(self, e: Emitter, words: Value, step: int) -> Value:
        """Return the codes, minus `code_offset`, that instruction `step` takes from each word."""
        stored_offset = 0 if self.decoder.has_zero_points else 1 << self.bits - 1
        sign_bits = (stored_offset ^ self.code_offset) * (2**32 - 1) // (2**self.bits - 1)
        lane_mask = (2**self.bits - 1) * (2**32 - 1) // (256**self.arithmetic.a_element.itemsize - 1)
        fields = e.lshr(e.xor(words, splat_constant(words, sign_bits)), splat_constant(words, step * self.bits))
        return e.bitcast_lanes(e.and_(fields, splat_constant(words, lane_mask)), self.arithmetic.a_element.lane_type)


@dataclass(frozen=True)
class BlockDotMicrokernel(Microkernel):
    """Sums each block exactly in integers, and accumulates the scaled sums in float32."""

    decoder: BlockDecoder | None = None

    def emit_decoding_loop(
        self, e: Emitter, tile: TileOperands, panels: list[Value], cols: list[WordLike]
    ) -> list[Value]:
        assert self.decoder is not None
        decoder, dot, params = self.decoder, BlockDot(self.decoder), tile.params
        header_row_bytes = decoder.panel_width * FLOAT32.itemsize
        b_block_bytes = (1 + decoder.has_zero_points + decoder.block_k // decoder.k_pack) * header_row_bytes
        columns = [e.offset_address(panel, col, FLOAT32.itemsize) for panel, col in zip(panels, cols, strict=True)]

        def accumulate_block(block: Value, accumulators: list[Value]) -> list[Value]:
            a_block = e.offset_address(tile.a_address, block, dot.block_bytes)
            headers = [e.offset_address(column, block, b_block_bytes) for column in columns]
            codes = [e.offset_address(header, header_row_bytes * (1 + decoder.has_zero_points)) for header in headers]
            sums = self._sum_block(e, tile, dot, a_block, codes)
            rows = self.get_row_addresses(e, tile, e.offset_address(a_block, dot.code_bytes), params.a)
            results = []
            for index, (accumulator, block_sum) in enumerate(zip(accumulators, sums, strict=True)):
                row, header = rows[index // tile.width], headers[index % tile.width]
                a_scale, a_sum = (
                    self.arithmetic.broadcast_a_term(e, e.offset_address(row, offset), self.lane_count, 0)
                    for offset in (0, FLOAT32.itemsize)
                )
                zero_point = splat_constant(accumulator, 2.0 ** (dot.bits - 1))
                if decoder.has_zero_points:
                    zero_point = FLOAT32.load(e, e.offset_address(header, header_row_bytes), self.lane_count)
                offset = e.fsub(splat_constant(accumulator, float(dot.code_offset)), zero_point)
                steps = self.arithmetic.multiply_add(e, e.sitofp(block_sum, accumulator.type), a_sum, offset, 0)
                scale = e.fmul(a_scale, FLOAT32.load(e, header, self.lane_count))
                results.append(self.arithmetic.multiply_add(e, accumulator, steps, scale, 0))
            return results

        return e.emit_loop(dot.count_blocks(e, params.k), self.make_zero_accumulators(tile), accumulate_block)

    def _sum_block(
        self, e: Emitter, tile: TileOperands, dot: BlockDot, a_block: Value, codes: list[Value]
    ) -> list[Value]:
        """Return the int32 sums of the products of the codes, in row-major order."""
        integers, decoder = dot.arithmetic, dot.decoder
        output_count = len(tile.row_indices) * tile.width
        has_int16_sums = integers.uses_pmaddubsw and not integers.target.is_emulated
        run_k = min(decoder.block_k, _MAX_INT16_RUN) if has_int16_sums else decoder.block_k
        groups_per_run = run_k // decoder.k_pack
        vectors_per_panel = decoder.panel_width // self.lane_count

        def accumulate_group(group: Value, sums: list[Value]) -> list[Value]:
            rows = self.get_row_addresses(e, tile, e.offset_address(a_block, group, 4 * dot.step_count), tile.params.a)
            addresses = [e.offset_address(column, group, 4 * decoder.panel_width) for column in codes]
            for j in range(0, tile.width, min(vectors_per_panel, 16 // self.lane_count)):
                e.prefetch(e.offset_address(addresses[j], _PREFETCH_BYTES))
            words = [INT32.load(e, address, self.lane_count) for address in addresses]
            extract_codes = cache(lambda j, step: dot.extract_codes(e, words[j], step))
            sums = list(sums)
            for step in range(dot.step_count):
                for i, row in enumerate(rows):
                    a_word = e.splat(e.load_unaligned(e.offset_address(row, step, 4), I32), self.lane_count)
                    a = e.bitcast_lanes(a_word, integers.b_element.lane_type)
                    for j in range(tile.width):
                        index = i * tile.width + j
                        if has_int16_sums:
                            sums[index] = e.add(sums[index], integers.multiply_byte_pairs(e, extract_codes(j, step), a))
                        else:
                            sums[index] = integers.multiply_add(e, sums[index], extract_codes(j, step), a, 0)
            return sums

        def accumulate_run(run: Value, sums: list[Value]) -> list[Value]:
            pair_zeros = [ir.VectorType(INT16.lane_type, 2 * self.lane_count)(None)] * output_count
            run_sums = e.emit_loop(
                WORD(groups_per_run),
                pair_zeros if has_int16_sums else sums,
                lambda group, state: accumulate_group(e.offset_address(group, run, groups_per_run), state),
            )
            if not has_int16_sums:
                return run_sums
            return [integers.add_pair_sums(e, *operands) for operands in zip(sums, run_sums, strict=True)]

        zeros = [ir.VectorType(I32, self.lane_count)(None)] * output_count
        return e.emit_loop(WORD(decoder.block_k // run_k), zeros, accumulate_run)
