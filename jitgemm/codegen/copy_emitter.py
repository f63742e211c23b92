"""Vector code for copies with conversion: contiguous, broadcast, strided, transposed and interleaved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from jitgemm.codegen.element import Element, convert_vector
from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.jit.builder import StructProxy, Value
from jitgemm.jit.structs import WORD
from jitgemm.targets import CpuTarget

SUBTILE_SIZE = 4  # transposes are composed of square subtiles of this size; also the number of loads in a gather
K_GROUP_BYTES = 4  # a K group is the `k_pack` consecutive K elements in one lane of a dot-product instruction


@dataclass(frozen=True)
class CopyEmitter:
    """Emits copies that cast each element through `cast_chain`.

    In the methods, `source` and `target` are addresses, strides are in bytes, and `params` is a CopyParams.
    """

    target: CpuTarget
    cast_chain: tuple[Element, ...]  # the source type, any intermediate types, and the target type
    flips_sign_bit: bool = False  # for bytes: maps int8 x to uint8 x + 128, and uint8 x to int8 x - 128

    @property
    def source_element(self) -> Element:
        return self.cast_chain[0]

    @property
    def target_element(self) -> Element:
        return self.cast_chain[-1]

    @property
    def lane_count(self) -> int:
        """Elements per vector register, for the widest type of `cast_chain`."""
        return self.target.vector_bytes // max(element.itemsize for element in self.cast_chain)

    @property
    def transpose_length(self) -> int:
        """The longer dimension of a transposed tile, in elements. The shorter one is SUBTILE_SIZE."""
        return max(SUBTILE_SIZE, min(self.lane_count, 16))

    @property
    def k_pack(self) -> int:
        """Target elements per K group."""
        return K_GROUP_BYTES // self.target_element.itemsize

    @property
    def k_groups_per_vector(self) -> int:
        return self.target.vector_bytes // K_GROUP_BYTES

    def _convert(self, e: Emitter, value: Value) -> Value:
        value = convert_vector(e, self.target, value, *self.cast_chain)
        return e.xor(value, splat_constant(value, -128)) if self.flips_sign_bit else value

    def _gather_chunks(self, e: Emitter, source: Value, stride: Value, chunk_count: int, chunk_length: int) -> Value:
        """Concatenate `chunk_count` chunks of `chunk_length` contiguous source elements, `stride` bytes apart."""
        element = self.source_element
        chunk = Element("i", self.source_element.itemsize * chunk_length)
        if chunk.itemsize <= 8 and chunk_length > 1:  # LLVM can insert an integer from memory, but not a short vector
            chunks = [chunk.load(e, e.offset_address(source, i, stride), 1) for i in range(chunk_count)]
            return e.bitcast_lanes(e.concat_vectors(chunks), element.lane_type)
        chunks = [element.load(e, e.offset_address(source, i, stride), chunk_length) for i in range(chunk_count)]
        return e.concat_vectors(chunks)

    def copy_element(self, e: Emitter, source: Value, target: Value) -> None:
        e.store_vector(target, self._convert(e, self.source_element.load(e, source, 1)))

    # Each of these copies one matrix to a target with contiguous rows.

    def copy_contiguous(self, e: Emitter, params: StructProxy, source: Value, target: Value) -> None:
        """Copy contiguous source rows with the longest vectors that fit. Requires col_count >= 2."""

        def copy_with_length(length: int) -> None:
            self._copy_rows(
                e, params, source, target, length, lambda address: self.source_element.load(e, address, length)
            )

        # A narrowing conversion packs up to four source vectors into one target vector.
        target_lane_count = self.target.vector_bytes // self.target_element.itemsize
        max_length = max(self.lane_count, min(4 * self.lane_count, target_lane_count))
        e.switch_on_power_of_two(params.col_count, max_length, 2, copy_with_length)

    def copy_broadcast(self, e: Emitter, params: StructProxy, source: Value, target: Value) -> None:
        """Copy a source whose column stride is 0. Requires col_count >= lane_count."""

        def load_chunk(address: Value) -> Value:
            return self.source_element.shuffle(e, [0] * self.lane_count, self.source_element.load(e, address, 1))

        self._copy_rows(e, params, source, target, self.lane_count, load_chunk)

    def copy_stride_2(self, e: Emitter, params: StructProxy, source: Value, target: Value) -> None:
        """Copy a source whose column stride is 2 elements. Requires col_count >= lane_count."""
        self._copy_small_stride(2, e, params, source, target)

    def copy_stride_3(self, e: Emitter, params: StructProxy, source: Value, target: Value) -> None:
        """Copy a source whose column stride is 3 elements. Requires col_count >= lane_count."""
        self._copy_small_stride(3, e, params, source, target)

    def copy_gathered(self, e: Emitter, params: StructProxy, source: Value, target: Value) -> None:
        """Copy a source with any column stride. Requires col_count >= SUBTILE_SIZE."""
        col_stride = params.source.col_stride

        def load_chunk(address: Value) -> Value:
            return self._gather_chunks(e, address, col_stride, SUBTILE_SIZE, 1)

        self._copy_rows(e, params, source, target, SUBTILE_SIZE, load_chunk)

    def _copy_small_stride(
        self, element_stride: int, e: Emitter, params: StructProxy, source: Value, target: Value
    ) -> None:
        """Load `element_stride` contiguous vectors per chunk, and shuffle out every `element_stride`-th element."""
        element, lane_count = self.source_element, self.lane_count
        # The last load starts `overlap` elements early, so that it reads nothing after the chunk's last element.
        overlap = element_stride - 1
        last_start = overlap * lane_count
        load_starts = [*range(0, last_start, lane_count), last_start - overlap]
        shuffle_mask = [i + overlap * (i >= last_start) for i in range(0, element_stride * lane_count, element_stride)]

        def load_chunk(address: Value) -> Value:
            vectors = [element.load(e, e.offset_address(address, i, element.itemsize), lane_count) for i in load_starts]
            return element.shuffle(e, shuffle_mask, e.concat_vectors(vectors + vectors[-1:] * (element_stride - 2)))

        self._copy_rows(e, params, source, target, lane_count, load_chunk)

    def _copy_rows(
        self,
        e: Emitter,
        params: StructProxy,
        source: Value,
        target: Value,
        chunk_length: int,
        load_chunk: Callable[[Value], Value],
    ) -> None:
        """Copy each row in chunks of `chunk_length <= col_count` elements. The last may overlap its predecessor."""
        row_stride, col_stride = params.source.row_stride, params.source.col_stride
        target_row_stride, target_itemsize = params.target.row_stride, self.target_element.itemsize
        last_start = e.sub(params.col_count, WORD(chunk_length))

        def copy_row(i: Value, _: list[Value]) -> list[Value]:
            def copy_chunk(j: Value) -> list[Value]:
                source_address = e.offset_address(e.offset_address(source, i, row_stride), j, col_stride)
                value = self._convert(e, load_chunk(source_address))
                e.store_vector(
                    e.offset_address(e.offset_address(target, i, target_row_stride), j, target_itemsize), value
                )
                return []

            chunk_count = e.udiv(e.add(last_start, WORD(chunk_length - 1)), WORD(chunk_length))
            e.emit_loop(chunk_count, [], lambda index, _: copy_chunk(e.mul(index, WORD(chunk_length))))
            return copy_chunk(last_start)

        e.emit_loop(params.row_count, [], copy_row)

    # Each of these copies one tile from contiguous source columns to contiguous target rows.

    def transpose_wide(self, e: Emitter, source: Value, col_stride: Value, target: Value, row_stride: Value) -> None:
        """Copy SUBTILE_SIZE rows by `transpose_length` columns."""
        self._transpose_columns(e, source, col_stride, target, row_stride, self.transpose_length)

    def transpose_square(self, e: Emitter, source: Value, col_stride: Value, target: Value, row_stride: Value) -> None:
        """Copy SUBTILE_SIZE rows by SUBTILE_SIZE columns."""
        self._transpose_columns(e, source, col_stride, target, row_stride, SUBTILE_SIZE)

    def transpose_tall(self, e: Emitter, source: Value, col_stride: Value, target: Value, row_stride: Value) -> None:
        """Copy `transpose_length` rows by SUBTILE_SIZE columns."""
        row_count, element = self.transpose_length, self.target_element
        columns = [
            self._convert(e, self.source_element.load(e, e.offset_address(source, j, col_stride), row_count))
            for j in range(SUBTILE_SIZE)
        ]
        vectors = _transpose_subtiles(e, element, columns)
        for i in range(row_count):
            start = i - i % SUBTILE_SIZE
            address = e.offset_address(target, i, row_stride)
            e.store_vector(address, element.shuffle(e, range(start, start + SUBTILE_SIZE), vectors[i % SUBTILE_SIZE]))

    def _transpose_columns(
        self, e: Emitter, source: Value, col_stride: Value, target: Value, row_stride: Value, col_count: int
    ) -> None:
        subtile_stride = e.mul(col_stride, WORD(SUBTILE_SIZE))
        subtile_count = col_count // SUBTILE_SIZE
        vectors = [
            self._gather_chunks(e, e.offset_address(source, j, col_stride), subtile_stride, subtile_count, SUBTILE_SIZE)
            for j in range(SUBTILE_SIZE)
        ]
        for i, row in enumerate(_transpose_subtiles(e, self.source_element, vectors)):
            e.store_vector(e.offset_address(target, i, row_stride), self._convert(e, row))

    # Each of these stores one vector of K groups, one group per source column.

    def interleave_rows(self, e: Emitter, source: Value, row_stride: Value, target: Value, row_count: Value) -> None:
        """Interleave `k_groups_per_vector` columns of 1 to `k_pack` contiguous rows. Missing rows are zero."""
        rows = []
        for k in range(self.k_pack):
            address = e.offset_address(source, e.smin(k, e.sub(row_count, WORD(1))), row_stride)
            row = self._convert(e, self.source_element.load(e, address, self.k_groups_per_vector))
            rows.append(e.select(e.compare(row_count, ">", k), row, row.type(None)) if k else row)
        e.store_vector(target, _interleave_vectors(e, rows))

    def interleave_rows_masked(
        self, e: Emitter, source: Value, row_stride: Value, target: Value, col_count: Value, row_count: Value
    ) -> None:
        """Like `interleave_rows`, but read only `col_count` columns. A whole vector is still stored."""
        element, lane_count = self.source_element, self.k_groups_per_vector
        rows = []
        for k in range(self.k_pack):
            active_count = e.select(e.compare(row_count, ">", k), col_count, WORD(0))
            address = e.offset_address(source, k, row_stride)
            rows.append(
                self._convert(e, element.load(e, address, lane_count, element.make_mask(e, active_count, lane_count)))
            )
        e.store_vector(target, _interleave_vectors(e, rows))

    def gather_k_groups(self, e: Emitter, source: Value, col_stride: Value, target: Value) -> None:
        """Copy one K group from each of SUBTILE_SIZE columns that are contiguous along K."""
        e.store_vector(target, self._convert(e, self._gather_chunks(e, source, col_stride, SUBTILE_SIZE, self.k_pack)))


def _interleave_vectors(e: Emitter, vectors: list[Value]) -> Value:
    lane_count = vectors[0].type.count
    indices = [k * lane_count + j for j in range(lane_count) for k in range(len(vectors))]
    return e.shuffle(indices, e.concat_vectors(vectors))


def _transpose_subtiles(e: Emitter, element: Element, vectors: list[Value]) -> list[Value]:
    """Treat four vectors as the rows of a matrix, and transpose each of its 4 x 4 subtiles."""
    element_count = vectors[0].type.count // element.component_count

    def shuffle_subtiles(first: Value, second: Value, *pattern: int) -> Value:
        """Apply `pattern` in every subtile. Its indices 0 to 3 select from `first`, and 4 to 7 from `second`."""
        starts = range(0, element_count, SUBTILE_SIZE)
        indices = [start + i % SUBTILE_SIZE + i // SUBTILE_SIZE * element_count for start in starts for i in pattern]
        return element.shuffle(e, indices, first, second)

    low_halves = [shuffle_subtiles(*pair, 0, 4, 1, 5) for pair in (vectors[:2], vectors[2:])]
    high_halves = [shuffle_subtiles(*pair, 2, 6, 3, 7) for pair in (vectors[:2], vectors[2:])]
    return [
        shuffle_subtiles(first, second, *pattern)
        for first, second in (low_halves, high_halves)
        for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
