"""Vector operations over the scalar IR builder. No memory access assumes alignment."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir

from jitgemm.jit.builder import I32, ScalarEmitter, Value, WordLike, as_word
from jitgemm.jit.structs import WORD


def splat_constant(prototype: Value, number: float) -> Value:
    """Return a constant vector of `prototype`'s type with `number` in every lane."""
    return ir.Constant(prototype.type, [number] * prototype.type.count)


def get_lane_bytes(lane_type: ir.Type) -> int:
    """Return the size of an integer, float or double type."""
    if isinstance(lane_type, ir.IntType):
        return lane_type.width // 8
    return 4 if lane_type == ir.FloatType() else 8


def _mangle_type(vector_type: ir.VectorType) -> str:
    """Return the suffix, such as "v8f32", that selects an overload of an LLVM intrinsic."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


class Emitter(ScalarEmitter):
    """An IR builder with vector loads, stores, masks and shuffles."""

    def call_vector_intrinsic(self, name: str, *args: Value) -> Value:
        """Call an elementwise LLVM intrinsic, such as `fma` or `fabs`, whose result has the type of `args[0]`."""
        return self.call_external(f"llvm.{name}.{_mangle_type(args[0].type)}", args[0].type, *args)

    def make_mask(self, active_lane_count: WordLike, lane_count: int, from_end: bool = False) -> Value:
        """Return a mask of the first (if `from_end`, the last) `active_lane_count` lanes, from 0 to `lane_count`."""
        index_type = ir.IntType(32 if lane_count <= 16 else 8)
        limit = self.splat(self.trunc(as_word(active_lane_count), index_type), lane_count)
        return self.icmp_unsigned("<", ir.Constant(limit.type, sorted(range(lane_count), reverse=from_end)), limit)

    def load_vector(self, address: Value, vector_type: ir.VectorType, mask: Value | None = None) -> Value:
        """Load a vector. Lanes that `mask` disables are zero, and their memory is not accessed."""
        if mask is None:
            return self.load_unaligned(address, vector_type)
        name = f"llvm.masked.load.{_mangle_type(vector_type)}.p0"
        pointer = self.inttoptr(address, vector_type.as_pointer())
        return self.call_external(name, vector_type, pointer, I32(1), mask, vector_type(None))

    def store_vector(self, address: Value, value: Value, mask: Value | None = None) -> None:
        """Store a vector. The memory of lanes that `mask` disables is not accessed."""
        if mask is None:
            self.store_unaligned(address, value)
        else:
            name = f"llvm.masked.store.{_mangle_type(value.type)}.p0"
            pointer = self.inttoptr(address, value.type.as_pointer())
            self.call_external(name, ir.VoidType(), value, pointer, I32(1), mask)

    def store_partial(
        self, stores: Sequence[tuple[Value, Value]], active_lane_count: WordLike, from_end: bool = False
    ) -> None:
        """Store the first (if `from_end`, the last) `active_lane_count >= 1` lanes of each (address, vector).

        Each vector takes up to two overlapping stores of a power-of-two length. Without AVX-512, masked stores are
        slower than that or do not exist.
        """
        vector_type = stores[0][1].type
        lane_count = vector_type.count
        lane_bytes = get_lane_bytes(vector_type.element)

        def store_chunks(chunk_length: int) -> None:
            if isinstance(active_lane_count, int):
                remainder = active_lane_count - chunk_length
            else:
                remainder = self.sub(active_lane_count, WORD(chunk_length))
            needs_two_stores = 1 < chunk_length < lane_count and remainder != 0
            for address, value in stores:
                for shift in (0, remainder) if needs_two_stores else (0,):
                    start = (
                        self.offset_address(WORD(lane_count - chunk_length), shift, -1) if from_end else as_word(shift)
                    )
                    chunk_address = self.offset_address(address, start, lane_bytes)
                    self.store_vector(chunk_address, self._extract_subvector(value, start, chunk_length))

        if isinstance(active_lane_count, int):
            store_chunks(1 << active_lane_count.bit_length() - 1)
        else:
            self.switch_on_power_of_two(active_lane_count, lane_count, 1, store_chunks)

    def _extract_subvector(self, value: Value, start: Value, lane_count: int) -> Value:
        """Extract lanes through a stack slot, which LLVM turns into a shuffle if `start` is constant."""
        with self.goto_entry_block():
            slot = self.alloca(value.type)
        self.store(value, slot)
        pointer = self.gep(self.bitcast(slot, value.type.element.as_pointer()), [start])
        return self.load(self.bitcast(pointer, ir.VectorType(value.type.element, lane_count).as_pointer()), align=1)

    def shuffle(self, indices: Sequence[int], first: Value, second: Value | None = None) -> Value:
        """Return the lanes at `indices` of the concatenation of `first` and `second` (by default, `first` again)."""
        second = first if second is None else second
        return self.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(indices)), list(indices)))

    def splat(self, scalar: Value, lane_count: int) -> Value:
        return self.shuffle([0] * lane_count, self.bitcast(scalar, ir.VectorType(scalar.type, 1)))

    def reduce_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Return the reduction of `vector` in every lane. The lane count must be a power of two."""
        lane_count = vector.type.count
        for level in reversed(range(lane_count.bit_length() - 1)):
            vector = combine(vector, self.shuffle([lane ^ 1 << level for lane in range(lane_count)], vector))
        return vector

    def concat_vectors(self, vectors: Sequence[Value]) -> Value:
        """Concatenate vectors of one type. `len(vectors)` must be a power of two."""
        if len(vectors) == 1:
            return vectors[0]
        middle = len(vectors) // 2
        first = self.concat_vectors(vectors[:middle])
        second = self.concat_vectors(vectors[middle:])
        return self.shuffle(range(2 * first.type.count), first, second)

    def bitcast_lanes(self, value: Value, lane_type: ir.Type) -> Value:
        """Reinterpret a vector's bytes as lanes of `lane_type`."""
        byte_count = value.type.count * get_lane_bytes(value.type.element)
        return self.bitcast(value, ir.VectorType(lane_type, byte_count // get_lane_bytes(lane_type)))
