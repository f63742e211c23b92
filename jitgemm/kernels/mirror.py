"""Completes a symmetric product: copies the upper triangle of `out` to the lower one."""

from __future__ import annotations

from jitgemm.codegen.params import CopyParams
from jitgemm.jit.compiler import jitable
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.kernels.context import KernelSlot, Operand, call_kernel
from jitgemm.kernels.descriptor import GemmArgs, GemmDescriptor, get_context, get_outer_batch_offset
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for


@jitable
def mirror_upper_triangle(args_address: int) -> int:
    """The macrokernel has computed whole `nr` x `nr` blocks on the diagonal. A task mirrors the rest of one panel."""
    gemm = cast_to_struct(GemmDescriptor, cast_to_struct(GemmArgs, args_address).descriptor)
    cycles = gemm.matrix_count * gemm.m_axis.size * gemm.n_axis.size // 2
    thread_count = choose_thread_count(cycles, gemm.tasks.thread_count)
    parallel_for(_mirror_panels, args_address, gemm.matrix_count * (gemm.tasks.panel_count - 1), thread_count, cycles)
    return 0


@jitable
def _mirror_panels(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    copy = stack_allocate(CopyParams)
    args = cast_to_struct(GemmArgs, worker.argument)
    gemm = cast_to_struct(GemmDescriptor, args.descriptor)
    context = get_context(gemm)
    batch_axis = gemm.batch_axes[0]
    nr = gemm.params.nr
    row_stride, col_stride = gemm.m_axis.strides[Operand.OUT], gemm.n_axis.strides[Operand.OUT]
    while claim_tasks(worker):
        for task_index in range(worker.first_task, worker.stop_task):
            matrix = task_index // (gemm.tasks.panel_count - 1)
            col = (task_index % (gemm.tasks.panel_count - 1) + 1) * nr
            origin = args.addresses[Operand.OUT] + matrix % batch_axis.size * batch_axis.strides[Operand.OUT]
            origin += get_outer_batch_offset(gemm, Operand.OUT, matrix // batch_axis.size)
            copy.batch_size = 1
            copy.row_count = col
            copy.col_count = min(nr, gemm.n_axis.size - col)
            copy.source.address, copy.target.address = origin + col * col_stride, origin + col * row_stride
            copy.source.batch_stride = 0
            copy.source.row_stride = row_stride
            copy.source.col_stride = col_stride
            copy.target.batch_stride = 0
            copy.target.row_stride = col_stride
            copy.target.col_stride = row_stride
            copy.copy_function = context.kernel_table[KernelSlot.RAW_COPY_OUT]
            call_kernel(context, KernelSlot.COPY_DISPATCH, get_address(copy))
    return 0
