"""Simulates how `parallel_for` divides the tasks of a descriptor among more threads than this machine has."""

import heapq
import itertools

import numpy as np

from jitgemm.jit.sizes import ceil_div


def list_task_costs(gemm):
    """Return the multiply-adds of each task, in the driver's order up to the nesting of the batch and N."""
    tasks, params, batch_size = gemm.tasks, gemm.params, gemm.batch_axes[0].size
    m, n, k = gemm.m_axis.size, gemm.n_axis.size, gemm.k_axis.size

    def list_ranges(size, step):
        return [range(start, min(start + step, size)) for start in range(0, size, step)]

    def count_outputs(rows, cols):
        if not gemm.is_symmetric:
            return len(rows) * len(cols)
        panel_stops = (np.arange(cols.start, cols.stop) // params.nr + 1) * params.nr
        return int(np.clip(panel_stops - rows.start, 0, len(rows)).sum())

    blocks = range(tasks.n_block_count + 1)
    boundaries = [min(n, ceil_div(block * tasks.panel_count, tasks.n_block_count) * params.nr) for block in blocks]
    col_ranges = list(itertools.starmap(range, itertools.pairwise(boundaries)))[:: -1 if gemm.is_symmetric else 1]
    output_counts = [count_outputs(rows, cols) for cols in col_ranges for rows in list_ranges(m, tasks.mc)]
    matrix_counts = list(map(len, list_ranges(batch_size, params.batch_size))) * (gemm.matrix_count // batch_size)
    costs = np.einsum("b,o,k->bok", matrix_counts, output_counts, list(map(len, list_ranges(k, tasks.split_k_size))))
    assert costs.size == tasks.task_count
    return costs.ravel()


def compute_imbalance(gemm, thread_limit):
    """Return the cost of the busiest thread over the mean of `thread_limit` threads."""
    costs, team_size = list_task_costs(gemm), gemm.tasks.thread_count
    tasks_per_claim = 1 + len(costs) // (32 * team_size)
    boundaries = [len(costs) * index // team_size for index in range(team_size + 1)]
    partitions = [list(range(start, stop, tasks_per_claim))[::-1] for start, stop in itertools.pairwise(boundaries)]
    workers, finish_time = [(0, index, 0) for index in range(team_size)], 0
    while workers:
        finish_time, index, exhausted_count = heapq.heappop(workers)
        while exhausted_count < team_size and not partitions[(index + exhausted_count) % team_size]:
            exhausted_count += 1
        if exhausted_count < team_size:
            owner = (index + exhausted_count) % team_size
            first_task = partitions[owner].pop()
            cost = costs[first_task : min(first_task + tasks_per_claim, boundaries[owner + 1])].sum()
            heapq.heappush(workers, (finish_time + cost, index, exhausted_count))
    return finish_time * thread_limit / costs.sum()
