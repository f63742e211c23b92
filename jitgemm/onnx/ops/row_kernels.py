"""Vector code for the two ops between a transformer's products that would take NumPy many passes over memory.

A kernel takes contiguous ndarrays of any alignment as Python objects, and runs without the GIL.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial

from llvmlite import ir

from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.jit.builder import I32, StructProxy, Value, make_intrinsic
from jitgemm.jit.compiler import KernelSpec, jitable, load_function
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.structs import WORD, Struct, emit_field_pointer
from jitgemm.onnx.compilation import add_source_to_cache_key
from jitgemm.runtime.cpython import ArrayObject
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for
from jitgemm.runtime.state import get_state
from jitgemm.targets import get_active_target

_SIGN_BIT = 0x8000_0000
_ELEMENTS_PER_CYCLE = 2
_QUANTIZATION_TASK_SIZE = 4096  # elements
_VectorBody = Callable[[Value, "Value | None", list[Value]], list[Value]]  # (first element, mask, state) -> next state


class _NormalizationParams(Struct):
    x: int
    skip: int
    parameters: int  # address of 4 rows: the scale, the bias, the input bias, and epsilon in its first element
    y: int
    total: int  # receives the sum of the inputs; it may be `y`
    col_count: int


class _QuantizationParams(Struct):
    x: int
    y: int
    scale: int
    zero_point: int
    size: int
    max_bits: int  # of the largest float32; with `min_bits`, updated atomically
    min_bits: int


def _emit_vector_loop(e: Emitter, size: Value, lane_count: int, state: list[Value], body: _VectorBody) -> list[Value]:
    """Emit `body` for each whole vector of `size` elements, and then with a mask for any remainder."""
    full_count, tail_length = e.udiv(size, WORD(lane_count)), e.urem(size, WORD(lane_count))
    state = e.emit_loop(full_count, state, lambda index, x: body(e.mul(index, WORD(lane_count)), None, x), 2)
    mask = e.make_mask(tail_length, lane_count)
    return e.emit_loop(e.smin(tail_length, 1), state, lambda _, x: body(e.sub(size, tail_length), mask, x))


@jitable
def _get_data(array: int) -> int:
    return cast_to_struct(ArrayObject, array).data


@jitable
def _run_tasks(function: Callable[[int], int], params: int, task_count: int, element_count: int) -> None:
    """The call is serial until a product has loaded the worker pool, so that it never compiles one."""
    state = get_state()
    cycles = element_count // _ELEMENTS_PER_CYCLE
    thread_count = choose_thread_count(cycles, state.thread_limit) if state.launch_function else 1
    parallel_for(function, params, task_count, thread_count, cycles)


@add_source_to_cache_key
def _build_normalization(vector_bytes: int, itemsize: int, has_skip: bool, is_centered: bool) -> Callable[..., int]:
    lane_count = vector_bytes // itemsize
    vector_type = ir.VectorType(ir.FloatType() if itemsize == 4 else ir.DoubleType(), lane_count)

    @make_intrinsic
    def normalize_row(e: Emitter, params: StructProxy, row: Value) -> None:
        """The row stays in the L1 cache for all three passes."""
        col_count = params.col_count
        zero = vector_type(None)
        row_bytes = e.mul(col_count, WORD(itemsize))
        x, skip, y, sums = (
            e.offset_address(a, row, row_bytes) for a in (params.x, params.skip, params.y, params.total)
        )
        scale, bias, input_bias, epsilon = (e.offset_address(params.parameters, i, row_bytes) for i in range(4))

        def load_cols(address: Value, col: Value, mask: Value | None) -> Value:
            return e.load_vector(e.offset_address(address, col, itemsize), vector_type, mask)

        def compute_mean(body: _VectorBody) -> Value:
            total = e.reduce_lanes(_emit_vector_loop(e, col_count, lane_count, [zero], body)[0], e.fadd)
            return e.fdiv(total, e.splat(e.sitofp(col_count, vector_type.element), lane_count))

        def add_inputs(col: Value, mask: Value | None, state: list[Value]) -> list[Value]:
            values = load_cols(x, col, mask)
            values = e.fadd(values, load_cols(skip, col, mask)) if has_skip else values
            values = e.fadd(values, load_cols(input_bias, col, mask))
            e.store_vector(e.offset_address(sums, col, itemsize), values, mask)
            return [e.fadd(state[0], values)]

        mean = compute_mean(add_inputs)
        mean = mean if is_centered else zero

        def add_squares(col: Value, mask: Value | None, state: list[Value]) -> list[Value]:
            centered = e.fsub(load_cols(sums, col, mask), mean)
            centered = centered if mask is None else e.select(mask, centered, zero)
            return [e.fadd(state[0], e.fmul(centered, centered))]

        variance = compute_mean(add_squares)
        variance = e.fadd(variance, e.splat(e.load_unaligned(epsilon, vector_type.element), lane_count))
        inverse_deviation = e.fdiv(splat_constant(zero, 1), e.call_vector_intrinsic("sqrt", variance))

        def store_outputs(col: Value, mask: Value | None, state: list[Value]) -> list[Value]:
            values = e.fmul(e.fsub(load_cols(sums, col, mask), mean), inverse_deviation)
            values = e.fadd(e.fmul(values, load_cols(scale, col, mask)), load_cols(bias, col, mask))
            e.store_vector(e.offset_address(y, col, itemsize), values, mask)
            return state

        _emit_vector_loop(e, col_count, lane_count, [], store_outputs)

    @jitable
    def normalize_rows(worker_address: int) -> int:
        worker = cast_to_struct(Worker, worker_address)
        while claim_tasks(worker):
            for row in range(worker.first_task, worker.stop_task):
                normalize_row(cast_to_struct(_NormalizationParams, worker.argument), row)
        return 0

    def run_normalization(
        x: int, skip: int, parameters: int, y: int, total: int, row_count: int, col_count: int
    ) -> int:
        params = stack_allocate(_NormalizationParams)
        params.x, params.skip, params.y = _get_data(x), _get_data(skip), _get_data(y)
        params.parameters = _get_data(parameters)
        params.total = _get_data(total)
        params.col_count = col_count
        _run_tasks(normalize_rows, get_address(params), row_count, row_count * col_count)
        return 0

    return run_normalization


@add_source_to_cache_key
def _build_quantization(vector_bytes: int) -> Callable[..., int]:
    lane_count = vector_bytes // 4
    float_type = ir.VectorType(ir.FloatType(), lane_count)
    bits_type = ir.VectorType(I32, lane_count)

    def emit_clip(e: Emitter, values: Value) -> Value:
        """Clip to the range of uint8. NaN gives 0."""
        for predicate, limit in ((">", splat_constant(values, 0)), ("<", splat_constant(values, 255))):
            values = e.select(e.fcmp_ordered(predicate, values, limit), values, limit)
        return values

    def emit_parameters(e: Emitter, params: StructProxy) -> tuple[Value, Value]:
        """Return the scale and the zero point in every lane."""
        maximum, minimum = (
            e.bitcast(e.splat(e.trunc(bits, I32), lane_count), float_type)
            for bits in (params.max_bits, params.min_bits)
        )
        zero = float_type(None)
        value_range = e.fsub(maximum, minimum)
        scale = e.fdiv(value_range, splat_constant(zero, 255))
        scale = e.select(e.fcmp_ordered("==", value_range, zero), splat_constant(zero, 1), scale)
        return scale, emit_clip(e, e.call_vector_intrinsic("rint", e.fdiv(e.fsub(zero, minimum), scale)))

    def emit_bytes(e: Emitter, values: Value) -> Value:
        return e.trunc(e.fptosi(values, bits_type), ir.VectorType(ir.IntType(8), lane_count))

    @make_intrinsic
    def update_range(e: Emitter, params: StructProxy, start: Value, size: Value) -> None:
        """As an int32 the largest float is the maximum, and as a uint32 the most negative one is. NaN exceeds both."""
        x = e.offset_address(params.x, start, 4)
        reductions = (("max_bits", "smax"), ("min_bits", "umax"))

        def update_maxima(index: Value, mask: Value | None, state: list[Value]) -> list[Value]:
            bits = e.load_vector(e.offset_address(x, index, 4), bits_type, mask)
            return [e.call_vector_intrinsic(name, old, bits) for (_, name), old in zip(reductions, state, strict=True)]

        maxima = _emit_vector_loop(e, size, lane_count, [bits_type(None)] * 2, update_maxima)
        for (field, name), vector in zip(reductions, maxima, strict=True):
            maximum = e.extract_element(e.reduce_lanes(vector, partial(e.call_vector_intrinsic, name)), I32(0))
            _, pointer = emit_field_pointer(e, _QuantizationParams, params.struct_pointer, field)
            e.atomic_rmw("umax", pointer, e.zext(maximum, WORD), "monotonic")

    @make_intrinsic
    def quantize_range(e: Emitter, params: StructProxy, start: Value, size: Value) -> None:
        x = e.offset_address(params.x, start, 4)
        y = e.add(params.y, start)
        scale, zero_point = emit_parameters(e, params)

        def quantize_vector(index: Value, mask: Value | None, state: list[Value]) -> list[Value]:
            values = e.fdiv(e.load_vector(e.offset_address(x, index, 4), float_type, mask), scale)
            values = emit_clip(e, e.fadd(e.call_vector_intrinsic("rint", values), zero_point))
            e.store_vector(e.add(y, index), emit_bytes(e, values), mask)
            return state

        _emit_vector_loop(e, size, lane_count, [], quantize_vector)

    @make_intrinsic
    def store_parameters(e: Emitter, params: StructProxy) -> None:
        scale, zero_point = emit_parameters(e, params)
        e.store_vector(params.scale, e.shuffle([0], scale))
        e.store_vector(params.zero_point, e.shuffle([0], emit_bytes(e, zero_point)))

    def build_pass(process_range: Callable[..., None]) -> Callable[[int], int]:
        @jitable
        def run_pass(worker_address: int) -> int:
            worker = cast_to_struct(Worker, worker_address)
            params = cast_to_struct(_QuantizationParams, worker.argument)
            while claim_tasks(worker):
                start = worker.first_task * _QUANTIZATION_TASK_SIZE
                process_range(params, start, min(worker.stop_task * _QUANTIZATION_TASK_SIZE, params.size) - start)
            return 0

        return run_pass

    find_range, quantize_values = build_pass(update_range), build_pass(quantize_range)

    def run_quantization(x: int, y: int, scale: int, zero_point: int, size: int) -> int:
        params = stack_allocate(_QuantizationParams)
        task_count = 1 + size // _QUANTIZATION_TASK_SIZE
        params.x = _get_data(x)
        params.y = _get_data(y)
        params.size = size
        params.scale, params.zero_point = _get_data(scale), _get_data(zero_point)
        params.max_bits = 0  # 0.0
        params.min_bits = _SIGN_BIT  # -0.0
        _run_tasks(find_range, get_address(params), task_count, size)
        _run_tasks(quantize_values, get_address(params), task_count, size)
        store_parameters(params)
        return 0

    return run_quantization


def _load_kernel(spec: KernelSpec, array_count: int, size_count: int) -> Callable[..., int]:
    """The kernel takes `array_count` arrays and `size_count` integers."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.py_object] * array_count, *[ctypes.c_int64] * size_count)
    return prototype(load_function(spec))


@cache
def load_normalization_kernel(itemsize: int, has_skip: bool, is_centered: bool) -> Callable[..., int]:
    """Return `kernel(x, skip, parameters, y, total, row_count, col_count)`. `skip` is an array even if unused."""
    arguments = get_active_target().vector_bytes, itemsize, has_skip, is_centered
    return _load_kernel(KernelSpec(_build_normalization, arguments), 5, 2)


@cache
def load_quantization_kernel() -> Callable[..., int]:
    """Return `kernel(x, y, scale, zero_point, size)`, which writes the three outputs of DynamicQuantizeLinear."""
    return _load_kernel(KernelSpec(_build_quantization, (get_active_target().vector_bytes,)), 4, 1)
