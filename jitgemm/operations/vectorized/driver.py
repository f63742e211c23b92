"""Runs an item kernel over a broadcast batch.

A task is one block of items along the longest batch axis. It copies the inputs into a buffer with the items last,
calls the kernel, and copies the results out. So one kernel serves all strides, byte orders and input dtypes.
"""

from __future__ import annotations

from typing import Annotated

from jitgemm.codegen.params import CopyParams
from jitgemm.dispatch.hash_table import MAX_KEY_WORDS, HashTable, TableKey, find_value, finish_key, insert_value
from jitgemm.dispatch.request import (
    ABSENT,
    MAX_OPERANDS,
    CallSite,
    Request,
    Status,
    ViewLayout,
    begin_work,
    broadcast_sizes,
    call_handler,
    get_trailing_size,
    get_trailing_stride,
)
from jitgemm.dispatch.subrequest import report_failure
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, call_function, load_word, multiply_saturating, never_inline
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.sizes import ceil_div, round_up
from jitgemm.jit.structs import WORD_BYTES, Struct
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for
from jitgemm.runtime.scratch import ScratchSlot, acquire_scratch, release_scratch
from jitgemm.spec.shapes import MAX_RANK


class VectorizedParameters(Struct):
    """`CallSite.parameters`. The operands are the inputs, the results, and an optional flag for each suspect item."""

    input_count: int
    copy_dispatch: int
    kernels: HashTable  # from the inputs' core shapes to the address of a LoadedKernel
    core_ranks: Annotated[list[int], MAX_OPERANDS]


class BufferedOperand(Struct):
    offset: int  # in the buffer
    itemsize: int  # in the buffer
    element_count: int  # of one item
    copy_function: int  # to the buffer for an input, and otherwise from it
    core_shape: int  # address; only of a result, like the next
    dtype: int  # Python object


class LoadedKernel(Struct):
    function: int  # takes the address of a BlockParams, and returns whether an item is suspect
    lane_count: int
    block_size: int
    buffer_bytes: int
    cycles_per_item: int
    operands: Annotated[list[BufferedOperand], MAX_OPERANDS]


class BlockParams(Struct):
    buffer: int
    vector_count: int


class _Batch(Struct):
    """Axes are counted from the last. Those in [first_axis, stop_axis) stride as one, and blocks run along them."""

    request: int
    kernel: int
    rank: int
    first_axis: int
    stop_axis: int
    run_length: int
    blocks_per_run: int
    sizes: Annotated[list[int], MAX_RANK]


class _SharedInputs(Struct):
    addresses: Annotated[list[int], MAX_OPERANDS]  # of the item that fills an input's rows, or 0


@jitable
def _get_parameters(request: Request) -> VectorizedParameters:
    always_inline()
    return cast_to_struct(VectorizedParameters, cast_to_struct(CallSite, request.site).parameters)


@jitable
def _get_batch_stride(request: Request, operand: int, axis: int) -> int:
    always_inline()
    return get_trailing_stride(request.operands[operand], _get_parameters(request).core_ranks[operand] + axis)


@jitable
def run_vectorized(request_address: int) -> int:
    """Results that the caller provides must have the right shapes and dtypes, and overlap nothing."""
    request = cast_to_struct(Request, request_address)
    batch = stack_allocate(_Batch)
    batch.request = request_address
    batch.kernel = _find_kernel(request)
    if batch.kernel == 0:
        return Status.PYTHON_ERROR
    item_count = _broadcast_batch(request, batch)
    if item_count < 0:
        return Status.INVALID_SHAPES
    kernel = cast_to_struct(LoadedKernel, batch.kernel)
    cycles = multiply_saturating(item_count, kernel.cycles_per_item)
    thread_count = choose_thread_count(cycles, request.thread_limit)
    request.status = _prepare_results(request, batch, cycles, thread_count)
    if request.status == Status.DONE and item_count:
        _choose_block_axes(request, batch)
        batch.blocks_per_run = ceil_div(batch.run_length, kernel.block_size)
        task_count = item_count // batch.run_length * batch.blocks_per_run
        parallel_for(_run_blocks, get_address(batch), task_count, thread_count, cycles)
    return request.status


@jitable
def _find_kernel(request: Request) -> int:
    """The handler checks new core shapes, traces the function, and sets `request.plan`. Return 0 if it raises."""
    parameters = _get_parameters(request)
    key = stack_allocate(TableKey)
    word_count = 1
    key.words[0] = 0
    for operand in range(parameters.input_count):
        for axis in range(parameters.core_ranks[operand]):
            assert word_count < MAX_KEY_WORDS
            key.words[word_count] = get_trailing_size(request.operands[operand], axis)
            word_count += 1
    finish_key(key, word_count, 0)
    kernel = find_value(parameters.kernels, key)
    if kernel == 0 and call_handler(request, Status.MISSING_ITEM_KERNEL) > 0:
        kernel = request.plan
        insert_value(parameters.kernels, key, kernel)
    return kernel


@jitable
def _broadcast_batch(request: Request, batch: _Batch) -> int:
    """Return the number of items, or -1 if the batch axes do not broadcast."""
    parameters = _get_parameters(request)
    batch.rank = 0
    for operand in range(parameters.input_count):
        batch.rank = max(batch.rank, request.operands[operand].ndim - parameters.core_ranks[operand])
    item_count = 1
    for axis in range(batch.rank):
        size = 1
        for operand in range(parameters.input_count):
            size = broadcast_sizes(
                size, get_trailing_size(request.operands[operand], parameters.core_ranks[operand] + axis)
            )
        if size < 0:
            return -1
        batch.sizes[axis] = size
        item_count = multiply_saturating(item_count, size)
    return item_count


@jitable
def _prepare_results(request: Request, batch: _Batch, cycles: int, thread_count: int) -> int:
    """Only the last call of `begin_work` may release the GIL, which allocation needs."""
    parameters = _get_parameters(request)
    result = stack_allocate(ViewLayout)
    for axis in range(batch.rank):
        result.shape[axis] = batch.sizes[batch.rank - 1 - axis]
    request.result_shape = get_address(result.shape)
    for operand in range(parameters.input_count, request.operand_count - 1):
        buffered = cast_to_struct(LoadedKernel, batch.kernel).operands[operand]
        for axis in range(parameters.core_ranks[operand]):
            result.shape[batch.rank + axis] = load_word(buffered.core_shape + WORD_BYTES * axis)
        request.result_ndim = batch.rank + parameters.core_ranks[operand]
        request.result_operand = operand
        request.result_dtype = buffered.dtype
        is_last = operand == request.operand_count - 2
        status = begin_work(request, cycles if is_last else 0, thread_count)
        if status != Status.DONE:
            return status
    return Status.DONE


@jitable
def _choose_block_axes(request: Request, batch: _Batch) -> None:
    batch.first_axis = batch.stop_axis = 0
    batch.run_length = 1
    first_axis = 0
    run_length = 1
    for axis in range(batch.rank):
        if batch.sizes[axis] > 1:
            can_merge = run_length > 1
            for operand in range(request.operand_count):
                run_bytes = run_length * _get_batch_stride(request, operand, first_axis)
                can_merge &= _get_batch_stride(request, operand, axis) == run_bytes
            if not can_merge:
                first_axis = axis
                run_length = 1
            run_length *= batch.sizes[axis]
            if run_length > batch.run_length:
                batch.first_axis = first_axis
                batch.stop_axis = axis + 1
                batch.run_length = run_length


@jitable
def _run_blocks(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    batch = cast_to_struct(_Batch, worker.argument)
    request = cast_to_struct(Request, batch.request)
    slot = ScratchSlot.INTERMEDIATES + worker.index
    buffer = acquire_scratch(slot, cast_to_struct(LoadedKernel, batch.kernel).buffer_bytes)
    if buffer == 0:
        report_failure(request, Status.OUT_OF_MEMORY)
        return 0
    shared = stack_allocate(_SharedInputs)
    for operand in range(request.operand_count):
        shared.addresses[operand] = 0
    while claim_tasks(worker):
        for task_index in range(worker.first_task, worker.stop_task):
            if request.status == Status.DONE:
                _run_block(batch, task_index, buffer, shared)
    release_scratch(slot, buffer)
    return 0


@jitable
def _run_block(batch: _Batch, task_index: int, buffer: int, shared: _SharedInputs) -> None:
    request = cast_to_struct(Request, batch.request)
    kernel = cast_to_struct(LoadedKernel, batch.kernel)
    input_count = _get_parameters(request).input_count
    run_index = task_index // batch.blocks_per_run
    first_item = task_index % batch.blocks_per_run * kernel.block_size
    item_count = min(kernel.block_size, batch.run_length - first_item)
    padded_count = round_up(item_count, kernel.lane_count)
    for operand in range(input_count):
        stride = _get_batch_stride(request, operand, batch.first_axis)
        address = _get_run_address(batch, operand, run_index) + first_item * stride
        if stride:
            _copy_items(batch, operand, address, stride, buffer, 0, item_count)
            if item_count < padded_count:  # copies of a real item can raise no flag that it does not
                _copy_items(batch, operand, address, 0, buffer, item_count, padded_count - item_count)
        elif shared.addresses[operand] != address:
            shared.addresses[operand] = address
            _copy_items(
                batch,
                operand,
                address,
                0,
                buffer,
                0,
                min(kernel.block_size, round_up(batch.run_length, kernel.lane_count)),
            )

    params = stack_allocate(BlockParams)
    params.buffer = buffer
    params.vector_count = padded_count // kernel.lane_count
    has_suspect = call_function(kernel.function, get_address(params))

    for operand in range(input_count, request.operand_count):
        if request.operands[operand].ndim != ABSENT:
            stride = _get_batch_stride(request, operand, batch.first_axis)
            address = _get_run_address(batch, operand, run_index) + first_item * stride
            _copy_items(batch, operand, address, stride, buffer, 0, item_count)
        elif has_suspect:
            report_failure(request, Status.SUSPECT_RESULT)


@jitable
def _get_run_address(batch: _Batch, operand: int, run_index: int) -> int:
    """The batch-index mapping, for a flat index over the axes along which blocks do not run."""
    always_inline()
    request = cast_to_struct(Request, batch.request)
    address = request.operands[operand].data
    for axis in range(batch.rank):
        if not batch.first_axis <= axis < batch.stop_axis:
            address += run_index % batch.sizes[axis] * _get_batch_stride(request, operand, axis)
            run_index //= batch.sizes[axis]
    return address


@jitable
def _copy_items(
    batch: _Batch, operand: int, address: int, stride: int, buffer: int, first_column: int, count: int
) -> None:
    """Copy `count` items, `stride` bytes apart, to columns of the buffer, or for a result from them."""
    never_inline()
    request = cast_to_struct(Request, batch.request)
    parameters = _get_parameters(request)
    kernel = cast_to_struct(LoadedKernel, batch.kernel)
    buffered = kernel.operands[operand]
    view = request.operands[operand]
    core_rank = parameters.core_ranks[operand]
    row_count = get_trailing_size(view, 1) if core_rank > 1 else 1
    col_count = get_trailing_size(view, 0) if core_rank > 0 else 1
    element_bytes = kernel.block_size * buffered.itemsize
    copy = stack_allocate(CopyParams)
    items, columns = (copy.source, copy.target) if operand < parameters.input_count else (copy.target, copy.source)
    first_element = 0
    while first_element < buffered.element_count:  # one matrix of the item at a time
        items.address = address
        index = first_element // (row_count * col_count) if first_element else 0
        for axis in range(2, core_rank):
            items.address += index % get_trailing_size(view, axis) * get_trailing_stride(view, axis)
            index //= get_trailing_size(view, axis)
        items.batch_stride = get_trailing_stride(view, 1)
        items.row_stride = get_trailing_stride(view, 0)
        items.col_stride = stride
        columns.address = buffer + buffered.offset + first_element * element_bytes + first_column * buffered.itemsize
        columns.batch_stride = col_count * element_bytes
        columns.row_stride = element_bytes
        columns.col_stride = buffered.itemsize
        copy.batch_size = row_count
        copy.row_count = col_count
        copy.col_count = count
        copy.copy_function = buffered.copy_function
        call_function(parameters.copy_dispatch, get_address(copy))
        first_element += row_count * col_count
