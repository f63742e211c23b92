"""Says what the planner chose, and why."""

from __future__ import annotations

from jitgemm.dispatch.specialization.state import PlannedGemm
from jitgemm.kernels.context import Operand
from jitgemm.kernels.descriptor import IN_PLACE, Strategy
from jitgemm.kernels.key import KernelKey
from jitgemm.planner.strategy import STRATEGIES


def get_kernel_name(key: KernelKey, plan: PlannedGemm) -> str:
    if plan.result.size == 0:
        return "empty"
    tier = "constant" if plan.gemm.specialized_macrokernel else "general"
    return f"{STRATEGIES[Strategy(plan.gemm.strategy)][0]}-{key.result}-{tier}"


def explain_plan(key: KernelKey, plan: PlannedGemm) -> list[str]:
    if plan.result.size == 0:
        return ["the result is empty"]
    gemm = plan.gemm
    params = plan.gemm.params
    tasks = plan.gemm.tasks
    scratch = plan.gemm.scratch
    is_transposed = gemm.lhs != Operand.A
    names = *("ba" if is_transposed else "ab"), "the accumulators"
    offsets = zip(names, (scratch.a_offset, scratch.b_offset, scratch.acc_offset), strict=True)
    in_scratch = ", ".join(name for name, offset in offsets if offset != IN_PLACE)
    batch_shape = [axis.size for axis in gemm.batch_axes[: gemm.batch_rank]]
    return [
        f"kernel: {get_kernel_name(key, plan)} on {key.target.name}",
        f"why: {STRATEGIES[Strategy(gemm.strategy)][1]}"
        + "; the transposed product is computed" * is_transposed
        + "; one triangle is computed" * gemm.is_symmetric,
        f"axes: M {gemm.m_axis.size}, N {gemm.n_axis.size}, K {gemm.k_axis.size}, batch {batch_shape}",
        f"blocks: {params.batch_size} x (MC {tasks.mc}, NC {params.n}, KC {params.k}), NR {params.nr}",
        f"in scratch: {in_scratch or 'nothing'} ({scratch.size} bytes per thread)",
        f"tasks: {tasks.task_count} on {tasks.thread_count} thread{'s' * (tasks.thread_count > 1)}"
        + f", K split into {tasks.split_k_count} parts" * (tasks.split_k_count > 1),
    ]
