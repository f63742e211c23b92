"""The multiply-accumulate step of each dtype on each CPU target. It is all that the microkernel knows of a dtype."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from jitgemm.codegen.element import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Element, convert_vector
from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.codegen.half import BFloatType
from jitgemm.jit.builder import I32, Value
from jitgemm.targets import CpuTarget, DotInstruction

# If |b| <= SMALL_B_LIMIT, the sum of two uint8 x int8 products fits in int16, so `pmaddubsw` does not saturate.
SMALL_B_LIMIT = 64


@dataclass(frozen=True)
class Arithmetic:
    """Products of `a_element` and `b_element`, accumulated in `acc_element`."""

    target: CpuTarget
    a_element: Element
    b_element: Element
    acc_element: Element
    k_pack: int = 1  # consecutive K elements per accumulator lane: 2 or 4 for a dot-product instruction

    @property
    def lane_count(self) -> int:
        """Accumulator elements per vector register. A complex element counts as one."""
        return self.target.vector_bytes // self.acc_element.itemsize

    @property
    def accumulators_per_output(self) -> int:
        """The number of terms of a product. Each has its own accumulator; `combine_terms` merges them at the end.

        A complex product is re(a)·b + i·im(a)·b. Without a 64-bit multiply, an int64 product is
        low(a)·low(b) + 2³²·(high(a)·low(b) + low(a)·high(b)).
        """
        return 2 if self.acc_element.component_count == 2 or self._splits_int64 else 1

    @property
    def is_fused(self) -> bool:
        """Whether a single instruction multiplies and accumulates."""
        if self.acc_element.kind in "fc":
            return self.target.has_fma
        return self.k_pack > 1 and self.target.quad_dot is not None

    @property
    def uses_pmaddubsw(self) -> bool:
        """Whether `pmaddubsw` and `pmaddwd` replace a four-way dot product. This requires |b| <= SMALL_B_LIMIT."""
        return self.k_pack == 4 and self.target.quad_dot is None

    @property
    def _splits_int64(self) -> bool:
        return self.acc_element == INT64 and not self.target.has_int64_multiply

    def extract_a_term(self, e: Emitter, a: Value, term: int) -> Value:
        """Return the rearrangement of the vector `a` that accumulator `term` multiplies by B."""
        if self._splits_int64 and term:  # swap the 32-bit halves
            return e.bitcast(e.shuffle([i ^ 1 for i in range(2 * a.type.count)], e.bitcast_lanes(a, I32)), a.type)
        if self.acc_element.component_count == 2:  # duplicate the real or the imaginary part
            return e.shuffle([i & ~1 | term for i in range(a.type.count)], a)
        return a

    def broadcast_a_term(self, e: Emitter, address: Value, lane_count: int, term: int) -> Value:
        """Broadcast the `k_pack` elements of A at `address` to every lane, and apply `extract_a_term`."""
        if self.acc_element.component_count == 2:
            real = self.a_element.real
            return e.shuffle([0] * 2 * lane_count, real.load(e, e.offset_address(address, term, real.itemsize), 1))
        a = e.shuffle(list(range(self.k_pack)) * lane_count, self.a_element.load(e, address, self.k_pack))
        return self.extract_a_term(e, a, term)

    def multiply_add(self, e: Emitter, acc: Value, a: Value, b: Value, term: int) -> Value:
        """Return `acc + a·b` for accumulator `term`, where `a` comes from `extract_a_term`."""
        if self.k_pack > 1:
            return self._emit_dot_product(e, acc, a, b)
        if self._splits_int64 and term:
            acc_halves, a_halves, b_halves = (e.bitcast_lanes(x, I32) for x in (acc, a, b))
            return e.bitcast(e.add(acc_halves, e.mul(a_halves, b_halves)), acc.type)
        if self._splits_int64:
            a, b = (e.and_(x, splat_constant(x, 2**32 - 1)) for x in (a, b))
        if self.acc_element.kind in "fc" and self.target.has_fma:
            return e.call_vector_intrinsic("fma", a, b, acc)
        multiply = e.mul if self.acc_element.is_integer else e.and_ if self.acc_element.kind == "b" else e.fmul
        return self.add(e, acc, multiply(a, b))

    def add(self, e: Emitter, lhs: Value, rhs: Value) -> Value:
        """Add two accumulator vectors. For bool, the sum is a logical or."""
        add = e.add if self.acc_element.is_integer else e.or_ if self.acc_element.kind == "b" else e.fadd
        return add(lhs, rhs)

    def add_in_place(self, e: Emitter, acc_address: Value, addend_address: Value) -> None:
        """Add the vector at `addend_address` to the vector at `acc_address`."""
        acc, addend = (self.acc_element.load(e, x, self.lane_count) for x in (acc_address, addend_address))
        e.store_vector(acc_address, self.add(e, acc, addend))

    def combine_terms(self, e: Emitter, *terms: Value) -> Value:
        """Merge the `accumulators_per_output` accumulators of one output vector."""
        if len(terms) == 1:
            return terms[0]
        first, second = terms
        if self._splits_int64:
            low_half = e.shl(second, splat_constant(second, 32))
            return e.add(first, e.add(low_half, e.and_(second, splat_constant(second, -(2**32)))))
        return e.fadd(first, multiply_by_i(e, second))

    def multiply_byte_pairs(self, e: Emitter, a: Value, b: Value) -> Value:
        """`pmaddubsw`: return the int16 sums of adjacent products of the unsigned `a` and the signed `b`."""
        return _emit_pmadd(e, "avx2.pmadd.ub.sw" if a.type.count == 32 else "avx512.pmaddubs.w.512", a, b)

    def add_pair_sums(self, e: Emitter, acc: Value, pairs: Value) -> Value:
        """Add two adjacent int16 lanes of `pairs` to each lane of `acc`."""
        return Arithmetic(self.target, INT16, INT16, INT32, 2).multiply_add(e, acc, pairs, splat_constant(pairs, 1), 0)

    def _emit_dot_product(self, e: Emitter, acc: Value, a: Value, b: Value) -> Value:
        target = self.target
        vector_bits = 32 * acc.type.count
        if self.uses_pmaddubsw and not target.is_emulated:
            return self.add_pair_sums(e, acc, self.multiply_byte_pairs(e, a, b))
        if self.a_element.is_half:
            instruction = target.bfloat16_dot
        else:
            instruction = target.pair_dot if self.k_pack == 2 else target.quad_dot
        if target.is_emulated or instruction is None:
            return self._emit_generic_dot_product(e, acc, a, b)
        if instruction is DotInstruction.DPBF16PS:
            operands = (e.bitcast(x, ir.VectorType(BFloatType(), x.type.count)) for x in (a, b))
            return e.call_external(f"llvm.x86.avx512bf16.dpbf16ps.{vector_bits}", acc.type, acc, *operands)
        if instruction is DotInstruction.PMADDWD:
            return e.add(acc, _emit_pmadd(e, "avx2.pmadd.wd" if vector_bits == 256 else "avx512.pmaddw.d.512", a, b))
        if instruction is DotInstruction.NEON_DOT:
            name = f"llvm.aarch64.neon.{'s' if self.b_element == INT8 else 'u'}dot.v4i32.v16i8"
            return e.call_external(name, acc.type, acc, a, b)
        # VNNI takes the unsigned operand first. Every LLVM version accepts the operands as 32-bit lanes.
        operands = (e.bitcast_lanes(x, I32) for x in ((b, a) if self.b_element == UINT8 else (a, b)))
        return e.call_external(f"llvm.x86.avx512.{instruction.value}.{vector_bits}", acc.type, acc, *operands)

    def _emit_generic_dot_product(self, e: Emitter, acc: Value, a: Value, b: Value) -> Value:
        a = convert_vector(e, self.target, a, self.a_element, self.acc_element)
        b = convert_vector(e, self.target, b, self.b_element, self.acc_element)
        products = e.fmul(a, b) if self.a_element.is_half else e.mul(a, b)
        # The highest K index is added first, to round as `dpbf16ps` does.
        addends = [e.shuffle(range(k, a.type.count, self.k_pack), products) for k in reversed(range(self.k_pack))]
        return reduce(lambda lhs, rhs: self.add(e, lhs, rhs), addends, acc)


def _emit_pmadd(e: Emitter, name: str, a: Value, b: Value) -> Value:
    """Call the x86 intrinsic `name`, which sums adjacent pairs of products into lanes of twice the width."""
    result_type = ir.VectorType(ir.IntType(2 * a.type.element.width), a.type.count // 2)
    return e.call_external(f"llvm.x86.{name}", result_type, a, b)


def multiply_by_i(e: Emitter, z: Value) -> Value:
    """Multiply a vector of interleaved (real, imaginary) lanes by the imaginary unit."""
    lane_count = z.type.count
    negated = e.fmul(z, splat_constant(z, -1.0))
    return e.shuffle([i - 1 if i % 2 else lane_count + i + 1 for i in range(lane_count)], z, negated)


def select_generic_arithmetic(target: CpuTarget, result_element: Element) -> Arithmetic:
    """Return the arithmetic with one product per lane.

    16-bit floats accumulate in float32. Integers accumulate as signed, because wraparound does not depend on the sign.
    """
    acc_element = FLOAT32 if result_element.is_half else result_element
    if result_element.is_integer:
        acc_element = Element("i", max(result_element.itemsize, 2))  # x86 has no 8-bit vector multiply
    return Arithmetic(target, acc_element, acc_element, acc_element)


def select_quantized_arithmetic(target: CpuTarget, b_element: Element, is_small_b: bool = False) -> Arithmetic:
    """Return an arithmetic for exact 8-bit products in int32. `is_small_b` asserts that |b| <= SMALL_B_LIMIT.

    The instruction and `b_element` determine the signedness of `a_element`, to which the caller must shift A.
    """
    if not target.quad_dot and not (is_small_b and target.pair_dot):
        return Arithmetic(target, INT16, INT16, INT32, 2)
    if target.quad_dot is DotInstruction.NEON_DOT:
        return Arithmetic(target, b_element, b_element, INT32, 4)
    return Arithmetic(target, UINT8 if b_element == INT8 else INT8, b_element, INT32, 4)


def select_fastest_arithmetic(
    target: CpuTarget, a_element: Element, b_element: Element, result_element: Element, is_small_b: bool
) -> Arithmetic:
    """Return a dot-product arithmetic if the target has one that is valid for these types, else the generic one."""
    is_integer, result_bytes = result_element.is_integer, result_element.itemsize
    if result_element.kind == "B" and target.bfloat16_dot:
        return Arithmetic(target, result_element, result_element, FLOAT32, 2)
    if is_integer and result_bytes == 1 and (target.quad_dot or is_small_b):
        # The low byte of a product does not depend on the signedness of the operands.
        return select_quantized_arithmetic(target, INT8, is_small_b)
    operands_fit_int16 = all(element.itemsize == 1 or element == INT16 for element in (a_element, b_element))
    if is_integer and target.pair_dot and (result_bytes <= 2 or (result_bytes == 4 and operands_fit_int16)):
        return Arithmetic(target, INT16, INT16, INT32, 2)
    return select_generic_arithmetic(target, result_element)
