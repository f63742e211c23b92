"""The reference kernel against NumPy. The edge tests compare the tuned kernels against it."""

import itertools

import numpy as np
import pytest

import jitgemm
from jitgemm import describe
from jitgemm.kernels import reference
from jitgemm.kernels.reference import BLOCK_K, TILE_M, TILE_N, reference_matmul
from tests.onnx.graphs import make_node, parse_model
from tests.support.dispatcher import use_cpu_target
from tests.support.operands import KERNEL_DTYPES, LAYOUTS, make_exact_array, make_random_array
from tests.support.process import run_in_subprocess
from tests.support.reference import assert_matmul_close, assert_matmul_exact


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_every_dtype(rng, dtype):
    m, k, n = TILE_M + 3, 40 if dtype.kind == "b" else 2 * BLOCK_K + 5, TILE_N + 7  # at a larger K, all bools are True
    a, b = make_random_array(rng, (2, m, k), dtype), make_random_array(rng, (k, n), dtype)
    result = reference_matmul(a, b)
    assert result.dtype == dtype
    assert_matmul_close(result, a, b)


def test_sizes_around_tile_boundaries(rng):
    sizes = ([0, 1, size - 1, size, size + 1, 2 * size + 1] for size in (TILE_M, BLOCK_K, TILE_N))
    for m, k, n in itertools.product(*sizes):
        a, b = make_exact_array(rng, (2, m, k)), make_exact_array(rng, (2, k, n))
        assert_matmul_exact(reference_matmul(a, b), a, b)


def test_broadcast_batch_axes_and_vectors(rng):
    batch_shapes = [(), (1,), (3,), (2, 1), (2, 3), (0, 1, 1), (4, 1, 1, 3)]
    a_shapes, b_shapes = ([(5,), *(x + matrix for x in batch_shapes)] for matrix in ((4, 5), (5, 6)))
    for a_shape, b_shape in itertools.product(a_shapes, b_shapes):
        a, b = make_exact_array(rng, a_shape), make_exact_array(rng, b_shape)
        np.testing.assert_array_equal(reference_matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(rng, layout):
    a, b = (LAYOUTS[layout](make_exact_array(rng, shape)) for shape in ((2, 3, 5, 7), (3, 7, 9)))
    assert_matmul_exact(reference_matmul(a, b), a, b)


@pytest.mark.parametrize(
    "dtypes", [("int8", "uint8"), ("bool", "int16"), ("uint64", "int64"), ("f2", "c8"), (">f4", "i1")]
)
def test_mixed_dtypes_are_promoted(rng, dtypes):
    a, b = (make_random_array(rng, (9, 9), dtype) for dtype in dtypes)
    result = reference_matmul(a, b)
    assert result.dtype == describe(a, b).dtype
    assert_matmul_close(result, a, b)


def test_bool_accumulator_does_not_wrap():
    assert reference_matmul(np.ones(256, bool), np.ones(256, bool))


def test_invalid_operands_are_rejected():
    with pytest.raises(ValueError, match="K is 3 in a and 4 in b"):
        reference_matmul(np.ones((2, 3)), np.ones((4, 2)))
    with pytest.raises(TypeError, match="object, which has no kernel"):
        reference_matmul(np.ones(2, object), np.ones(2))


@pytest.fixture
def reference_calls(monkeypatch):
    """Sets JITGEMM_CPU=reference, and lists the calls of the compiled reference kernel."""
    calls = []
    multiply_batch = reference._multiply_batch
    monkeypatch.setattr(reference, "_multiply_batch", lambda *args: calls.append(multiply_batch(*args)))
    with use_cpu_target("reference"):
        yield calls


def test_reference_target_runs_batch_matmul(rng, reference_calls):
    a, b = make_exact_array(rng, (2, 5, 7)), make_exact_array(rng, (7, 9))
    out = np.empty((2, 5, 9), np.float64)
    assert jitgemm.batch_matmul(a, b, out) is out
    np.testing.assert_array_equal(out, a @ b)
    for _ in range(2):  # a repeated call must not find a site
        assert_matmul_exact(jitgemm.batch_matmul(a, b), a, b)
    assert_matmul_exact(jitgemm.batch_matmul(a.mT, b.T, transpose_a=True, transpose_b=True), a, b)
    assert_matmul_exact(jitgemm.batch_matmul(a, jitgemm.pack(b)), a, b)
    np.testing.assert_array_equal(jitgemm.batch_matmul(1j * a, b, conjugate_a=True), -1j * a @ b, strict=True)
    assert jitgemm.batch_matmul(b[0], b[0]) == b[0] @ b[0]
    assert len(reference_calls) == 7


def test_reference_target_runs_onnx_matmul(rng, reference_calls):
    a, b = make_exact_array(rng, (2, 5, 7)), make_exact_array(rng, (7, 9))
    model = parse_model("graph (float[2, 5, 7] a) => (float[2, 5, 9] y) { y = MatMul(a, b) }", b=b)
    evaluator = jitgemm.onnx.Evaluator(model)
    op = jitgemm.onnx.make_op(make_node("MatMul"), 18)
    for multiply in [lambda: op(a, b), lambda: evaluator.run(None, {"a": a})[0]] * 2:
        reference_calls.clear()
        assert_matmul_exact(multiply(), a, b)
        assert len(reference_calls) == 1


def test_module_is_imported_and_compiled_lazily():
    def import_package():
        import sys

        import numba.core.event

        import jitgemm

        is_imported = "jitgemm.kernels.reference" in sys.modules
        with numba.core.event.install_recorder("numba:compile") as compilations:
            import jitgemm.kernels.reference  # noqa: F401
        return is_imported, len(compilations.buffer)

    assert run_in_subprocess(import_package) == [False, 0]
