"""`jitgemm.linalg` against long double arithmetic and against NumPy."""

import pickle
import warnings
from functools import partial

import dask.array as da
import numpy as np
import pytest

from jitgemm import linalg
from jitgemm.linalg import FACTORIZATIONS, Factorization
from tests.support.lazy import compute_and_check_chunks
from tests.support.vectorized import make_values

NAMES = ["solve", "inv", "det", "slogdet", "cholesky", "eigh", "eigvalsh"]
MATRIX_COUNT = 200


@pytest.fixture
def kernel_counts(monkeypatch):
    """For each call of a kernel, the number of matrices whose results are the kernel's."""
    counts = []
    run_kernel, compute_with_numpy = Factorization.run_kernel, Factorization.compute_with_numpy

    def count_matrices(self, a, *others, **options):
        counts.append(a[..., 0, 0].size)
        return run_kernel(self, a, *others, **options)

    def discount_matrices(self, stacks):
        counts[-1] -= len(stacks[0])
        return compute_with_numpy(self, stacks)

    monkeypatch.setattr(Factorization, "run_kernel", count_matrices)
    monkeypatch.setattr(Factorization, "compute_with_numpy", discount_matrices)
    return counts


def call_function(module, name, a):
    """Return a tuple of results. The right-hand side of `solve` is a vector of ones."""
    results = getattr(module, name)(a, *[np.ones(a.shape[-1:], a.dtype)] * (name == "solve"))
    return results if isinstance(results, tuple) else (results,)


def make_matrix_families(rng, order, dtype, is_positive_definite):
    """Return stacks by name. All are within the conditioning and the scale that the kernels accept."""
    shape = MATRIX_COUNT, order, order
    left, right = np.linalg.qr(make_values(rng, (2, *shape), np.result_type(dtype, float)))[0]
    right = left if is_positive_definite else right
    is_single = np.finfo(dtype).bits == 32

    def compose(singular_values):
        return left * singular_values @ right.conj().mT

    general = compose(rng.uniform(0.1, 1, (MATRIX_COUNT, 1, order)))
    grades = np.logspace(0, -3 if is_single else -20, order)
    scale = 1e6 if is_single else 1e25
    families = {
        "general": general,
        "graded": general * grades * (grades[:, None] if is_positive_definite else 1),
        "ill-conditioned": compose(np.logspace(0, -5 if is_single else -7, order)),
        "clustered": compose(1 + 1e-10 * np.arange(order)),
        "repeated": compose(1 + (np.arange(order) > 1)),
        "huge": general * scale,
        "tiny": general / scale,
    }
    if not is_positive_definite:
        families["permuted"] = np.eye(order)[rng.permuted(np.indices(shape[:2])[1], axis=1)] + 1e-12 * general
    return {name: a.astype(dtype) for name, a in families.items()}


def compute_determinants(a):
    """Elimination with partial pivoting, in the dtype of `a`."""
    a, items, determinants = a.copy(), np.arange(len(a)), 1
    for k in range(a.shape[-1]):
        rows = k + abs(a[:, k:, k]).argmax(1)
        a[items, rows], a[:, k] = a[:, k].copy(), a[items, rows]
        determinants = determinants * np.where(rows == k, 1, -1) * a[:, k, k]
        a[:, k + 1 :] -= a[:, k + 1 :, k, None] / a[:, k, k, None, None] * a[:, k, None]
    return determinants


def compute_errors(name, a, results):
    """Return each matrix's backward error in long double, or for a determinant its relative error."""
    a, x, *others = (y.astype(np.clongdouble) for y in (a, *results))
    norm = partial(np.linalg.norm, axis=(-2, -1))
    identity = np.eye(a.shape[-1])
    if name in ("solve", "inv"):
        x, b = (x[..., None], 1) if name == "solve" else (x, identity)
        return norm(a @ x - b) / norm(abs(a) @ abs(x))
    if name in ("det", "slogdet"):
        return abs((x * np.exp(others[0]) if others else x) / compute_determinants(a) - 1)
    a = np.tril(a, -1) + np.tril(a, -1).conj().mT + a.real * identity
    if name == "cholesky":
        assert not np.triu(x, 1).any()
        scales = np.sqrt(a.diagonal(0, 1, 2).real)
        return norm((x @ x.conj().mT - a) / scales[:, None] / scales[:, :, None])
    (vectors,) = others
    assert (np.diff(x.real) >= 0).all()
    return np.maximum(norm(a @ vectors - vectors * x[:, None]) / norm(a), norm(vectors.conj().mT @ vectors - identity))


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs an extended long double")
@pytest.mark.parametrize(("order", "dtype"), [(2, "f"), (2, "F"), (3, "D"), (5, "d")])
@pytest.mark.parametrize("name", NAMES[:-1])
def test_error_is_no_worse_than_that_of_numpy(name, order, dtype, rng, kernel_counts):
    families = make_matrix_families(rng, order, dtype, name in ("cholesky", "eigh"))
    if name == "eigh":
        families |= {"indefinite": make_values(rng, (MATRIX_COUNT, order, order), dtype)}
        families |= {
            "singular": families["general"][..., :1] @ families["general"][..., :1].conj().mT,
            "hollow": families["general"] * ~np.eye(order, dtype=bool),
        }
    for family, a in families.items():
        results, expected_results = (call_function(module, name, a) for module in (linalg, np.linalg))
        assert kernel_counts.pop() >= MATRIX_COUNT * (1 if name == "eigh" else 0.95), family
        assert type(results) is type(expected_results)
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected_results]
        errors, numpy_errors = (compute_errors(name, a, x) for x in (results, expected_results))
        rounding_error = order * np.finfo(dtype).eps / 2  # NumPy's result is exact on some families
        assert errors.mean() <= 1.25 * numpy_errors.mean() + rounding_error / 2, family
        assert errors.max() <= 2 * numpy_errors.max() + rounding_error, family
        if name == "eigh":
            np.testing.assert_array_equal(linalg.eigvalsh(a), results[0])
            assert kernel_counts.pop() == MATRIX_COUNT


def test_small_eigenvalues_of_graded_matrices_are_accurate(rng, kernel_counts):
    a = make_matrix_families(rng, 5, "d", True)["graded"]
    np.testing.assert_allclose(linalg.eigvalsh(a).prod(1), compute_determinants(a), rtol=1e-13)
    assert kernel_counts == [MATRIX_COUNT]


def record_outcome(function, *arguments):
    """Return the results or the exception's type, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as records:
        try:
            outcome = function(*arguments)
        except (TypeError, ValueError, np.linalg.LinAlgError) as error:
            outcome = type(error)
    return outcome, {(record.category, str(record.message)) for record in records}


def make_special_matrices(dtype):
    limits = np.finfo(dtype)
    regular = np.array([[1, 0.5], [0.5, 0.75]], dtype)
    yield from ([[1, 2], [2, 4]], [[0.1, 0.3], [0.3, 0.9]], [[1, 1], [1, 1 + limits.eps]], [[0, 0], [0, 1]])
    yield from (0 * regular, -regular, np.diag([limits.max, limits.tiny]))
    for scale in limits.max, 4 * limits.max**0.5, limits.tiny**0.5 / 3, limits.tiny / 8, limits.smallest_subnormal:
        yield regular * scale
    for value in np.nan, np.inf, -np.inf, *[complex(1, np.nan), complex(0, np.inf)] * (regular.dtype.kind == "c"):
        for mask in np.eye(4, dtype=bool):
            yield np.where(mask.reshape(2, 2), value, regular)


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize("name", NAMES)
def test_exceptions_warnings_and_special_values_are_those_of_numpy(name, dtype, kernel_counts):
    for matrix in make_special_matrices(dtype):
        a = np.array([np.eye(2)] * 8 + [matrix], dtype)
        (results, messages), (expected_results, expected_messages) = (
            record_outcome(call_function, module, name, a) for module in (linalg, np.linalg)
        )
        assert kernel_counts.pop() >= 8
        assert messages == expected_messages, matrix
        if isinstance(expected_results, type):
            assert results is expected_results, matrix
            continue
        for index, (result, expected) in enumerate(zip(results, expected_results, strict=True)):
            if name == "eigh" and index:
                result, expected = abs(result), abs(expected)
            tolerance = 8 * np.finfo(dtype).eps
            scale = np.nan_to_num(abs(expected[-1]), posinf=0).max() * name.startswith("eig")
            np.testing.assert_allclose(result, expected, tolerance, tolerance * scale, err_msg=str(matrix))


@pytest.mark.parametrize("name", ["inv", "det", "eigvalsh"])
def test_float32_underflow_is_reported_on_request(name):
    a = np.tile(np.float32([[3, 1], [1, 2]]), (9, 1, 1)) * np.float32(1e38 if name == "inv" else 1e-40)
    for module in linalg, np.linalg:
        with np.errstate(under="raise"), pytest.raises(FloatingPointError):
            call_function(module, name, a)


def test_numpy_computes_singular_matrices_whose_pivots_are_rounding_noise(rng, kernel_counts):
    a = rng.integers(-3, 4, (3000, 5, 4)) @ rng.integers(-3, 4, (3000, 4, 5)) * 0.1
    np.testing.assert_array_equal(linalg.det(a), np.linalg.det(a))
    assert kernel_counts == [0]


def test_contract_examples(rng, kernel_counts):
    def stack(matrix):
        return np.tile(matrix, (9, 1, 1))

    a = make_values(rng, (1000, 2, 2), float)
    a[777] = [[1, 2], [2, 4]]
    with pytest.raises(linalg.LinAlgError, match="Singular matrix"):
        linalg.inv(a)
    assert linalg.det(a)[777] == 0
    assert (linalg.solve(stack([[0, 1], [1, 0]]), [2, 3]) == [3, 2]).all()
    assert (linalg.inv(stack(1e-170 * np.eye(2))) == 1e170 * np.eye(2)).all()
    values, vectors = linalg.eigh(stack(np.eye(2)))
    assert (values == 1).all()
    assert (vectors == np.eye(2)).all()
    assert kernel_counts == [999, 999, 9, 0, 9]


@pytest.mark.parametrize("is_upper", [False, True])
def test_unused_triangle_is_not_read(is_upper, rng, kernel_counts):
    a = make_matrix_families(rng, 2, "D", True)["general"]
    garbage = a + 1j * np.eye(2)
    garbage[:, int(is_upper), 1 - is_upper] = np.resize([np.nan, np.inf, 1e300], MATRIX_COUNT)
    factor = linalg.cholesky(garbage, upper=is_upper)
    np.testing.assert_array_equal(factor, linalg.cholesky(a, upper=is_upper))
    np.testing.assert_allclose(factor, np.linalg.cholesky(a, upper=is_upper), atol=1e-14)
    values, vectors = linalg.eigh(garbage, "lu"[is_upper])
    np.testing.assert_allclose(a @ vectors, vectors * values[:, None], atol=1e-14)
    np.testing.assert_array_equal(linalg.eigvalsh(garbage, UPLO="LU"[is_upper]), values)
    assert kernel_counts == [MATRIX_COUNT] * 4


def assert_same_outcome(name, *operands):
    (result, _), (expected, _) = (record_outcome(getattr(module, name), *operands) for module in (linalg, np.linalg))
    assert type(result) is type(expected)
    if isinstance(expected, type):
        assert result is expected
    else:
        result, expected = (x[0] if isinstance(x, tuple) else x for x in (result, expected))
        np.testing.assert_allclose(result, expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize("name", NAMES[1:])
def test_shapes_and_dtypes_are_those_of_numpy(name):
    for shape in (), (2,), (2, 2), (9, 2, 3), (9, 1, 2), (0, 2, 2), (9, 0, 0), (9, 1, 1), (3, 3, 2, 2), (4, 40, 40):
        assert_same_outcome(name, np.ones(shape) + (np.eye(*shape[-2:]) if len(shape) > 1 else 0))
    a = np.tile(np.eye(2), (9, 1, 1))
    for dtype in "?", "b", "Q", ">f8", "e", "g", "O", "U3":
        assert_same_outcome(name, a.astype(dtype))
    assert_same_outcome(name, a.tolist())
    assert_same_outcome(name, a.view(np.recarray))
    with pytest.raises(TypeError, match="masked"):
        getattr(linalg, name)(np.ma.array(a))


def test_solve_broadcasts_and_promotes_as_numpy_does(rng):
    a_shapes = [(), (1,), (1, 1), (2, 2), (9, 1, 1), (9, 2, 2), (9, 1, 2), (2, 2, 2), (4, 1, 2, 2), (0, 2, 2)]
    b_shapes = [(), (1,), (2,), (9, 2), (2, 2), (2, 0), (2, 17), (9, 1, 1), (9, 2, 1), (5, 2, 1), (1, 2, 2), (0, 2, 1)]
    for a_shape in a_shapes:
        for b_shape in b_shapes:
            assert_same_outcome("solve", make_values(rng, a_shape, float), make_values(rng, b_shape, float))
    a = np.tile([[2, 1], [1, 3]], (9, 1, 1))
    for a_dtype, b_dtype in "fd", "fb", "bf", "fF", "Fd", "f?", "fe", "bb":
        assert_same_outcome("solve", a.astype(a_dtype), np.ones(2, b_dtype))


@pytest.mark.parametrize("name", ["eigh", "eigvalsh"])
def test_invalid_uplo(name):
    assert_same_outcome(name, np.ones((9, 2, 2)), "lower")


@pytest.mark.parametrize("name", FACTORIZATIONS)
def test_largest_orders_are_within_the_operation_limit(name):
    """Complex instructions outnumber real ones, and float32 adds conversions."""
    factorization = FACTORIZATIONS[name]
    assert pickle.loads(pickle.dumps(factorization)) is factorization
    for dtype in map(np.dtype, "fF"):
        order = factorization.max_orders[dtype.char]
        shapes = [tuple(order if label == "n" else 16 for label in term) for term in factorization.core.inputs]
        factorization.trace([dtype] * len(shapes), shapes)


@pytest.mark.parametrize("order", [2, 20])
@pytest.mark.parametrize("name", NAMES)
def test_dask_operands_give_lazy_results(name, order, rng):
    a = make_matrix_families(rng, order, "f", True)["general"][:9]
    results = call_function(linalg, name, da.from_array(a, (4, order // 2, order // 2 + 1)))
    expected_results = call_function(np.linalg, name, a)
    assert type(results) is type(expected_results)
    for result, expected in zip(map(compute_and_check_chunks, results), expected_results, strict=True):
        np.testing.assert_allclose(abs(result), abs(expected), rtol=1e-6, strict=True)
    with pytest.raises(linalg.LinAlgError):
        call_function(linalg, name, da.ones((9, 2, 3)))
