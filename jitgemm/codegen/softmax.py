"""The online softmax between the two products of attention, on one row of scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from llvmlite import ir

from jitgemm.codegen.activation import emit_exp_of_nonpositive
from jitgemm.codegen.element import FLOAT64, Element, convert_vector
from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.jit.builder import StructProxy, Value
from jitgemm.jit.structs import WORD, Struct
from jitgemm.targets import CpuTarget

STATISTICS_BYTES = 16  # per row: the running maximum and the running sum, 8 bytes apart


class SoftmaxParams(Struct):
    """Addresses are those of one row. Rows of scores, mask and output are padded to whole vectors."""

    scores: int  # replaced by exp(score - maximum)
    mask: int  # like the scores; a bool mask has been converted to 0 and 1
    output: int  # the sum of weighted values so far, which is rescaled to the new maximum
    statistics: int
    scale: int  # address of a float64
    visible_count: int  # of keys; may be 0
    key_count: int  # the weights of keys beyond the visible ones become 0
    value_size: int
    is_first_block: bool


@dataclass(frozen=True)
class Softmax:
    target: CpuTarget
    element: Element  # float32 or float64
    mask_kind: Literal["bool", "additive"] | None

    @property
    def lane_count(self) -> int:
        return self.target.vector_bytes // self.element.itemsize

    def update_row(self, e: Emitter, params: StructProxy) -> None:
        lane_count, scores, visible_count = self.lane_count, params.scores, params.visible_count
        zero = self._splat(0)
        lowest = self._splat(-math.inf)
        scale = convert_vector(e, self.target, FLOAT64.load(e, params.scale, 1), FLOAT64, self.element)
        scale = e.shuffle([0] * lane_count, scale)
        mask_offset = e.sub(params.mask, scores)
        full_count, tail_length = e.udiv(visible_count, WORD(lane_count)), e.urem(visible_count, WORD(lane_count))
        vector_count = e.add(full_count, e.smin(tail_length, 1))

        def get_address(index: Value) -> Value:
            return e.offset_address(scores, index, self.target.vector_bytes)

        def scale_and_mask(index: Value, maximum: Value, is_visible: Value | None) -> list[Value]:
            values = e.fmul(self._load(e, get_address(index)), scale)
            if self.mask_kind is not None:
                mask = self._load(e, e.add(get_address(index), mask_offset))
                is_bool = self.mask_kind == "bool"
                values = e.select(e.fcmp_ordered("!=", mask, zero), values, lowest) if is_bool else e.fadd(values, mask)
            values = values if is_visible is None else e.select(is_visible, values, lowest)
            e.store_vector(get_address(index), values)
            return [self._emit_maximum(e, maximum, values)]

        is_first = e.compare(params.is_first_block, "!=", 0)
        old_maximum = e.select(is_first, lowest, self._broadcast(e, params.statistics))
        state = e.emit_loop(full_count, [old_maximum], lambda index, x: scale_and_mask(index, x[0], None), 2)
        tail_mask = e.make_mask(tail_length, lane_count)
        state = e.emit_loop(e.smin(tail_length, 1), state, lambda _, x: scale_and_mask(full_count, x[0], tail_mask))
        maximum = e.reduce_lanes(state[0], lambda x, y: self._emit_maximum(e, x, y))
        shift = e.select(e.fcmp_ordered(">", maximum, lowest), maximum, zero)  # no key is visible yet

        def exponentiate(index: Value, state: list[Value]) -> list[Value]:
            weights = emit_exp_of_nonpositive(e, self.target, e.fsub(self._load(e, get_address(index)), shift))
            e.store_vector(get_address(index), weights)
            return [e.fadd(state[0], weights)]

        total = e.reduce_lanes(e.emit_loop(vector_count, [zero], exponentiate, 2)[0], e.fadd)
        hidden_count = e.sub(self._count_vectors(e, params.key_count), vector_count)

        def clear_vector(index: Value, state: list[Value]) -> list[Value]:
            e.store_vector(get_address(e.add(index, vector_count)), zero)
            return state

        e.emit_loop(hidden_count, [], clear_vector)

        def rescale() -> Value:
            correction = emit_exp_of_nonpositive(e, self.target, e.fsub(old_maximum, shift))
            self._transform_output(e, params, lambda values: e.fmul(values, correction))
            return e.fadd(e.fmul(self._broadcast(e, e.offset_address(params.statistics, 8)), correction), total)

        total = e.emit_conditional(is_first, lambda: total, rescale)
        for offset, value in ((0, maximum), (8, total)):
            e.store_vector(e.offset_address(params.statistics, offset), e.shuffle([0], value))

    def normalize_row(self, e: Emitter, params: StructProxy) -> None:
        """Divide the output by the sum of the weights. A row without a visible key becomes zeros."""
        total = self._broadcast(e, e.offset_address(params.statistics, 8))
        zero = self._splat(0)
        is_empty = e.fcmp_ordered("==", total, zero)
        reciprocal = e.fdiv(self._splat(1), total)
        self._transform_output(e, params, lambda values: e.select(is_empty, zero, e.fmul(values, reciprocal)))

    def _transform_output(self, e: Emitter, params: StructProxy, transform: Callable[[Value], Value]) -> None:
        output = params.output

        def transform_vector(index: Value, state: list[Value]) -> list[Value]:
            address = e.offset_address(output, index, self.target.vector_bytes)
            e.store_vector(address, transform(self._load(e, address)))
            return state

        e.emit_loop(self._count_vectors(e, params.value_size), [], transform_vector)

    def _count_vectors(self, e: Emitter, element_count: Value) -> Value:
        return e.udiv(e.add(element_count, WORD(self.lane_count - 1)), WORD(self.lane_count))

    def _splat(self, number: float) -> Value:
        return splat_constant(ir.VectorType(self.element.lane_type, self.lane_count)(None), number)

    def _load(self, e: Emitter, address: Value) -> Value:
        return self.element.load(e, address, self.lane_count)

    def _broadcast(self, e: Emitter, address: Value) -> Value:
        return e.shuffle([0] * self.lane_count, self.element.load(e, address, 1))

    def _emit_maximum(self, e: Emitter, maximum: Value, values: Value) -> Value:
        """A NaN in `values` is skipped here, and reaches the result through its weight."""
        return e.select(e.fcmp_ordered(">", values, maximum), values, maximum)
