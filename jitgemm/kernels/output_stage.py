"""Takes a row block of accumulators, still in the L1 cache, through the split-K reduction and the epilogue to `out`."""

from __future__ import annotations

from collections.abc import Callable

from jitgemm.codegen.arithmetic import Arithmetic
from jitgemm.codegen.epilogue import ScaleEpilogue
from jitgemm.codegen.params import CopyParams
from jitgemm.jit.builder import make_intrinsic
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import atomic_add
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import KernelSlot, Operand, call_kernel
from jitgemm.kernels.descriptor import IN_PLACE, GemmDescriptor, TaskState, get_context, set_view_strides
from jitgemm.kernels.driver import PARTIAL_SUMS_HEADER_BYTES


class ReductionParams(Struct):
    target: int
    source: int
    vector_count: int


@jitable
def _count_buffered_vectors(gemm: GemmDescriptor, task: TaskState) -> int:
    params = task.params
    context = get_context(gemm)
    size = max(params.batch_size * params.acc.batch_stride, params.m * params.acc.row_stride)
    return (size - 1) // (context.lane_count * context.acc_bytes) + 1


@jitable
def run_output_stage(task_address: int) -> int:
    task = cast_to_struct(TaskState, task_address)
    gemm = cast_to_struct(GemmDescriptor, task.descriptor)
    params = task.params
    context = get_context(gemm)
    acc = params.acc
    part_count = gemm.tasks.split_k_count

    if part_count > 1:  # the part that finishes last adds all of them, in the order of K
        stride = PARTIAL_SUMS_HEADER_BYTES + gemm.scratch.partial_sums_bytes
        reduction = stack_allocate(ReductionParams)
        acc.address -= task.task_index % part_count * stride
        if atomic_add(acc.address - PARTIAL_SUMS_HEADER_BYTES, 1) < part_count - 1:
            return 0
        reduction.target = acc.address
        reduction.vector_count = _count_buffered_vectors(gemm, task)
        for part in range(1, part_count):
            reduction.source = acc.address + part * stride
            call_kernel(context, KernelSlot.ADD_PARTIAL_SUMS, get_address(reduction))

    if gemm.has_epilogue:
        call_kernel(context, KernelSlot.EPILOGUE, task_address)

    if gemm.scratch.acc_offset != IN_PLACE:
        copy = stack_allocate(CopyParams)
        copy.batch_size = params.batch_size
        copy.row_count = params.m
        copy.col_count = params.n
        copy.source = acc
        copy.target.address = task.origins[Operand.OUT] + task.row_offset * gemm.m_axis.strides[Operand.OUT]
        set_view_strides(copy.target, gemm, Operand.OUT, gemm.m_axis, gemm.n_axis)
        copy.copy_function = context.kernel_table[KernelSlot.COPY_OUT]
        call_kernel(context, KernelSlot.COPY_DISPATCH, get_address(copy))
    return 0


def build_reduction(arithmetic: Arithmetic) -> Callable[[int], int]:
    vector_bytes = arithmetic.target.vector_bytes
    add_vector = make_intrinsic(arithmetic.add_in_place)

    def add_partial_sums(params_address: int) -> int:
        params = cast_to_struct(ReductionParams, params_address)
        for index in range(params.vector_count):
            add_vector(params.target + index * vector_bytes, params.source + index * vector_bytes)
        return 0

    return add_partial_sums


def build_scale_epilogue(epilogue: ScaleEpilogue) -> Callable[[int], int]:
    apply_epilogue = make_intrinsic(epilogue.apply)

    def scale_accumulators(task_address: int) -> int:
        """The accumulators must be buffered. C is packed in the same layout."""
        task = cast_to_struct(TaskState, task_address)
        c_address = 0
        gemm = cast_to_struct(GemmDescriptor, task.descriptor)
        if gemm.has_c:
            task.operand_to_pack = Operand.C
            c_address = task.scratch_address + gemm.scratch.c_offset
            call_kernel(get_context(gemm), KernelSlot.PACK, task_address)
        scalars = task.origins[Operand.SCALARS]
        apply_epilogue(task.params.acc.address, c_address, scalars, _count_buffered_vectors(gemm, task))
        return 0

    return scale_accumulators
