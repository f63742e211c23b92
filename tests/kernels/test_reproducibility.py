"""Results are bitwise independent of the thread count, the alignment and kernel specialization."""

import numpy as np
import pytest

import jitgemm
from jitgemm.planner.strategy import STRATEGIES
from tests.support.cases import GemmCase, make_gemm_cases
from tests.support.dispatcher import hide_specialized_kernels, record_descriptors, specialize_immediately
from tests.support.operands import LAYOUTS, make_offset_copy, make_random_array
from tests.support.process import run_in_subprocess
from tests.support.reference import assert_bitwise_equal

PARALLEL_CASES = {
    "batch": GemmCase(301, 17, 19, 23),
    "tiny": GemmCase(20_001, 3, 3, 3),
    "batch-last": GemmCase(5001, 5, 6, 7, "batch-last", "batch-last"),
    "one-matrix": GemmCase(1, 131, 450, 150),
    "packed": GemmCase(1, 131, 450, 150, is_packed=True),
    "large-k": GemmCase(1, 9, 30_001, 21),
    "inner-product": GemmCase(1, 1, 1_000_003, 1),
    "matrix-vector": GemmCase(1, 701, 1203, 1),
    "vector-matrix": GemmCase(1, 1, 1203, 701),
}


def compare_thread_counts(dtype):
    """Return the largest team of each case."""
    import numpy as np

    import jitgemm
    from jitgemm.runtime.worker_pool import POOL
    from tests.kernels.test_reproducibility import PARALLEL_CASES
    from tests.support import reference

    team_sizes = []
    for case in PARALLEL_CASES.values():
        a, b = case.make_operands(np.random.default_rng(0), dtype)
        POOL.team_size = 0
        results = []
        for thread_count in (1, 2, 3, 16):
            jitgemm.set_num_threads(thread_count)
            results.append(jitgemm.batch_matmul(a, b))
            reference.assert_bitwise_equal(results[-1], results[0])
        team_sizes.append(POOL.team_size)
        reference.assert_matmul_close(results[0], a, b.unpack() if case.is_packed else b)
    return team_sizes


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_any_thread_count(dtype):
    team_sizes = run_in_subprocess(compare_thread_counts, dtype, NUMBA_NUM_THREADS=16)
    assert min(team_sizes) > 3
    assert max(team_sizes) == 16


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_alignment(rng, dtype):
    for case in make_gemm_cases(dtype).values():
        if not case.is_packed:
            a, b = map(np.ascontiguousarray, case.make_operands(rng, dtype))
            expected = jitgemm.batch_matmul(a, b)
            for offset in (0, 1, 4, 8, 24, 32):
                offset_operands = (
                    make_offset_copy(a, offset),
                    make_offset_copy(b, 2 * offset),
                    make_offset_copy(np.zeros_like(expected), 3 * offset),
                )
                assert_bitwise_equal(jitgemm.batch_matmul(*offset_operands), expected)


def check_plan_matches_generic_kernel(rng, case, dtype):
    a, b = case.make_operands(rng, dtype)
    with hide_specialized_kernels(), record_descriptors() as descriptors:
        generic_result = jitgemm.batch_matmul(a, b, case.make_poisoned_output(dtype))
    assert not descriptors[0].specialized_macrokernel
    plan = jitgemm.plan(a, b, out=case.make_poisoned_output(dtype))
    assert_bitwise_equal(plan(a, b, out=case.make_poisoned_output(dtype)), generic_result)
    return plan


def test_plans_match_generic_kernels_for_every_strategy(rng):
    cases = [*make_gemm_cases(np.float32).values(), GemmCase(33, 13, 11, 2)]
    cases = [case._replace(batch_size=case.batch_size * 5) if case.batch_size > 1 else case for case in cases]
    plans = [check_plan_matches_generic_kernel(rng, case, np.float32) for case in cases]
    for name, reason in STRATEGIES.values():
        assert any(plan.kernel.startswith(name) and reason in repr(plan) for plan in plans), reason
    assert {plan.kernel.split("-")[-1] for plan in plans} == {"constant", "general"}


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "complex64", "int8"])
def test_plans_match_generic_kernels_for_other_dtypes(rng, dtype):
    for case in (GemmCase(67, 4, 4, 4), GemmCase(9, 13, 21, 11), GemmCase(9, 5, 131, 1)):
        assert check_plan_matches_generic_kernel(rng, case, dtype).kernel.endswith("constant")


def test_automatic_specialization_is_bitwise_equal(rng):
    a, b = make_random_array(rng, (50, 6, 7)), LAYOUTS["transposed"](make_random_array(rng, (50, 7, 9)))
    with record_descriptors() as descriptors, specialize_immediately():
        results = [jitgemm.batch_matmul(a, b) for _ in range(5)]
    assert [bool(descriptor.specialized_macrokernel) for descriptor in descriptors] == [False] + [True] * 4
    for result in results:
        assert_bitwise_equal(result, results[0])
