"""Dask graphs: special values, conjugation, keys and the expression-based backend."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from jitgemm import batch_matmul, gemm, pack
from tests.support.operands import make_exact_array
from tests.support.process import run_in_subprocess


@pytest.mark.parametrize(
    "options",
    [{}, {"alpha": 2}, {"alpha": 2 + 0j}, {"alpha": 1j}, {"alpha": 0}, {"c": 3}, {"c": [[np.inf + 0j]], "beta": 2}],
    ids=str,
)
def test_complex_infinity_with_chunked_k_matches_the_eager_result(options):
    a, b = np.array([[np.inf, 1], [2j, 3]]), np.array([[1 + 1j], [1]])
    result = gemm(da.from_array(a, 1), b, **options).compute()
    np.testing.assert_array_equal(result.view(float), gemm(a, b, **options).view(float))
    assert options or result[0, 0] == complex(np.inf, np.inf)


@pytest.mark.parametrize("conjugate_a", [False, True])
@pytest.mark.parametrize("conjugate_b", [False, True])
def test_conjugation(rng, conjugate_a, conjugate_b):
    a, b = make_exact_array(rng, (4, 3), complex), make_exact_array(rng, (4, 5), complex)
    expected = (a.conj() if conjugate_a else a).T @ (b.conj() if conjugate_b else b)
    options = {"transpose_a": True, "conjugate_a": conjugate_a, "conjugate_b": conjugate_b}
    for rhs in (b, pack(b)):
        np.testing.assert_array_equal(batch_matmul(da.from_array(a, 2), rhs, **options).compute(), expected)
        np.testing.assert_array_equal(gemm(da.from_array(a, 2), rhs, 1j, **options).compute(), expected + 1j)


def test_labels_and_masks_are_checked():
    a, b = da.ones((2, 2)), pd.DataFrame(np.eye(2), columns=["x", "y"])
    with pytest.raises(ValueError, match="differ from labels"):
        gemm(a, b, pd.Series([1.0, 2.0], ["y", "x"]))
    with pytest.raises(TypeError, match="c is a masked array"):
        gemm(a, b, [1.0, np.ma.masked])


def build_graph_names():
    import dask.array as da
    import numpy as np

    import jitgemm

    a, b = da.ones((4, 4), chunks=2), np.eye(4)
    operands = [b, 2 * b, jitgemm.pack(b), jitgemm.pack(2 * b), jitgemm.pack(b[None])]
    return [jitgemm.gemm(a, x, c, activation="relu").name for x in operands for c in (None, 1.0, 2.0, b)]


def test_keys_depend_only_on_the_arguments():
    names = build_graph_names()
    assert len(set(names)) == len(names)
    assert names == build_graph_names() == run_in_subprocess(build_graph_names)


def multiply_with_query_planning():
    import dask.array as da
    import numpy as np

    import jitgemm

    assert da.array_expr_enabled()
    a, b = np.arange(24.0).reshape(6, 4), np.arange(12.0).reshape(4, 3)
    for rhs in (b, jitgemm.pack(b), jitgemm.pack(b[None]), jitgemm.pack(b[:, 0])):
        for c in (None, 2.0, np.ones(1)):
            lazy = jitgemm.gemm(da.from_array(a.T, 2), rhs, c, transpose_a=True)
            np.testing.assert_array_equal(lazy.compute(), jitgemm.gemm(a, rhs, c), strict=True)
    for multiply in [
        lambda x: jitgemm.multi_dot([x, b, b.T], 2.0),
        lambda x: jitgemm.einsum("ab,ab,ac->a", x, x, x),
        lambda x: jitgemm.vecdot(x, a, axis=0),
    ]:
        for chunks in (2, (2, 4)):
            np.testing.assert_array_equal(multiply(da.from_array(a, chunks)).compute(), multiply(a), strict=True)
    return jitgemm.batch_matmul(da.from_array(a, 2), jitgemm.pack(b)).sum().compute()


def test_query_planning():
    assert run_in_subprocess(multiply_with_query_planning, DASK_ARRAY__QUERY_PLANNING=True) == 4824
