"""The cost model, from which the numbers of threads and tasks follow."""

from __future__ import annotations

from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.jit.compiler import jitable
from jitgemm.jit.sizes import ceil_div, round_up
from jitgemm.kernels.context import KernelContext, Operand
from jitgemm.kernels.descriptor import GemmDescriptor, Strategy
from jitgemm.planner.axes import is_contiguous
from jitgemm.planner.strategy import get_vector_axis

_CYCLES_PER_MATRIX = 4


@jitable
def estimate_cycles(gemm: GemmDescriptor, context: KernelContext) -> int:
    """Cycles on one core, from the arithmetic and the memory traffic."""
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    k = gemm.k_axis.size
    traits = context.traits
    tuning = context.tuning
    is_along_n = get_vector_axis(gemm.strategy) == VectorAxis.N
    vector_count = m * (round_up(n, context.lane_count) if is_along_n else n) // context.lane_count
    cycles = vector_count * ceil_div(k, context.k_pack) * context.half_cycles_per_vector // 2 + _CYCLES_PER_MATRIX
    cycles += k * (m * traits[gemm.lhs].itemsize + n * traits[gemm.rhs].itemsize) // tuning.read_bytes_per_cycle
    cycles += m * n * traits[Operand.OUT].itemsize // tuning.write_bytes_per_cycle
    cycles *= gemm.matrix_count
    if is_along_n and not gemm.prepacked_b.width and not is_contiguous(gemm.n_axis, context, gemm.rhs):
        cycles += k * n // 2 * (gemm.matrix_count if gemm.batch_axes[0].strides[gemm.rhs] else 1)  # transposing B
    return cycles


@jitable
def is_specialization_profitable(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Loop overhead and tails matter where tiles are short or few."""
    params, tuning = gemm.params, context.tuning
    is_small = min(params.k, params.n) <= tuning.max_specialized_dimension
    if not (is_small or gemm.m_axis.size <= tuning.max_specialized_rows) or not context.capabilities.can_specialize:
        return False
    return params.k > 0 and gemm.strategy != Strategy.STREAM and gemm.cycles >= tuning.min_specialized_cycles
