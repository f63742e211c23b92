"""`np.einsum` while patched: NumPy's values, types and strides, and NumPy's own tests."""

import itertools

import numpy as np
import pytest
from numpy._core import einsumfunc
from numpy._core.tests import test_einsum

import jitgemm
from jitgemm.interop.numpy import einsum as einsum_patch
from jitgemm.interop.numpy.patch import list_patched_functions
from tests.support.operands import make_exact_array


@pytest.fixture
def calls(monkeypatch):
    """The subscripts of each call that reaches jitgemm."""
    recorded, einsum = [], jitgemm.einsum
    monkeypatch.setattr(
        jitgemm, "einsum", lambda *args, **options: recorded.append(args[0]) or einsum(*args, **options)
    )
    return recorded


@pytest.fixture
def _without_thresholds(monkeypatch):
    monkeypatch.setattr(einsum_patch, "_MIN_WEIGHT", 0)
    monkeypatch.setattr(einsum_patch, "_MIN_VOLUME", 0)
    einsum_patch._plan_einsum.cache_clear()
    yield
    einsum_patch._plan_einsum.cache_clear()


def assert_same_as_unpatched(*arguments, **options):
    expected = np.einsum(*arguments, **options)
    with jitgemm.patch_numpy():
        result = np.einsum(*arguments, **options)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert (type(result), result.strides, result.flags.owndata) == (
        type(expected),
        expected.strides,
        expected.flags.owndata,
    )


def make_permuted_array(rng, shape, dtype):
    order = rng.permutation(len(shape))
    array = make_exact_array(rng, [shape[axis] for axis in order], dtype).transpose(np.argsort(order))
    choice = rng.integers(4) if shape else 0
    return array[::-1] if choice == 1 else np.broadcast_to(array[:1], shape) if choice == 2 else array


@pytest.mark.usefixtures("_without_thresholds")
def test_random_layouts_give_numpys_result(rng, calls):
    for _ in range(400):
        sizes = dict(zip("abcde", rng.choice([1, 2, 3, 5], 5), strict=True))
        inputs = ["".join(rng.permutation(list(sizes))[: rng.integers(5)]) for _ in range(rng.integers(2, 4))]
        labels = rng.permutation(sorted(set("".join(inputs))))
        subscripts = ",".join(inputs) + rng.choice(["", "->" + "".join(labels[: rng.integers(len(labels) + 1)])])
        operands = [make_permuted_array(rng, [sizes[label] for label in term], np.float64) for term in inputs]
        assert_same_as_unpatched(subscripts, *operands)
    assert len(calls) > 200


@pytest.mark.parametrize("dtypes", ["ff", "fd", "Dd", "ii"])
def test_large_calls_run_on_our_kernels_in_every_form(rng, calls, dtypes):
    a, b = (make_exact_array(rng, (3, 3, 500, 4), dtype) for dtype in dtypes)
    assert_same_as_unpatched("ij...,ij...", a, b)
    assert_same_as_unpatched(a, [0, 1, ...], b.copy("F"), [1, 2, ...], [..., 2, 0])
    assert_same_as_unpatched("ijkl,ijkl,ijkl->", a, b, b, optimize=["einsum_path", (0, 1, 2)])
    assert len(calls) == 3
    for optimize in (True, "optimal"):
        assert_same_as_unpatched("ijkl,jmkl,mnkl->kin", a, b, b, optimize=optimize)
    np.testing.assert_array_equal(
        jitgemm.einsum(a, [30, 1, ...], b, [1, 2, ...]), np.einsum(a, [30, 1, ...], b, [1, 2, ...])
    )


def test_numpy_keeps_what_we_would_do_differently(rng, calls):
    a = make_exact_array(rng, (500, 3, 3))
    assert_same_as_unpatched("nij,njk->nik", a[:2], a[:2])
    assert_same_as_unpatched("nij->nji", a)
    assert_same_as_unpatched("nij,nij->nij", a, a)
    assert_same_as_unpatched("nij,njk->nik", a.astype("f2"), a.astype("f2"))
    assert_same_as_unpatched("nij,njk->nik", a, a, order="F", dtype=float)
    assert_same_as_unpatched("nij,njk->nik", a.view(np.recarray), a)
    for arguments in (["nij,njk->nik", a, a[1:]], ["nij,nj->nik", a, a], [a, [0, 1, 99], a, [0, 1, 2]]):
        with pytest.raises(ValueError) as expected:  # noqa: PT011
            np.einsum(*arguments)
        with jitgemm.patch_numpy(), pytest.raises(ValueError) as actual:  # noqa: PT011
            np.einsum(*arguments)
        assert str(actual.value) == str(expected.value)
    assert not calls


def test_missing_private_name_leaves_the_function_unpatched(monkeypatch):
    assert "einsum" in list_patched_functions()
    monkeypatch.delattr(einsumfunc, "c_einsum")
    with jitgemm.patch_numpy():
        assert not hasattr(einsumfunc, "c_einsum")
    assert "einsum" not in list_patched_functions()


@pytest.mark.usefixtures("_without_thresholds")
def test_numpys_own_tests(calls):
    """Each dtype compiles kernels, so the tests of sums run for one of each kind."""
    suite = test_einsum.TestEinsum()
    included_sums = ("test_einsum_sums_int32", "test_einsum_sums_float64", "test_einsum_sums_cfloat128")
    with jitgemm.patch_numpy():
        for name in dir(suite):
            if name.startswith("test_") and (not name.startswith("test_einsum_sums") or name in included_sums):
                marks = [mark for mark in getattr(getattr(suite, name), "pytestmark", []) if mark.name == "parametrize"]
                for values in itertools.product(*(mark.args[1] for mark in marks)):
                    getattr(suite, name)(**{mark.args[0]: value for mark, value in zip(marks, values, strict=True)})
    assert len(calls) > 100
