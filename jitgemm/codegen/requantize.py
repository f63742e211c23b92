"""The epilogue of a quantized matmul: zero-point correction, scaling, bias, activation and rounding.

The microkernel computes only Σab. With the zero points za and zb,

    Σ(a - za)(b - zb) = Σab - zb·Σa - za·(Σb - K·zb)

Each int32 accumulator is replaced in place by a 32-bit result. A later copy narrows it to an 8-bit type.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from jitgemm.codegen.activation import emit_activation
from jitgemm.codegen.element import FLOAT32, INT32, Element, convert_vector
from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.jit.builder import I32, StructProxy, Value, WordLike
from jitgemm.jit.structs import WORD
from jitgemm.targets import CpuTarget

# The per-column terms, 4 bytes each. For every `lane_count` columns, the table holds one vector of each term.
COLUMN_TERM_COUNT = 4
_B_ZERO_POINT, _B_SUM, _SCALE, _BIAS = range(COLUMN_TERM_COUNT)


@dataclass(frozen=True)
class RequantizeEpilogue:
    """Emits the quantized epilogue for one combination of types."""

    target: CpuTarget
    a_element: Element  # the type of A's zero point
    b_element: Element  # the type of B's zero point
    a_shift: int  # what packing added to each element of A to change its signedness: 0, 128 or -128
    result_element: Element  # int32 (no scaling), float32 (no rounding), int8 or uint8
    has_bias: bool
    activation: str | None

    @property
    def lane_count(self) -> int:
        return self.target.vector_bytes // INT32.itemsize

    @property
    def _folds_y_scale(self) -> bool:
        """Whether the multiplier is a_scale·b_scale / y_scale, which rounds as ONNX Runtime does."""
        return self.result_element.itemsize == 1 and not self.has_bias and self.activation in (None, "relu")

    def apply(self, e: Emitter, params: StructProxy, table_address: Value) -> None:
        """Tabulate the per-column terms, then update the accumulators of `params` (a RequantizeParams) row by row.

        `table_address` is scratch memory for COLUMN_TERM_COUNT vectors per `lane_count` columns, rounded up.
        """
        params = params.copy_to_stack()
        lane_count = self.lane_count
        full_vector_count = e.udiv(params.col_count, WORD(lane_count))
        tail_length = e.urem(params.col_count, WORD(lane_count))
        # If no parameter varies by row, the table also includes A's zero point and scale.
        row_strides = e.or_(e.or_(params.a_zero_point.row_stride, params.a_scale.row_stride), params.bias.row_stride)
        varies_by_row = e.compare(row_strides, "!=", 0)

        def fill_table(index: Value, _: list[Value]) -> list[Value]:
            col = e.mul(index, WORD(lane_count))
            active_count = e.smin(lane_count, e.sub(params.col_count, col))
            load_columns = partial(self._load_columns, e, col=col, active_count=active_count)
            b_zero_point = load_columns(params.b_zero_point, self.b_element)
            b_sum = load_columns(params.b_sums, INT32)
            terms = [b_zero_point, e.sub(b_sum, e.mul(b_zero_point, e.splat(e.trunc(params.k, I32), lane_count)))]
            if self.result_element != INT32:
                terms.append(load_columns(params.b_scale, FLOAT32))
            if self.has_bias:
                terms.append(load_columns(params.bias, FLOAT32))
            for term, pair in enumerate(zip(terms, self._apply_row_params(e, params, 0, terms), strict=True)):
                e.store_vector(self._get_term_address(e, table_address, index, term), e.select(varies_by_row, *pair))
            return []

        def update_row(has_row_params: bool, row: Value, _: list[Value]) -> list[Value]:
            row_address = e.offset_address(params.acc.address, row, params.acc.row_stride)
            a_sum = self._load_broadcast(e, params.a_sums, INT32, row)

            def update_vector(active_count: Value | None, index: Value, _: list[Value]) -> list[Value]:
                term_count = 2 if self.result_element == INT32 else 3 + self.has_bias
                terms = [
                    element.load(e, self._get_term_address(e, table_address, index, term), lane_count)
                    for term, element in enumerate((INT32, INT32, FLOAT32, FLOAT32)[:term_count])
                ]
                if has_row_params:
                    terms = self._apply_row_params(e, params, row, terms)
                    if self.has_bias:
                        col = e.mul(index, WORD(lane_count))
                        bias_count = active_count or WORD(lane_count)
                        terms[_BIAS] = self._load_columns(e, params.bias, FLOAT32, col, bias_count, row)
                address = e.offset_address(row_address, index, self.target.vector_bytes)
                mask = None if active_count is None else e.make_mask(active_count, lane_count)
                y = e.sub(INT32.load(e, address, lane_count, mask), terms[_B_SUM])
                y = self._scale_to_result(e, e.sub(y, e.mul(terms[_B_ZERO_POINT], a_sum)), terms, y_params)
                if active_count is None or self.target.supports_mask(1):
                    e.store_vector(address, y, mask)
                else:
                    e.store_partial([(address, y)], active_count)
                return []

            e.emit_loop(full_vector_count, [], partial(update_vector, None))
            return e.emit_loop(
                e.smin(tail_length, 1), [], lambda _, state: update_vector(tail_length, full_vector_count, state)
            )

        y_params = []  # y_scale and y_zero_point, which only an 8-bit result has
        if self.result_element.itemsize == 1:
            y_params.append(self._load_broadcast(e, params.y_scale, FLOAT32))
            y_params.append(self._load_broadcast(e, params.y_zero_point, self.result_element))
        e.emit_loop(e.add(full_vector_count, e.smin(tail_length, 1)), [], fill_table)
        with e.if_else(varies_by_row) as branches:
            for branch, has_row_params in zip(branches, (True, False), strict=True):
                with branch:
                    e.emit_loop(params.row_count, [], partial(update_row, has_row_params))

    def _get_term_address(self, e: Emitter, table_address: Value, vector_index: Value, term: int) -> Value:
        table_index = e.add(WORD(term), e.mul(vector_index, WORD(COLUMN_TERM_COUNT)))
        return e.offset_address(table_address, table_index, self.target.vector_bytes)

    def _apply_row_params(self, e: Emitter, params: StructProxy, row: WordLike, terms: list[Value]) -> list[Value]:
        """Return the column terms multiplied by A's zero point and scale for `row`."""
        a_zero_point = self._load_broadcast(e, params.a_zero_point, self.a_element, row)
        terms = list(terms)
        terms[_B_SUM] = e.mul(e.add(a_zero_point, splat_constant(a_zero_point, self.a_shift)), terms[_B_SUM])
        if self.result_element != INT32:
            terms[_SCALE] = e.fmul(self._load_broadcast(e, params.a_scale, FLOAT32, row), terms[_SCALE])
        if self._folds_y_scale:
            terms[_SCALE] = e.fdiv(terms[_SCALE], self._load_broadcast(e, params.y_scale, FLOAT32))
        return terms

    def _widen_integers(self, e: Emitter, value: Value, element: Element) -> Value:
        return convert_vector(e, self.target, value, element, INT32) if element.is_integer else value

    def _load_broadcast(self, e: Emitter, view: StructProxy, element: Element, row: WordLike = 0) -> Value:
        """Return the first element of `row` in every 32-bit lane."""
        value = element.load(e, e.offset_address(view.address, row, view.row_stride), 1)
        return e.shuffle([0] * self.lane_count, self._widen_integers(e, value, element))

    def _load_columns(
        self, e: Emitter, view: StructProxy, element: Element, col: Value, active_count: Value, row: WordLike = 0
    ) -> Value:
        """Load `active_count` columns from `col` on into 32-bit lanes. The columns are contiguous or broadcast."""

        def load_contiguous() -> Value:
            address = e.offset_address(e.offset_address(view.address, row, view.row_stride), col, view.col_stride)
            load = partial(element.load, e, address, self.lane_count)
            is_full_vector = e.compare(active_count, "==", self.lane_count)
            value = e.emit_conditional(is_full_vector, load, lambda: load(e.make_mask(active_count, self.lane_count)))
            return self._widen_integers(e, value, element)

        is_broadcast = e.compare(view.col_stride, "==", 0)
        return e.emit_conditional(is_broadcast, lambda: self._load_broadcast(e, view, element, row), load_contiguous)

    def _scale_to_result(self, e: Emitter, y: Value, terms: list[Value], y_params: list[Value]) -> Value:
        """Apply the scale, bias, activation and rounding to the zero-point-corrected int32 vector `y`."""
        if self.result_element == INT32:
            return y
        y = e.fmul(e.sitofp(y, terms[_SCALE].type), terms[_SCALE])
        if self._folds_y_scale and self.activation:  # ReLU must see the value without the sign of y_scale
            sign = e.call_vector_intrinsic("copysign", splat_constant(y, 1.0), y_params[0])
            y = e.fmul(emit_activation(e, self.target, self.activation, e.fmul(y, sign)), sign)
        else:
            y = emit_activation(e, self.target, self.activation, e.fadd(y, terms[_BIAS]) if self.has_bias else y)
        if self.result_element == FLOAT32:
            return y
        y_scale, y_zero_point = y_params
        return self._round_and_saturate(e, y if self._folds_y_scale else e.fdiv(y, y_scale), y_zero_point)

    def _round_and_saturate(self, e: Emitter, y: Value, zero_point: Value) -> Value:
        """Return rint(y) + zero_point, clamped to the 8-bit result type. NaN gives the minimum value."""
        min_value = -128 if self.result_element.kind == "i" else 0
        for predicate, limit in ((">", min_value), ("<", min_value + 255)):
            bound = e.sitofp(e.sub(splat_constant(zero_point, limit), zero_point), y.type)
            y = e.select(e.fcmp_ordered(predicate, y, bound), y, bound)
        # Adding 1.5·2²³ (bit pattern 0x4B400000) rounds to nearest even and leaves the integer in the low bits.
        bits = e.bitcast_lanes(e.fadd(y, splat_constant(y, 1.5 * 2**23)), I32)
        return e.add(bits, e.sub(zero_point, splat_constant(zero_point, 0x4B400000)))
