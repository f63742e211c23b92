"""The microkernel: computes one MR x NR tile of the output over one block of K, with the accumulators in registers.

One generator serves every dtype and CPU target. `Arithmetic` supplies the multiply-accumulate step, and `VectorAxis`
selects the axis that the lanes of a vector run along. That axis must be contiguous in the operands that have it.

Along N and BATCH each output is accumulated in order of K, so those two give bitwise equal results.
Along N and K the tail is covered by a last vector that overlaps the previous one, so masks are seldom needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple, TypeAlias

from llvmlite import ir

from jitgemm.codegen.activation import emit_activation
from jitgemm.codegen.arithmetic import Arithmetic
from jitgemm.codegen.decoder import DecodeGroup, WeightDecoder
from jitgemm.codegen.element import Element, convert_vector
from jitgemm.codegen.emitter import Emitter
from jitgemm.jit.builder import StructProxy, Value, WordLike, as_word
from jitgemm.jit.sizes import ceil_div
from jitgemm.jit.structs import WORD, Struct

MAX_TILE_ROWS = 8  # the offset of each row occupies a general-purpose register
MEDIUM_TILE_ROWS = 4  # the tallest generic tile below the full one
MIN_INDEPENDENT_ACCUMULATORS = 8  # needed to hide the latency of a multiply-add
_MIN_PREFETCH_K = 32  # a shorter K loop ends before a prefetch of the output tile completes

TileShape: TypeAlias = tuple[int, int]  # (row count, width); the width counts vectors along N, otherwise columns


class VectorAxis(IntEnum):
    """The axis that the microkernel vectorizes."""

    N = 0  # a broadcast element of A times a segment of a row of B
    K = 1  # a row of A times a column of B, with a horizontal sum at the end
    BATCH = 2  # the same element of several matrices


def get_tile_limits(arithmetic: Arithmetic, vector_axis: VectorAxis, vector_count: int = 0) -> TileShape:
    """Return the largest tile that fits in the registers. Along N, a nonzero `vector_count` fixes its width."""
    register_count = arithmetic.target.register_count
    term_count = arithmetic.accumulators_per_output
    if vector_axis == VectorAxis.N:
        max_output_vectors = register_count // 2 if arithmetic.uses_pmaddubsw else register_count * 3 // 4 // term_count
        vector_count = vector_count or register_count // 8
        return min(MAX_TILE_ROWS, max_output_vectors // vector_count), vector_count
    if vector_axis == VectorAxis.K:
        return 3 if term_count == 1 and not arithmetic.uses_pmaddubsw else 2, register_count // 4 // term_count
    return 4 // term_count, register_count // 8


def get_panel_span(arithmetic: Arithmetic, row_count: int) -> int:
    """Return how many panels of B a tile of `row_count` rows must span to have enough independent accumulators."""
    vectors_per_panel = get_tile_limits(arithmetic, VectorAxis.N)[1]
    return max(1, MIN_INDEPENDENT_ACCUMULATORS // (row_count * arithmetic.accumulators_per_output * vectors_per_panel))


def get_generic_tile_shapes(arithmetic: Arithmetic, vector_axis: VectorAxis) -> tuple[TileShape, ...]:
    """Return shapes that cover every tail, narrowest first. An oversized tile recomputes its last row or column."""
    max_rows, max_width = get_tile_limits(arithmetic, vector_axis)

    def list_sizes(limit: int, *candidates: int) -> list[int]:
        return [size for size in candidates if size < limit] + [limit]

    if vector_axis == VectorAxis.N:
        single_panel_shapes = [
            (row_count, width)
            for width in range(1, max_width + 1)
            for row_count in list_sizes(get_tile_limits(arithmetic, vector_axis, width)[0], 1, 2, MEDIUM_TILE_ROWS)
        ]
        multi_panel_shapes = [
            (row_count, panel_span * max_width)
            for panel_span in (2, 4)
            for row_count in (1, 2)
            if panel_span <= get_panel_span(arithmetic, row_count)
        ]
        return (*single_panel_shapes, *multi_panel_shapes)
    widths = list_sizes(max_width, 1) if vector_axis == VectorAxis.K else list_sizes(max_width, 1, 2)
    return tuple((row_count, width) for width in widths for row_count in list_sizes(max_rows, 1, 2))


class StridedPointer(Struct):
    """The position of one operand in a `TileLoop`."""

    address: int  # for the first tile
    stride: int  # bytes from one tile to the next


class TileLoop(Struct):
    """A loop over tiles of one shape. They share the cost of the shape dispatch and of the address setup."""

    tile_count: int
    row_count: int  # per tile
    col_count: int  # per tile
    matrix_count: int  # per tile; 1 unless the vector axis is BATCH
    a: StridedPointer
    b: StridedPointer
    acc: StridedPointer
    addend: StridedPointer


class TileOperands(NamedTuple):
    """The addresses and sizes of one tile."""

    params: StructProxy  # MacrokernelParams
    a_address: Value
    b_address: Value
    acc_address: Value
    addend_address: Value
    row_indices: list[Value]  # clamped to the last valid row
    width: int  # as in TileShape
    col_count: WordLike
    matrix_count: Value


class _TileResult(NamedTuple):
    """The output vectors of one tile, before they are stored."""

    vectors: list[Value]  # in row-major order
    offsets: list[Value]  # of each vector within a row, in bytes
    active_count: WordLike | None  # valid elements per vector; None if all are valid


_LoadA: TypeAlias = Callable[[int, Value, int], Value]  # (tile row, K iteration, term) -> vector
_LoadB: TypeAlias = Callable[[int, Value], Value]  # (index along the tile's width, K iteration) -> vector


@dataclass(frozen=True)
class Microkernel:
    """Emits code for each of `tile_shapes`, and a dispatch to the first one that is large enough."""

    arithmetic: Arithmetic
    vector_axis: VectorAxis
    b_element: Element  # B's type in memory; each load converts it to `arithmetic.b_element`
    lane_count: int  # accumulator elements per vector
    tile_shapes: tuple[TileShape, ...]
    unroll_count: int = 1  # of the K loop
    is_specialized: bool = False  # every tile has exactly one of `tile_shapes`, whose widths then count columns
    gathers_b: bool = False  # the rows of B have any stride; along N only
    decoder: WeightDecoder | None = None  # reads B in place of `b_element`; along N only
    fuses_addend: bool = False  # the last block of K adds `params.addend`; along N only
    fuses_relu: bool = False  # and then applies relu

    def emit_tiles(self, e: Emitter, params: StructProxy, loop: StructProxy) -> None:
        """Emit `acc (+)= a @ b` for each tile of `loop` (a TileLoop), with K and the strides from `params`.

        The behavior is undefined if none of `tile_shapes` covers the loop's tile.
        """
        exit_block = e.append_basic_block("tiles.exit")
        width_counts_vectors = self.vector_axis == VectorAxis.N and not self.is_specialized
        for microkernel, max_rows, width in self._iterate_variants():
            max_cols = width * microkernel.lane_count if width_counts_vectors else width
            covers_tile = e.and_(e.compare(loop.col_count, "<=", max_cols), e.compare(loop.row_count, "<=", max_rows))
            with e.emit_case(covers_tile, exit_block):
                if self.is_specialized:
                    microkernel._emit_tile_loop(max_rows, max_cols, e, params, loop)
                else:
                    e.outline_function(partial(microkernel._emit_tile_loop, max_rows, max_cols), params, loop)
        e.unreachable()
        e.position_at_end(exit_block)

    def make_strided(self) -> Microkernel:
        """Return the variant that gathers the rows of B. Only tiny matrices use it, so it has few shapes."""
        widths = range(1, get_tile_limits(self.arithmetic, VectorAxis.N)[1] + 1)
        shapes = tuple((get_tile_limits(self.arithmetic, VectorAxis.N, width)[0], width) for width in widths)
        return replace(self, gathers_b=True, tile_shapes=shapes)

    def narrow_vectors(self, col_count: int) -> Microkernel:
        """Return this microkernel with the shortest vectors, of at least 16 bytes, that hold `col_count` columns."""
        if self.vector_axis != VectorAxis.N or self.arithmetic.k_pack > 1:
            return self
        min_lane_count = 16 // self.arithmetic.acc_element.itemsize
        return replace(self, lane_count=min(self.lane_count, max(min_lane_count, 1 << (col_count - 1).bit_length())))

    def _iterate_variants(self) -> Iterator[tuple[Microkernel, int, int]]:
        """Yield (microkernel, row count, width) in dispatch order.

        Very narrow tiles get a variant with short vectors, because a long vector crosses cache lines even if masked.
        """
        narrow = self.narrow_vectors(1)
        for row_count, width in self.tile_shapes:
            if (row_count, width) == (MAX_TILE_ROWS, 1) and narrow != self and not self.is_specialized:
                yield narrow, row_count, width
            yield self, row_count, width

    def _emit_tile_loop(self, max_rows: int, max_cols: int, e: Emitter, params: StructProxy, loop: StructProxy) -> None:
        compute_tile = {
            VectorAxis.N: self._compute_tile_along_n,
            VectorAxis.K: self._compute_tile_along_k,
            VectorAxis.BATCH: self._compute_tile_along_batch,
        }[self.vector_axis]
        last_row = WORD(max_rows - 1) if self.is_specialized else e.sub(loop.row_count, WORD(1))
        row_indices = [e.smin(i, last_row) if i else WORD(0) for i in range(max_rows)]
        width = ceil_div(max_cols, self.lane_count) if self.vector_axis == VectorAxis.N else max_cols
        col_count = max_cols if self.is_specialized else loop.col_count

        def emit_tile(index: Value, _: list[Value]) -> list[Value]:
            pointers = loop.a, loop.b, loop.acc, loop.addend
            a, b, acc, addend = (e.offset_address(x.address, index, x.stride) for x in pointers)
            tile = TileOperands(params, a, b, acc, addend, row_indices, width, col_count, loop.matrix_count)
            self._store_tile(e, tile, compute_tile(e, tile))
            return []

        e.emit_loop(loop.tile_count, [], emit_tile)

    def _compute_tile_along_n(self, e: Emitter, tile: TileOperands) -> _TileResult:
        arithmetic = self.arithmetic
        lane_count = self.lane_count
        k_pack = self.arithmetic.k_pack
        params = tile.params
        vectors_per_panel = get_tile_limits(arithmetic, VectorAxis.N)[1]
        is_single_panel = tile.width <= vectors_per_panel
        start_cols: list[WordLike] = [j * lane_count for j in range(tile.width)]
        if is_single_panel:  # the last vector ends at the last column; if it is the only one, it may start before 0
            start_cols[-1] = e.sub(as_word(tile.col_count), WORD(lane_count))
        active_count = tile.col_count if tile.width == 1 else None
        panels = [
            e.offset_address(tile.b_address, j // vectors_per_panel, params.panel_stride) for j in range(tile.width)
        ]
        panel_cols = start_cols if is_single_panel else [j % vectors_per_panel * lane_count for j in range(tile.width)]
        offsets = [e.mul(as_word(start_col), WORD(arithmetic.acc_element.itemsize)) for start_col in start_cols]
        if not self.is_specialized and len(tile.row_indices) * tile.width > MIN_INDEPENDENT_ACCUMULATORS:
            with e.if_then(e.compare(params.k, ">=", _MIN_PREFETCH_K)):
                for address in self._get_acc_addresses(e, tile, offsets):
                    e.prefetch(address)
        if self.decoder is not None:
            return _TileResult(self.emit_decoding_loop(e, tile, panels, panel_cols), offsets, active_count)
        mask = None if active_count is None else self._make_load_mask(e, active_count)
        column_bytes = k_pack * self.b_element.itemsize
        b_addresses = [
            e.offset_address(panel, col, column_bytes) for panel, col in zip(panels, panel_cols, strict=True)
        ]
        get_a_address = self._make_a_addressing(e, tile, e.mul(params.a.col_stride, WORD(k_pack)))
        b_k_stride = e.mul(params.b.row_stride, WORD(k_pack))

        def load_b(j: int, k: Value) -> Value:
            if not self.gathers_b:
                return self._load_b(e, e.offset_address(b_addresses[j], k, b_k_stride), mask)
            row = e.offset_address(tile.b_address, k, b_k_stride)
            cols = [e.smax(e.offset_address(as_word(start_cols[j]), lane), 0) for lane in range(lane_count)]
            addresses = [e.offset_address(row, col, params.b.col_stride) for col in cols]
            return e.concat_vectors([self.b_element.load(e, address, 1) for address in addresses])

        accumulators = self._emit_k_loop(
            e,
            tile,
            e.udiv(e.add(params.k, WORD(k_pack - 1)), WORD(k_pack)),
            lambda i, k, term: arithmetic.broadcast_a_term(e, get_a_address(i, k), lane_count, term),
            load_b,
        )
        return _TileResult(self._combine_terms(e, accumulators), offsets, active_count)

    def emit_decoding_loop(
        self, e: Emitter, tile: TileOperands, panels: list[Value], cols: list[WordLike]
    ) -> list[Value]:
        """The K loop for a B that is decoded in registers. The rows of A are contiguous, and padded with zeros."""
        decoder = self.decoder
        assert decoder is not None
        itemsize = self.arithmetic.a_element.itemsize
        get_a_address = self._make_a_addressing(e, tile, WORD(1))

        def accumulate_group(k: Value, decode: DecodeGroup, accumulators: list[Value]) -> list[Value]:
            a_offset = e.mul(k, WORD(itemsize))

            def load_a(step: int, i: int, _: Value, term: int) -> Value:
                address = e.offset_address(get_a_address(i, a_offset), step, itemsize)
                return self.arithmetic.broadcast_a_term(e, address, self.lane_count, term)

            for step in range(decoder.k_pack):
                load_b = partial(lambda step, j, _: decode(j, step), step)
                accumulators = self._emit_k_step(e, tile, k, accumulators, partial(load_a, step), load_b)
            return accumulators

        columns = list(zip(panels, cols, strict=True))
        zeros = self.make_zero_accumulators(tile)
        return decoder.emit_k_loop(
            e, columns, self.lane_count, tile.params.k, tile.params.b.row_stride, zeros, accumulate_group
        )

    def _compute_tile_along_k(self, e: Emitter, tile: TileOperands) -> _TileResult:
        arithmetic, params, width = self.arithmetic, tile.params, tile.width
        k_per_vector = self.lane_count * arithmetic.k_pack
        a_addresses = self.get_row_addresses(e, tile, tile.a_address, params.a)
        b_addresses = [e.offset_address(tile.b_address, j, params.b.col_stride) for j in self._get_col_indices(e, tile)]

        def make_loaders(tail_mask: Value | None) -> tuple[_LoadA, _LoadB]:
            def load_vector(element: Element, base_address: Value, k: Value) -> Value:
                if tail_mask is None:
                    address = e.offset_address(base_address, k, k_per_vector * element.itemsize)
                    return element.load(e, address, k_per_vector)
                address = e.offset_address(base_address, e.sub(params.k, WORD(k_per_vector)), element.itemsize)
                if arithmetic.target.supports_mask(element.real.itemsize):  # only then may K be below k_per_vector
                    return element.load(e, address, k_per_vector, tail_mask)
                vector = element.load(e, address, k_per_vector)
                return e.select(tail_mask, vector, vector.type(None))

            return (
                lambda i, k, term: arithmetic.extract_a_term(
                    e, load_vector(arithmetic.a_element, a_addresses[i], k), term
                ),
                lambda j, k: self._convert_b(e, load_vector(self.b_element, b_addresses[j], k)),
            )

        iteration_count, tail_length = e.udiv(params.k, WORD(k_per_vector)), e.urem(params.k, WORD(k_per_vector))
        accumulators = self._emit_k_loop(e, tile, iteration_count, *make_loaders(None))
        # The tail vector ends at K. The mask zeroes the lanes that the main loop has already accumulated.
        tail_loaders = make_loaders(arithmetic.a_element.make_mask(e, tail_length, k_per_vector, from_end=True))
        accumulators = e.emit_loop(
            e.smin(tail_length, 1), accumulators, lambda k, state: self._emit_k_step(e, tile, k, state, *tail_loaders)
        )
        outputs = self._combine_terms(e, accumulators)
        vectors = [self._reduce_lanes(e, outputs[i : i + width]) for i in range(0, len(outputs), width)]
        return _TileResult(vectors, [WORD(0)], tile.col_count if width > 1 else None)

    def _compute_tile_along_batch(self, e: Emitter, tile: TileOperands) -> _TileResult:
        arithmetic = self.arithmetic
        params = tile.params
        mask = self._make_load_mask(e, tile.matrix_count)
        get_a_address = self._make_a_addressing(e, tile, params.a.col_stride)
        col_indices = self._get_col_indices(e, tile)
        b_addresses = [e.offset_address(tile.b_address, j, params.b.col_stride) for j in col_indices]

        def load_a(i: int, k: Value, term: int) -> Value:
            a = arithmetic.a_element.load(e, get_a_address(i, k), self.lane_count, mask)
            return arithmetic.extract_a_term(e, a, term)

        def load_b(j: int, k: Value) -> Value:
            return self._load_b(e, e.offset_address(b_addresses[j], k, params.b.row_stride), mask)

        vectors = self._combine_terms(e, self._emit_k_loop(e, tile, params.k, load_a, load_b))
        return _TileResult(vectors, [e.mul(j, params.acc.col_stride) for j in col_indices], tile.matrix_count)

    def get_row_addresses(self, e: Emitter, tile: TileOperands, address: Value, view: StructProxy) -> list[Value]:
        address = address if self.is_specialized else e.make_opaque(address)
        return [e.offset_address(address, i, view.row_stride) for i in tile.row_indices]

    def _get_acc_addresses(self, e: Emitter, tile: TileOperands, offsets: list[Value]) -> list[Value]:
        row_addresses = self.get_row_addresses(e, tile, tile.acc_address, tile.params.acc)
        return [e.add(row_address, offset) for row_address in row_addresses for offset in offsets]

    def _get_col_indices(self, e: Emitter, tile: TileOperands) -> list[Value]:
        """Return the tile's column indices, clamped to the last valid column."""
        return [e.smin(j, e.sub(as_word(tile.col_count), WORD(1))) for j in range(tile.width)]

    def _make_a_addressing(self, e: Emitter, tile: TileOperands, k_stride: Value) -> Callable[[int, Value], Value]:
        """Return a function from (tile row, K iteration) to an address in A. It emits each address once."""

        @cache
        def get_row_addresses(k: Value) -> list[Value]:
            return self.get_row_addresses(e, tile, e.offset_address(tile.a_address, k, k_stride), tile.params.a)

        return lambda i, k: get_row_addresses(k)[i]

    def _make_load_mask(self, e: Emitter, active_count: WordLike) -> Value | None:
        """Return a mask with one entry per `k_pack` elements of B.

        Return None if the target has no such masked load. The planner must then ensure that whole vectors are readable.
        """
        if not self.arithmetic.target.supports_mask(self.b_element.real.itemsize * self.arithmetic.k_pack):
            return None
        return self.b_element.make_mask(e, active_count, self.lane_count, from_end=self.vector_axis == VectorAxis.N)

    def _load_b(self, e: Emitter, address: Value, mask: Value | None) -> Value:
        element_count = self.lane_count * self.arithmetic.k_pack
        if mask is not None and mask.type.count < element_count:  # load each K group as one integer lane
            k_group = Element("i", self.b_element.itemsize * self.arithmetic.k_pack)
            b = e.bitcast_lanes(k_group.load(e, address, self.lane_count, mask), self.b_element.lane_type)
        else:
            b = self.b_element.load(e, address, element_count, mask)
        return self._convert_b(e, b)

    def _convert_b(self, e: Emitter, b: Value) -> Value:
        if self.b_element == self.arithmetic.b_element:
            return b
        return convert_vector(e, self.arithmetic.target, b, self.b_element, self.arithmetic.b_element)

    def _emit_k_loop(
        self, e: Emitter, tile: TileOperands, iteration_count: Value, load_a: _LoadA, load_b: _LoadB
    ) -> list[Value]:
        """Return the accumulators after the K loop, flattened from the shape (row, width, term)."""
        return e.emit_loop(
            iteration_count,
            self.make_zero_accumulators(tile),
            lambda k, state: self._emit_k_step(e, tile, k, state, load_a, load_b),
            self.unroll_count,
        )

    def make_zero_accumulators(self, tile: TileOperands) -> list[Value]:
        acc_element = self.arithmetic.acc_element
        zero = ir.VectorType(acc_element.lane_type, self.lane_count * acc_element.component_count)(None)
        return [zero] * (len(tile.row_indices) * tile.width * self.arithmetic.accumulators_per_output)

    def _emit_k_step(
        self, e: Emitter, tile: TileOperands, k: Value, accumulators: list[Value], load_a: _LoadA, load_b: _LoadB
    ) -> list[Value]:
        """Emit one iteration of the K loop.

        The operand with fewer vectors stays in registers, while those of the other are loaded one at a time.
        """
        row_count = len(tile.row_indices)
        term_count = self.arithmetic.accumulators_per_output
        accumulators = list(accumulators)
        get_a = cache(lambda i, term: load_a(i, k, term))
        get_b = cache(lambda j: load_b(j, k))
        schedule = [(i, term, j) for i in range(row_count) for term in range(term_count) for j in range(tile.width)]
        if tile.width > row_count * term_count:
            schedule.sort(key=lambda indices: indices[2])
        for i, term, j in schedule:
            index = (i * tile.width + j) * term_count + term
            b = get_b(j)
            accumulators[index] = self.arithmetic.multiply_add(e, accumulators[index], get_a(i, term), b, term)
        return accumulators

    def _combine_terms(self, e: Emitter, accumulators: list[Value]) -> list[Value]:
        term_count = self.arithmetic.accumulators_per_output
        starts = range(0, len(accumulators), term_count)
        return [self.arithmetic.combine_terms(e, *accumulators[i : i + term_count]) for i in starts]

    def _reduce_lanes(self, e: Emitter, vectors: list[Value]) -> Value:
        """Return a vector whose element i is the horizontal sum of `vectors[i]`.

        The reduction tree does not depend on `len(vectors)`, so neither does the rounding.
        """
        acc_element = self.arithmetic.acc_element
        segment_length = self.lane_count
        vectors = vectors + vectors[-1:] * ((1 << (len(vectors) - 1).bit_length()) - len(vectors))  # to a power of two
        while segment_length > 1:
            segment_length //= 2
            pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
            element_count = vectors[0].type.count // acc_element.component_count * len(pairs[0])
            halves = [[i for i in range(element_count) if i // segment_length % 2 == half] for half in (0, 1)]
            vectors = [
                self.arithmetic.add(e, *(acc_element.shuffle(e, half, *pair) for half in halves)) for pair in pairs
            ]
        return e.concat_vectors(vectors)

    def _store_tile(self, e: Emitter, tile: TileOperands, result: _TileResult) -> None:
        acc_element = self.arithmetic.acc_element
        active_count = result.active_count
        from_end = self.vector_axis == VectorAxis.N
        component_count = acc_element.component_count
        addresses = self._get_acc_addresses(e, tile, result.offsets)
        element_count = result.vectors[0].type.count // component_count
        mask = None if active_count is None else acc_element.make_mask(e, active_count, element_count, from_end)

        def add_from_memory(sources: list[Value], vectors: list[Value]) -> list[Value]:
            loaded = [acc_element.load(e, address, element_count, mask) for address in sources]
            return [self.arithmetic.add(e, *pair) for pair in zip(loaded, vectors, strict=True)]

        def apply_epilogue(_: Value, vectors: list[Value]) -> list[Value]:
            if self.fuses_addend:
                rows = self.get_row_addresses(e, tile, tile.addend_address, tile.params.addend)
                vectors = add_from_memory([e.add(row, offset) for row in rows for offset in result.offsets], vectors)
            activation = "relu" if self.fuses_relu else None
            return [emit_activation(e, self.arithmetic.target, activation, vector) for vector in vectors]

        # All loads precede all stores, because clamped rows and an overlapping tail vector share addresses.
        vectors = e.emit_loop(
            e.smin(tile.params.accumulate, 1), result.vectors, lambda _, x: add_from_memory(addresses, x)
        )
        if self.fuses_addend or self.fuses_relu:
            vectors = e.emit_loop(e.smin(tile.params.applies_epilogue, 1), vectors, apply_epilogue)
        stores = list(zip(addresses, vectors, strict=True))
        if active_count is None or self.arithmetic.target.supports_mask(1):
            for address, vector in stores:
                e.store_vector(address, vector, mask)
        elif isinstance(active_count, int):
            e.store_partial(stores, active_count * component_count, from_end)
        else:
            e.store_partial(stores, e.mul(active_count, WORD(component_count)), from_end)
