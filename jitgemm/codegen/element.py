"""Element types: how a vector of each is loaded, masked and converted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeAlias, cast

import numpy as np
from llvmlite import ir

from jitgemm.codegen import half
from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.jit.builder import Value, WordLike, as_word
from jitgemm.targets import CpuTarget

# NumPy's kind codes for bool, signed, unsigned, float and complex, then "h" for float16 and "B" for bfloat16.
ElementKind: TypeAlias = Literal["b", "i", "u", "f", "c", "h", "B"]


@dataclass(frozen=True)
class Element:
    """A dtype in generated code. A 16-bit float occupies an i16 lane, and a complex number two adjacent lanes."""

    kind: ElementKind
    itemsize: int  # bytes
    is_swapped: bool = False  # stored in non-native byte order
    is_conjugated: bool = False  # as the source of a conversion: negate the imaginary parts

    @classmethod
    def from_dtype(cls, dtype: np.dtype) -> Element:
        kind = {"float16": "h", "bfloat16": "B"}.get(dtype.type.__name__, dtype.kind)
        return cls(cast(ElementKind, kind), dtype.itemsize, not dtype.isnative)

    @property
    def component_count(self) -> int:
        """Lanes per element."""
        return 2 if self.kind == "c" else 1

    @property
    def real(self) -> Element:
        """The type of one component."""
        return Element("f", self.itemsize // 2) if self.kind == "c" else self

    @property
    def plain(self) -> Element:
        """This type in native byte order, without conjugation."""
        return Element(self.kind, self.itemsize)

    @property
    def lane_type(self) -> ir.Type:
        if self.kind in "fc":
            return ir.FloatType() if self.real.itemsize == 4 else ir.DoubleType()
        return ir.IntType(8 * self.itemsize)

    @property
    def is_half(self) -> bool:
        """Whether this is float16 or bfloat16."""
        return self.kind in "hB"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    def make_mask(self, e: Emitter, active_count: WordLike, element_count: int, from_end: bool = False) -> Value:
        """Return a lane mask of the first (if `from_end`, the last) `active_count` of `element_count` elements."""
        active_lane_count = e.mul(as_word(active_count), as_word(self.component_count))
        return e.make_mask(active_lane_count, element_count * self.component_count, from_end)

    def load(self, e: Emitter, address: Value, element_count: int, mask: Value | None = None) -> Value:
        """Load contiguous elements as a vector, without conversion or byte swapping."""
        return e.load_vector(address, ir.VectorType(self.lane_type, element_count * self.component_count), mask)

    def shuffle(self, e: Emitter, indices: Sequence[int], first: Value, second: Value | None = None) -> Value:
        """Like `Emitter.shuffle`, but `indices` count elements, not lanes."""
        components = range(self.component_count)
        return e.shuffle([i * len(components) + component for i in indices for component in components], first, second)


FLOAT32, FLOAT64 = Element("f", 4), Element("f", 8)
INT8, INT16, INT32, INT64 = Element("i", 1), Element("i", 2), Element("i", 4), Element("i", 8)
UINT8 = Element("u", 1)


def convert_vector(e: Emitter, target: CpuTarget, value: Value, *cast_chain: Element) -> Value:
    """Cast `value`, of type `cast_chain[0]`, to each following type in turn, as `ndarray.astype` does."""
    for source, result in pairwise(cast_chain):
        if source.is_swapped:
            value = _swap_bytes(e, value, source)
        if source.is_conjugated:
            lane_count = value.type.count
            value = e.shuffle([i + i % 2 * lane_count for i in range(lane_count)], value, e.fneg(value))
        value = _cast_vector(e, target, value, source.plain, result.plain)
        if result.is_swapped:
            value = _swap_bytes(e, value, result)
    return value


def _swap_bytes(e: Emitter, value: Value, element: Element) -> Value:
    bits = e.bitcast_lanes(value, ir.IntType(8 * element.real.itemsize))
    return e.bitcast_lanes(e.call_vector_intrinsic("bswap", bits), element.lane_type)


def _cast_vector(e: Emitter, target: CpuTarget, value: Value, source: Element, result: Element) -> Value:
    """Cast between native-endian types. Float to integer and complex to real are not supported."""
    lane_count = value.type.count
    result_type = ir.VectorType(result.lane_type, lane_count)
    if "b" in (source.kind, result.kind):  # every nonzero byte is true
        is_true = e.icmp_unsigned("!=", value, splat_constant(value, 0))
        return _cast_vector(e, target, e.zext(is_true, value.type), UINT8, UINT8 if result.kind == "b" else result)
    if source == result:
        return value
    if source.is_half:
        single = half.widen_float16(e, target, value) if source.kind == "h" else half.widen_bfloat16(e, value)
        return _cast_vector(e, target, single, FLOAT32, result)
    if result.is_half:
        single = half.round_to_odd(e, value) if source == FLOAT64 else _cast_vector(e, target, value, source, FLOAT32)
        narrow = half.narrow_to_float16 if result.kind == "h" else half.narrow_to_bfloat16
        return narrow(e, target, single)
    if result.kind == "c" and source.kind != "c":
        real = _cast_vector(e, target, value, source, result.real)
        return e.shuffle([lane for i in range(lane_count) for lane in (i, lane_count)], real, splat_constant(real, 0))
    if not source.is_integer:
        return e.fpext(value, result_type) if result.itemsize > source.itemsize else e.fptrunc(value, result_type)
    if not result.is_integer:
        return e.sitofp(value, result_type) if source.kind == "i" else e.uitofp(value, result_type)
    if result.itemsize <= source.itemsize:
        return value if result.itemsize == source.itemsize else e.trunc(value, result_type)
    return e.sext(value, result_type) if source.kind == "i" else e.zext(value, result_type)
