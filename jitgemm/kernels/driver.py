"""The outer loops of GEMM, compiled once for every dtype, layout and CPU target.

for each task: a block of the batch, of M, of N, and one part of a split K
    for each block of K
        pack B                  unless the microkernel reads it in place
        for each row block
            pack A              likewise
            macrokernel
            output stage        after the last block of K: the epilogue, and the store to `out`
"""

from __future__ import annotations

from jitgemm.codegen.params import NO_DIAGONAL
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import call_function, load_word, store_word
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.kernels.context import KernelSlot, Operand, call_kernel
from jitgemm.kernels.descriptor import (
    IN_PLACE,
    GemmArgs,
    GemmDescriptor,
    TaskState,
    get_context,
    get_outer_batch_offset,
    is_rhs_shared,
)
from jitgemm.kernels.prepacked import get_panel_address
from jitgemm.runtime.parallel import Worker, claim_tasks, parallel_for
from jitgemm.runtime.scratch import ScratchSlot, acquire_scratch, release_scratch

PARTIAL_SUMS_HEADER_BYTES = 64  # before each task's partial sums; the first part's header counts the finished parts


@jitable
def run_driver(args_address: int) -> int:
    """Sets `GemmArgs.is_out_of_memory` if a scratch buffer cannot be allocated."""
    args = cast_to_struct(GemmArgs, args_address)
    gemm = cast_to_struct(GemmDescriptor, args.descriptor)
    tasks = gemm.tasks
    slot = ScratchSlot.PARTIAL_SUMS + args.first_scratch_slot
    if tasks.split_k_count > 1:
        stride = PARTIAL_SUMS_HEADER_BYTES + gemm.scratch.partial_sums_bytes
        args.partial_sums_address = acquire_scratch(slot, tasks.task_count * stride)
        if args.partial_sums_address == 0:
            args.is_out_of_memory = True
            return 0
        for task_index in range(tasks.task_count):
            store_word(args.partial_sums_address + task_index * stride, 0)
    parallel_for(_run_tasks, args_address, tasks.task_count, tasks.thread_count, gemm.cycles)
    if tasks.split_k_count > 1:
        release_scratch(slot, args.partial_sums_address)
    if gemm.is_symmetric:
        call_kernel(get_context(gemm), KernelSlot.MIRROR, args_address)
    return 0


@jitable
def _run_tasks(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    task = stack_allocate(TaskState)
    args = cast_to_struct(GemmArgs, worker.argument)
    gemm = cast_to_struct(GemmDescriptor, args.descriptor)
    slot = args.first_scratch_slot + worker.index
    task.args, task.descriptor, task.params = worker.argument, args.descriptor, gemm.params
    for operand in range(Operand.C + 1):
        task.packed_keys[operand].batch_size = 0
    if gemm.scratch.size:
        task.scratch_address = acquire_scratch(slot, gemm.scratch.size)
        if task.scratch_address == 0:
            args.is_out_of_memory = True
            return 0
    while claim_tasks(worker):
        for task_index in range(worker.first_task, worker.stop_task):
            task.task_index = task_index
            _run_task(gemm, task, _decode_task_index(gemm, task))
    if gemm.scratch.size:
        release_scratch(slot, task.scratch_address)
    return 0


@jitable
def _get_first_column(gemm: GemmDescriptor, n_block: int) -> int:
    """Blocks of N differ by at most one panel, so that threads with equally many blocks finish together."""
    tasks = gemm.tasks
    return (n_block * tasks.panel_count + tasks.n_block_count - 1) // tasks.n_block_count * gemm.params.nr


@jitable
def _decode_task_index(gemm: GemmDescriptor, task: TaskState) -> int:
    """Point `task.origins` at the task's first matrix, row and column, and return its number of rows."""
    tasks = gemm.tasks
    params = task.params
    batch_axis = gemm.batch_axes[0]
    index = task.task_index // tasks.split_k_count
    task.first_row = index % tasks.m_block_count * tasks.mc
    index //= tasks.m_block_count
    if is_rhs_shared(gemm):  # a packed block of B then serves consecutive tasks
        batch_block = index % tasks.batch_block_count
        n_block = index // tasks.batch_block_count % tasks.n_block_count
    else:
        batch_block = index // tasks.n_block_count % tasks.batch_block_count
        n_block = index % tasks.n_block_count
    if gemm.is_symmetric:  # the longest tasks of the triangle go first
        n_block = tasks.n_block_count - 1 - n_block
    index //= tasks.batch_block_count * tasks.n_block_count
    matrix = batch_block * gemm.params.batch_size
    task.first_col = _get_first_column(gemm, n_block)
    params.batch_size = min(gemm.params.batch_size, batch_axis.size - matrix)
    params.n = min(_get_first_column(gemm, n_block + 1), gemm.n_axis.size) - task.first_col
    addresses = cast_to_struct(GemmArgs, task.args).addresses
    for operand in range(gemm.operand_count):
        offset = task.first_row * gemm.m_axis.strides[operand] + task.first_col * gemm.n_axis.strides[operand]
        offset += matrix * batch_axis.strides[operand] + get_outer_batch_offset(gemm, operand, index)
        task.origins[operand] = addresses[operand] + offset
    if gemm.is_indexed:
        params.a_indices.address = task.origins[Operand.A_INDICES]
        params.b_indices.address = task.origins[Operand.B_INDICES]
        for operand in range(2):
            if gemm.index_strides[operand] and gemm.params.batch_size == 1:  # else the macrokernel reads the indices
                index_address = task.origins[Operand.A_INDICES + operand]
                task.origins[operand] += load_word(index_address) * gemm.index_strides[operand]
    row_count = min(tasks.mc, gemm.m_axis.size - task.first_row)
    if gemm.is_symmetric and tasks.split_k_count == 1:
        return min(row_count, task.first_col + params.n - task.first_row)
    return row_count


@jitable
def _run_task(gemm: GemmDescriptor, task: TaskState, row_count: int) -> None:
    context = get_context(gemm)
    params = task.params
    full_block = gemm.params
    scratch = gemm.scratch
    k_start = task.task_index % gemm.tasks.split_k_count * gemm.tasks.split_k_size
    k_stop = min(k_start + gemm.tasks.split_k_size, gemm.k_axis.size)
    is_last = row_count <= 0
    task.k_offset = k_start
    while not is_last:
        params.k = min(full_block.k, k_stop - task.k_offset)
        is_last = task.k_offset + params.k == k_stop
        params.accumulate = task.k_offset > k_start
        params.applies_epilogue = is_last
        if gemm.prepacked_b.width:
            params.b.address = get_panel_address(gemm, task)
        else:
            params.b.address = task.origins[gemm.rhs] + task.k_offset * gemm.k_axis.strides[gemm.rhs]
        if scratch.b_offset != IN_PLACE:
            task.operand_to_pack = gemm.rhs
            call_kernel(context, KernelSlot.PACK, get_address(task))
        task.row_offset = 0
        while task.row_offset < row_count:
            params.m = min(full_block.m, row_count - task.row_offset)
            _run_row_block(gemm, task, k_stop)
            if gemm.kernel_mask >> KernelSlot.OPERAND_SUMS & 1:
                call_kernel(context, KernelSlot.OPERAND_SUMS, get_address(task))
            if is_last and gemm.kernel_mask >> KernelSlot.OUTPUT_STAGE & 1:
                call_kernel(context, KernelSlot.OUTPUT_STAGE, get_address(task))
            task.row_offset += params.m
        task.k_offset += params.k


@jitable
def _run_row_block(gemm: GemmDescriptor, task: TaskState, k_stop: int) -> None:
    context = get_context(gemm)
    params = task.params
    full_block = gemm.params
    scratch = gemm.scratch
    a_offset = task.k_offset * gemm.k_axis.strides[gemm.lhs] + task.row_offset * gemm.m_axis.strides[gemm.lhs]
    params.a.address = task.origins[gemm.lhs] + a_offset
    if scratch.a_offset != IN_PLACE:
        task.operand_to_pack = gemm.lhs
        call_kernel(context, KernelSlot.PACK, get_address(task))
    acc_offset = task.row_offset * params.acc.row_stride
    if gemm.tasks.split_k_count > 1:
        offset = task.task_index * (PARTIAL_SUMS_HEADER_BYTES + scratch.partial_sums_bytes) + PARTIAL_SUMS_HEADER_BYTES
        params.acc.address = cast_to_struct(GemmArgs, task.args).partial_sums_address + offset
    elif scratch.acc_offset == IN_PLACE:
        params.acc.address = task.origins[Operand.OUT] + acc_offset
    else:  # row blocks share one buffer, unless their accumulators must wait for the next block of K
        params.acc.address = task.scratch_address + scratch.acc_offset + (acc_offset if full_block.k < k_stop else 0)
    params.addend.address = task.origins[Operand.C] + task.row_offset * params.addend.row_stride
    params.diagonal = task.first_col - task.first_row - task.row_offset if gemm.is_symmetric else NO_DIAGONAL
    is_full_block = params.m == full_block.m and params.n == full_block.n and params.k == full_block.k
    if is_full_block and gemm.specialized_macrokernel:
        call_function(gemm.specialized_macrokernel, get_address(params))
    else:
        call_kernel(context, gemm.macrokernel_slot, get_address(params))
