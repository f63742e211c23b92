"""The epilogue of `gemm`: scaling, addition of C and activation, applied to the final accumulators."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jitgemm.codegen.activation import emit_activation
from jitgemm.codegen.arithmetic import Arithmetic, multiply_by_i
from jitgemm.codegen.element import FLOAT64, INT64, Element, convert_vector
from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.jit.builder import Value

# The layout of alpha and of beta. Integer arithmetic reads `integer`, the value modulo 2⁶⁴.
SCALAR_DTYPE = np.dtype([("real", "f8"), ("imag", "f8"), ("integer", "u8")])
_REAL_OFFSET, _IMAG_OFFSET, _INTEGER_OFFSET = 0, 8, 16


@dataclass(frozen=True)
class ScaleEpilogue:
    """Emits `acc = activation(alpha·acc + beta·c)` over contiguous accumulators."""

    arithmetic: Arithmetic  # the generic arithmetic of the accumulator type
    result_element: Element
    activation: str | None

    def apply(
        self, e: Emitter, acc_address: Value, c_address: Value, scalars_address: Value, vector_count: Value
    ) -> None:
        """Update `vector_count` whole vectors at `acc_address` in place.

        C has the type and layout of the accumulators; `c_address` is 0 if there is no C. `scalars_address` points to
        alpha and beta, as two items of SCALAR_DTYPE.
        """
        arithmetic = self.arithmetic
        vector_bytes = self.arithmetic.target.vector_bytes
        alpha, beta = (
            self._load_scalar(e, e.offset_address(scalars_address, i, SCALAR_DTYPE.itemsize)) for i in (0, 1)
        )

        def update_vector(index: Value, _: list[Value]) -> list[Value]:
            def load_scaled(base_address: Value, scalar: list[Value]) -> Value:
                address = e.offset_address(base_address, index, vector_bytes)
                return self._scale_vector(e, scalar, arithmetic.acc_element.load(e, address, arithmetic.lane_count))

            product = load_scaled(acc_address, alpha)
            y = e.emit_conditional(
                e.compare(c_address, "==", 0),
                lambda: product,
                lambda: arithmetic.add(e, product, load_scaled(c_address, beta)),
            )
            e.store_vector(e.offset_address(acc_address, index, vector_bytes), self._apply_activation(e, y))
            return []

        e.emit_loop(vector_count, [], update_vector)

    def _load_scalar(self, e: Emitter, address: Value) -> list[Value]:
        """Return one splat vector per component of the scalar."""
        acc_element, target = self.arithmetic.acc_element, self.arithmetic.target
        if acc_element.is_integer:
            stored = INT64
            offsets = [_INTEGER_OFFSET]
        else:
            stored = FLOAT64
            offsets = [_REAL_OFFSET, _IMAG_OFFSET][: acc_element.component_count]
        components = [
            convert_vector(e, target, stored.load(e, e.offset_address(address, offset), 1), stored, acc_element.real)
            for offset in offsets
        ]
        indices = [0] * self.arithmetic.lane_count * acc_element.component_count
        return [e.shuffle(indices, component) for component in components]

    def _scale_vector(self, e: Emitter, scalar: list[Value], x: Value) -> Value:
        if self.arithmetic.acc_element.is_integer:
            return e.mul(scalar[0], x)
        product = e.fmul(scalar[0], x)
        if len(scalar) == 1:
            return product
        # A real scalar skips the imaginary term, in which 0·inf would give NaN.
        is_real = e.fcmp_ordered("==", scalar[1], splat_constant(x, 0))
        return e.select(is_real, product, e.fadd(product, e.fmul(scalar[1], multiply_by_i(e, x))))

    def _apply_activation(self, e: Emitter, y: Value) -> Value:
        target, acc_element = self.arithmetic.target, self.arithmetic.acc_element
        if not acc_element.is_integer:
            return emit_activation(e, target, self.activation, y)
        if self.activation is None or self.result_element.kind == "u":
            return y
        # Integer ReLU tests the sign after wraparound to the result type.
        wrapped = convert_vector(e, target, y, acc_element, self.result_element, acc_element)
        return e.call_vector_intrinsic("smax", wrapped, splat_constant(y, 0))
