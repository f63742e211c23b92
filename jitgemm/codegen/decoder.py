"""Decodes narrow prepacked weights to floats in registers.

In a panel, each column has one word that holds `k_pack` consecutive elements of K. A group is one row of such words.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from llvmlite import ir

from jitgemm.codegen.element import FLOAT32, FLOAT64, INT32, Element, convert_vector
from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.jit.builder import Value, WordLike
from jitgemm.jit.structs import WORD
from jitgemm.targets import CpuTarget

Column: TypeAlias = tuple[Value, WordLike]  # the address of a panel's first group, and a column index in it
DecodeGroup: TypeAlias = Callable[[int, int], Value]  # (index into the columns, K offset in the group) -> weights
GroupBody: TypeAlias = Callable[[Value, DecodeGroup, list[Value]], list[Value]]  # (K index, decode, state) -> state


@dataclass(frozen=True)
class WeightDecoder:
    """Decodes elements of 8 or 16 bits that need no scale."""

    target: CpuTarget
    element: Element
    k_pack: int

    @property
    def decoded_element(self) -> Element:
        return FLOAT32

    def emit_k_loop(
        self,
        e: Emitter,
        columns: Sequence[Column],
        lane_count: int,
        k: Value,
        k_stride: Value,
        state: list[Value],
        body: GroupBody,
    ) -> list[Value]:
        """Run `body` for each group up to `k`, on vectors of `lane_count` columns that start at `columns`.

        `k_stride` is the panel's size in bytes per element of K. Loads may overhang a panel by one vector.
        """
        word = Element("u", self.element.itemsize * self.k_pack)
        bits = 8 * self.element.itemsize

        def run_group(group: Value, state: list[Value]) -> list[Value]:
            k_index = e.mul(group, WORD(self.k_pack))

            @cache
            def load_words(j: int) -> Value:
                address = e.offset_address(
                    e.offset_address(columns[j][0], k_index, k_stride), columns[j][1], word.itemsize
                )
                return convert_vector(e, self.target, word.load(e, address, lane_count), word, INT32)

            def decode(j: int, step: int) -> Value:
                words = load_words(j)
                top_aligned = e.shl(words, splat_constant(words, 32 - bits * (step + 1)))
                if self.element.kind == "B":
                    return e.bitcast_lanes(e.and_(top_aligned, splat_constant(words, -1 << 16)), ir.FloatType())
                values = (e.ashr if self.element.kind == "i" else e.lshr)(top_aligned, splat_constant(words, 32 - bits))
                return convert_vector(e, self.target, values, INT32, FLOAT32)

            return body(k_index, decode, state)

        return e.emit_loop(_ceil_div(e, k, self.k_pack), state, run_group)

    def store_panel(
        self, e: Emitter, panel: Value, width: Value, k: Value, k_stride: Value, target: Value, row_stride: Value
    ) -> None:
        """Decode a panel to rows at `target`. Whole vectors and whole groups are stored."""
        itemsize = self.decoded_element.itemsize
        lane_count = self.target.vector_bytes // itemsize

        def store_column_vector(index: Value, _: list[Value]) -> list[Value]:
            col = e.mul(index, WORD(lane_count))

            def store_group(k_index: Value, decode: DecodeGroup, state: list[Value]) -> list[Value]:
                address = e.offset_address(e.offset_address(target, col, itemsize), k_index, row_stride)
                for step in range(self.k_pack):
                    e.store_vector(e.offset_address(address, step, row_stride), decode(0, step))
                return state

            return self.emit_k_loop(e, [(panel, col)], lane_count, k, k_stride, [], store_group)

        e.emit_loop(_ceil_div(e, width, lane_count), [], store_column_vector)


@dataclass(frozen=True)
class BlockDecoder(WeightDecoder):
    """Decodes `(code - zero_point) * scale` in `decoded_element`.

    A panel is a sequence of blocks. Each has a row of scales, a row of zero points if there are any, and the groups of
    32-bit words for `block_k` elements of K. Without zero points, a code is stored as a signed difference.
    """

    panel_width: int
    block_k: int
    has_zero_points: bool

    @property
    def decoded_element(self) -> Element:
        return FLOAT64 if self.element == FLOAT64 else FLOAT32

    def emit_k_loop(
        self,
        e: Emitter,
        columns: Sequence[Column],
        lane_count: int,
        k: Value,
        k_stride: Value,
        state: list[Value],
        body: GroupBody,
    ) -> list[Value]:
        real = self.decoded_element
        bits = 32 // self.k_pack
        header_row_bytes = self.panel_width * real.itemsize

        def run_block(block: Value, state: list[Value]) -> list[Value]:
            first_k = e.mul(block, WORD(self.block_k))
            blocks = [(e.offset_address(panel, first_k, k_stride), col) for panel, col in columns]
            headers = [e.offset_address(address, col, real.itemsize) for address, col in blocks]
            scales = [real.load(e, address, lane_count) for address in headers]
            if self.has_zero_points:
                zero_points = [real.load(e, e.offset_address(x, header_row_bytes), lane_count) for x in headers]
            else:  # a signed code stays in the top bits of its word
                scales = [e.fmul(scale, splat_constant(scale, 2.0 ** (bits - 32))) for scale in scales]

            def run_group(group: Value, state: list[Value]) -> list[Value]:
                offset = e.offset_address(
                    WORD(header_row_bytes * (1 + self.has_zero_points)), group, 4 * self.panel_width
                )

                def decode(j: int, step: int) -> Value:
                    address = e.offset_address(e.add(blocks[j][0], offset), blocks[j][1], 4)
                    weights = convert_vector(
                        e, self.target, self._load_codes(e, address, lane_count, step), INT32, real
                    )
                    return e.fmul(e.fsub(weights, zero_points[j]) if self.has_zero_points else weights, scales[j])

                return body(e.offset_address(first_k, group, self.k_pack), decode, state)

            return e.emit_loop(_ceil_div(e, e.smin(e.sub(k, first_k), self.block_k), self.k_pack), state, run_group)

        return e.emit_loop(_ceil_div(e, k, self.block_k), state, run_block)

    def _load_codes(self, e: Emitter, address: Value, lane_count: int, step: int) -> Value:
        """One instruction isolates a code, because the load's byte offset puts it at one end of each lane."""
        bits = 32 // self.k_pack
        byte_index, is_high_nibble = divmod(step, 2) if bits == 4 else (step, not self.has_zero_points)
        words = INT32.load(e, e.offset_address(address, byte_index - 3 * is_high_nibble), lane_count)
        if is_high_nibble:
            if self.has_zero_points:
                return e.lshr(words, splat_constant(words, 32 - bits))
            return e.and_(words, splat_constant(words, -1 << 32 - bits))
        if self.has_zero_points:
            return e.and_(words, splat_constant(words, 2**bits - 1))
        return e.shl(words, splat_constant(words, 32 - bits))


def _ceil_div(e: Emitter, size: Value, divisor: int) -> Value:
    return e.udiv(e.add(size, WORD(divisor - 1)), WORD(divisor))
