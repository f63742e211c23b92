import time
from dataclasses import replace

import numpy as np
import pytest

from jitgemm.bench import runner
from jitgemm.bench.libraries import BASELINES, JITGEMM, with_jitgemm, with_numpy
from jitgemm.bench.operands import LAYOUTS, Operand, transpose_to_memory_order
from jitgemm.bench.operations import Einsum, Gram, Layer, MatMulInteger, QLinearMatMul
from jitgemm.bench.programs import Attention, Congruence, Contraction, GatherMatMul, GroupedMatMul, WeightOnlyMatMul
from jitgemm.bench.runner import BenchmarkResult, Failure, Measurement, check_variants, run_benchmark
from jitgemm.bench.small_matrices import ELEMENT_STIFFNESS, KALMAN_STEP, Linalg, Vectorized
from jitgemm.bench.timing import measure_min_seconds, wait_until_idle
from jitgemm.bench.varying_shapes import GrowingCache, RandomShapes, make_pair_loop
from jitgemm.bench.workloads import FAMILIES, make_batched_square, make_matmul, make_square

UINT8_OPERANDS = Operand((5, 24), "uint8"), Operand((24, 16), "uint8")
WORKLOAD_BY_OPERATION = {
    "matmul": make_matmul((2, 3, 5, 20), (2, 3, 20, 16), "float32", "heads", "keys"),
    "layer": Layer(Operand((5, 24)), Operand((24, 16), layout="transposed")),
    "einsum": Einsum(Operand((3, 5, 24)), Operand((3, 24, 16)), "bik,bkj->bij"),
    "matmul_integer": MatMulInteger(*UINT8_OPERANDS),
    "qlinear_matmul": QLinearMatMul(*UINT8_OPERANDS, per_channel=True),
}
FLOAT_OPERATIONS = ["matmul", "layer", "einsum"]
# Each program, and the libraries that implement it besides jitgemm, NumPy and PyTorch.
PROGRAMS = {
    RandomShapes(30, 6): [],
    RandomShapes(30, 6, max_batch_size=3): [],
    GrowingCache(2, 20, 8): [],
    Congruence(Operand((3, 4)), Operand((5, 4, 4))): ["jax"],
    Congruence(Operand((5, 3, 4)), Operand((5, 4, 4))): ["numba"],
    Contraction("bi,bij,bj->b", (Operand((5, 3)), Operand((5, 3, 4)), Operand((5, 4)))): ["jax"],
    GatherMatMul(Operand((5, 2, 3)), Operand((8, 3, 4))): ["jax", "numba"],
    GroupedMatMul(Operand((5, 8)), Operand((7, 8, 4))): [],
    Attention(Operand((2, 2, 5, 8)), Operand((2, 2, 5, 8)), is_causal=True): ["jax", "onnxruntime"],
    Attention(Operand((1, 4, 2, 8)), Operand((1, 2, 5, 8))): ["onnxruntime"],
    WeightOnlyMatMul(2, 64, 32, bits=4): ["onnxruntime"],
    WeightOnlyMatMul(2, 64, 32, bits=8): ["onnxruntime"],
    Linalg("solve", Operand((5, 2, 2))): ["jax"],
    Vectorized(KALMAN_STEP, 5, 2, 1, "float32"): ["jax"],
    Vectorized(ELEMENT_STIFFNESS, 5, 2, 3, "float32"): [],
}


def list_variants(library, workload):
    pytest.importorskip(library)
    arguments = workload.make_arguments()
    return list(check_variants(library, workload, arguments, workload.compute_expected(*arguments)))


def assert_no_failures(variants):
    assert variants
    assert [variant for variant in variants if isinstance(variant, Failure)] == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_strides_but_not_values(layout):
    contiguous, x = (
        Operand((2, 3, 4, 5), layout=name).make_array(np.random.default_rng(1)) for name in ("contiguous", layout)
    )
    stored, transpose = transpose_to_memory_order(x)
    assert x.flags.c_contiguous == (layout == "contiguous")
    assert stored.flags.c_contiguous == (layout not in ("sliced", "stepped"))
    np.testing.assert_array_equal(x, contiguous)
    np.testing.assert_array_equal(stored.transpose(transpose), contiguous)


def test_float64_reference_is_exact():
    workload = make_matmul((50_000,), (50_000,), "float64")
    a, b = workload.make_arguments()
    assert workload.compute_expected(a, b).values * 2**30 == (a * 2**15).astype(np.int64) @ (b * 2**15).astype(np.int64)


def test_workloads_are_distinct_and_have_valid_shapes():
    workloads = [x for family in FAMILIES.values() for x in family]
    assert len(set(map(str, workloads))) == len(workloads)
    assert all(x.flops > 0 for x in workloads)
    assert WORKLOAD_BY_OPERATION["einsum"].flops == 2 * 3 * 5 * 24 * 16


@pytest.mark.parametrize(
    ("library", "operation"),
    [(library, operation) for library in (JITGEMM, "numpy", "onnxruntime") for operation in WORKLOAD_BY_OPERATION]
    + [(library, operation) for library in ("torch", "jax") for operation in FLOAT_OPERATIONS],
)
def test_every_library_returns_expected_result(library, operation):
    assert_no_failures(list_variants(library, WORKLOAD_BY_OPERATION[operation]))


@pytest.mark.parametrize(
    ("library", "program"),
    [(library, program) for program, others in PROGRAMS.items() for library in (JITGEMM, "numpy", "torch", *others)],
    ids=str,
)
def test_every_library_returns_expected_result_of_program(library, program):
    assert_no_failures(list_variants(library, program))


@pytest.mark.parametrize("program", PROGRAMS, ids=str)
def test_check_rejects_program_computed_in_half_precision(program):
    expected = program.compute_expected(*program.make_arguments())
    assert expected.matches(expected.values.astype(np.float32))
    assert not expected.matches(expected.values.astype(np.float16).astype(np.float32))


def test_pair_loop_multiplies_every_pair_and_returns_samples():
    calls = []
    results = make_pair_loop(lambda a, b: calls.append(a) or a * b, [(index, 2) for index in range(60)])()
    assert (calls, results) == (list(range(60)), [48, 98, 118])


def test_gram_operands_share_memory_and_check_accepts_sequential_sum():
    workload = Gram(Operand((40, 900)), Operand((900, 40)))
    a, b = workload.make_arguments()
    assert (b.ctypes.data, b.strides) == (a.ctypes.data, a.strides[::-1])
    expected, partial_sums = workload.compute_expected(a, b), (a[:, :, None] * b).cumsum(axis=1)
    assert expected.matches(partial_sums[:, -1])
    assert not expected.matches(partial_sums[:, -2])


@pytest.mark.parametrize(
    ("library", "workload"),
    [
        *(("numpy", make_square(20, dtype)) for dtype in ("float16", "int8", "int16", "uint64", "bool", "complex128")),
        ("numpy", make_matmul((3, 4, 5), (5, 6))),
        ("numpy", make_batched_square(3, 4)),
        ("numpy", replace(make_square(200), a=Operand((200, 200), "int16"))),
        ("numpy", replace(WORKLOAD_BY_OPERATION["layer"], activation="gelu", residual=True)),
        ("numba", make_batched_square(3, 4)),
        ("torch", make_square(20, "bfloat16")),
    ],
    ids=str,
)
def test_workaround_variants_return_expected_result(library, workload):
    assert_no_failures(list_variants(library, workload))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int64"])
def test_check_rejects_missing_term_nan_and_mismatched_shape_or_dtype(dtype):
    workload = make_square(40, dtype)
    a, b = workload.make_arguments()
    expected, correct = workload.compute_expected(a, b), a @ b
    missing_term, corrupt = correct.copy(), correct.copy()
    missing_term[-1, -1] = a[-1, 1:] @ b[1:, -1]
    corrupt[0, 0] = 0 if dtype == "int64" else np.nan
    assert expected.matches(correct)
    assert not any(map(expected.matches, [missing_term, corrupt, correct[None], correct.astype(np.complex128)]))


def test_check_rejects_float64_workload_computed_in_float32():
    workload = make_square(40, "float64")
    a, b = workload.make_arguments()
    assert not workload.compute_expected(a, b).matches(np.matmul(a, b, dtype=np.float32).astype(np.float64))


def test_only_correct_baseline_variants_are_timed(monkeypatch):
    def get_unreliable_variants(a, b):
        yield "shortcut", lambda: a
        yield "matmul", lambda: a @ b
        raise RuntimeError("no such type\nand much more")

    monkeypatch.setattr(with_numpy, "get_matmul_variants", get_unreliable_variants)
    monkeypatch.setattr(runner, "warm_up", lambda call: call())
    result = run_benchmark(make_square(4), ["numpy"], seconds=0.001)
    assert [(x.library, x.variant) for x in result.measurements] == [(JITGEMM, "batch_matmul"), ("numpy", "matmul")]
    assert [x.reason for x in result.failures] == [
        "shortcut returned an incorrect result",
        "RuntimeError: no such type",
    ]


def test_jitgemm_exception_propagates(monkeypatch):
    monkeypatch.setattr(with_jitgemm, "get_matmul_variants", lambda a, b: [("broken", lambda: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        run_benchmark(make_square(4), BASELINES)


def test_speedup_is_relative_to_fastest_baseline_variant():
    jitgemm_measurement, slow, fast = (
        Measurement(JITGEMM, "", 2.0),
        Measurement("numpy", "matmul", 9.0),
        Measurement("numpy", "einsum", 5.0),
    )
    assert (
        BenchmarkResult(make_square(4), [jitgemm_measurement, slow, fast, Measurement("torch", "", 6.0)], []).speedup
        == 2.5
    )
    assert (
        BenchmarkResult(make_square(4), [jitgemm_measurement], []).speedup
        is BenchmarkResult(make_square(4), [slow], []).speedup
        is None
    )


def test_timing_waits_for_other_threads_to_stop_spinning(monkeypatch):
    cpu_times = iter([0, 1, 1, 2, 2, 2])  # the process's CPU time before and after each sleep
    monkeypatch.setattr(time, "process_time", lambda: next(cpu_times))
    wait_until_idle()
    assert list(cpu_times) == []


def test_call_longer_than_window_runs_once():
    calls = []
    assert measure_min_seconds(lambda: calls.append(time.sleep(0.002)), seconds=0.001) > 0
    assert len(calls) == 1
