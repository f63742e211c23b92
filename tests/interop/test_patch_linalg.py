"""`np.linalg` while patched: our kernels for some functions, and NumPy's loop on several threads for the others."""

import sys
import warnings

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import jitgemm
from jitgemm.interop.numpy import patch as numpy_patch
from jitgemm.runtime.worker_pool import POOL
from tests.support.operands import make_random_array
from tests.support.patching import record_factorizations
from tests.support.process import run_in_subprocess

KERNEL_FUNCTIONS = {
    "solve": lambda a: np.linalg.solve(a, a[0]),
    "solve1": lambda a: np.linalg.solve(a, a[0, 0]),
    "inv": np.linalg.inv,
    "det": np.linalg.det,
    "slogdet": np.linalg.slogdet,
    "cholesky_lo": np.linalg.cholesky,
    "eigvalsh_up": lambda a: np.linalg.eigvalsh(a, "U"),
}
DIVIDED_FUNCTIONS = {
    "eigh": np.linalg.eigh,
    "eig": np.linalg.eig,
    "eigvals": np.linalg.eigvals,
    "svd": np.linalg.svd,
    "singular values": lambda a: np.linalg.svd(a[..., :2], compute_uv=False),
    "qr": lambda a: np.linalg.qr(a[..., :2]),
    "complete qr": lambda a: np.linalg.qr(a[..., :2], "complete"),
}


def make_stack(rng, dtype, count=50):
    a = make_random_array(rng, (count, 3, 3), dtype)
    return a @ a.conj().mT + np.eye(3, dtype=dtype)


def get_outcome(function, a):
    """Return the results or the error's message, and the warnings."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        try:
            result = function(a)
        except LinAlgError as error:
            result = np.array(str(error))
    return result if isinstance(result, tuple) else (result,), [str(record.message) for record in records]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("name", KERNEL_FUNCTIONS)
def test_kernels_give_numpys_results_errors_and_warnings(rng, name, dtype):
    for special_matrix in (np.eye(3), np.ones((3, 3)), np.nan, np.inf, 1e30 * np.eye(3), 1e-40 * np.eye(3)):
        a = make_stack(rng, dtype)
        a[7] = special_matrix
        expected, expected_warnings = get_outcome(KERNEL_FUNCTIONS[name], a)
        with jitgemm.patch_numpy(), record_factorizations() as names:
            results, actual_warnings = get_outcome(KERNEL_FUNCTIONS[name], a)
        assert name in names
        assert (type(results), actual_warnings) == (type(expected), expected_warnings)
        for result, reference in zip(results, expected, strict=True):
            if reference.dtype.kind == "U":
                assert result == reference
            else:
                tolerance = 200 * np.finfo(dtype).eps
                np.testing.assert_allclose(result, reference, tolerance, tolerance, strict=True)


def test_numpy_keeps_single_large_and_invalid_operands(rng):
    a = make_stack(rng, "float64")
    with jitgemm.patch_numpy(), record_factorizations() as names:
        np.linalg.inv(a[0])
        np.linalg.inv(a[:2])
        np.linalg.inv(rng.standard_normal((10, 40, 40)))
        with pytest.raises(ValueError, match="operands could not be broadcast"):
            np.linalg.solve(a, a[1:])
    assert not names


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", DIVIDED_FUNCTIONS)
def test_divided_stack_has_numpys_bits(rng, name, dtype):
    if not numpy_patch._list_divided_gufuncs("svd") or jitgemm.get_num_threads() < 2:
        pytest.skip("needs two threads and a thread-safe LAPACK")
    for has_nan in (False, True):
        a = make_random_array(rng, (2, 701, 3, 3), dtype)[:, ::-1]
        a[0, -1] = np.nan if has_nan else 0
        expected, expected_warnings = get_outcome(DIVIDED_FUNCTIONS[name], a)
        launch_state = POOL.launch_state
        with jitgemm.patch_numpy():
            results, actual_warnings = get_outcome(DIVIDED_FUNCTIONS[name], a)
        assert has_nan or POOL.launch_state > launch_state
        assert actual_warnings == expected_warnings
        assert [x.tobytes() for x in results] == [x.tobytes() for x in expected]


def test_public_names_keep_their_identity_and_unpatching_restores_private_ones():
    module = sys.modules["numpy.linalg._linalg"]
    public, private = (np.linalg.inv, np.einsum), module._umath_linalg
    with jitgemm.patch_numpy():
        assert (np.linalg.inv, np.einsum) == public
    assert module._umath_linalg is private
    assert {"matmul", "linalg.solve", "linalg.eigvalsh"} <= set(numpy_patch.list_patched_functions())


def run_suite(arguments):
    """Return pytest's status, and the number of calls that reached our factorizations."""
    import contextlib
    import io

    import pytest

    import jitgemm
    from jitgemm.interop.numpy import linalg, linalg_kernels
    from tests.support import patching

    linalg._MIN_STACK_SIZE = linalg_kernels._MIN_MATRIX_COUNT = 0
    with (
        jitgemm.patch_numpy(),
        patching.record_factorizations() as names,
        contextlib.redirect_stdout(io.StringIO()) as log,
    ):
        status = pytest.main(["-qx", "-c", "", "-p", "no:cacheprovider", "--pyargs", *arguments])
    assert status == 0, log.getvalue()[-3000:]
    return len(names)


def test_numpys_own_tests():
    selection = "(Solve or Inv or Det or Cholesky or Eig or SVD or QR) and not large"
    assert run_in_subprocess(run_suite, ["numpy.linalg.tests.test_linalg", "-k", selection]) > 50
