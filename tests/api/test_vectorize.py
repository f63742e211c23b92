"""Calls of a vectorized function: operands, `out`, errors, reproducibility and pickles."""

import ctypes
import ctypes.util
import pickle
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.array as da
import numpy as np
import pytest
import xarray

import jitgemm
from tests.support.dispatcher import assert_no_compilation
from tests.support.guarded_buffer import GuardedBuffer
from tests.support.lazy import compute_and_check_chunks
from tests.support.operands import LAYOUTS
from tests.support.process import run_in_subprocess
from tests.support.threads import assert_runs_in_parallel
from tests.support.vectorized import make_values


@jitgemm.vectorize("(m,n),(n)->(m,n),()")
def scale_columns(a, x):
    return a * x, x.sum()


@jitgemm.vectorize("(n,n),(n)->(n)")
def apply_inverse(a, x):
    return np.linalg.solve(a, x)


def compute_expected(a, x):
    product = a * x[..., None, :]
    return product, np.broadcast_to(x.sum(-1), product.shape[:-2])


def assert_scales_columns(a, x, **options):
    """Small integers make the results exact."""
    expected_results = compute_expected(np.asarray(a), np.asarray(x))
    results = scale_columns(a, x, **options)
    for result, expected in zip(results, expected_results, strict=True):
        assert result.shape == expected.shape
        np.testing.assert_array_equal(result, expected)
    return results


def make_integers(rng, *shapes, dtype=float):
    return [np.round(4 * make_values(rng, shape, dtype)) for shape in shapes]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_between_guard_pages(layout, dtype, rng):
    buffers = [GuardedBuffer() for _ in range(4)]
    for batch_shape, at_end in ((1, 1), True), ((2, 3), False), ((3, 7), True), ((1, 701), True):
        arrays = make_integers(rng, *(batch_shape + shape for shape in ((3, 2), (2,), (3, 2), ())), dtype=dtype)
        a, x, *out = (
            buffer.store(LAYOUTS[layout](y), at_end=at_end) for buffer, y in zip(buffers, arrays, strict=True)
        )
        assert all(result.flags.c_contiguous for result in assert_scales_columns(a, x))
        if all(y.flags.writeable for y in out):
            assert_scales_columns(a, x, out=tuple(out))


def test_broadcasting(rng):
    for _ in range(200):
        batch_shape = rng.choice([0, 1, 2, 3, 17], rng.integers(4), p=[0.04, 0.16, 0.3, 0.3, 0.2])
        shapes = [np.where(rng.random(len(batch_shape)) < 0.3, 1, batch_shape)[rng.integers(2) :] for _ in "ax"]
        a, x = make_integers(rng, (*shapes[0], 3, 2), (*shapes[1], 2))
        assert_scales_columns(a, x)
        assert_scales_columns(np.broadcast_to(a, (*batch_shape, 3, 2)), x[::-1])


@pytest.mark.parametrize(("row_count", "column_count"), [(0, 2), (3, 0), (1, 1)])
def test_degenerate_core_sizes(row_count, column_count, rng):
    assert_scales_columns(*make_integers(rng, (5, row_count, column_count), (5, column_count)))


def test_core_of_four_axes_and_fixed_sizes(rng):
    a = make_values(rng, (5, 2, 3, 4, 2), float)[:, ::-1, :, ::2]
    result = jitgemm.vectorize(" (i, 3, k, l) -> (l, k, 3, i)")(np.transpose)(a)
    np.testing.assert_array_equal(result, a.transpose(0, 4, 3, 2, 1))


@pytest.mark.parametrize(
    ("a", "x", "expected_dtypes"),
    [
        (np.float32(3), np.float32(2), "ff?"),
        (np.float32(3), 2.0, "ff?"),
        (np.float32(3), 2j, "Ff?"),
        (np.float32(3), np.float64(2), "dd?"),
        (np.float32(3), np.True_, "ff?"),
        (np.complex64(3), np.float64(2), "Dd?"),
        (np.int8(100), np.uint8(200), "dd?"),
        (3, 2, "dd?"),
    ],
)
def test_result_dtypes_and_scalars(a, x, expected_dtypes):
    def compute(a, x):
        return a * x * np.float64(0.5), abs(a) + np.ones(2).sum(), a == x

    results = jitgemm.vectorize("(),()->(),(),()")(compute)(a, x)
    assert list(map(type, results)) == [np.dtype(character).type for character in expected_dtypes]
    assert results == compute(complex(a), complex(x))


@pytest.mark.parametrize("x", [np.ones(2, dtype) for dtype in ("e", "O", "U1", "m8[s]")] + [None, np.ma.ones(2)])
def test_unsupported_operand_is_a_type_error(x):
    with pytest.raises(TypeError, match="x "):
        jitgemm.vectorize("()->()")(lambda x: x)(x)


@pytest.mark.parametrize("operand_count", [0, 1, 3, 40])
def test_wrong_operand_count(operand_count):
    with pytest.raises(TypeError, match=f"takes 2 operands, not {operand_count}"):
        scale_columns(*[np.ones((2, 2))] * operand_count)


@pytest.mark.parametrize(
    ("a_shape", "x_shape", "message"),
    [
        ((4, 3, 2), (4, 3), "size 3 in x, but 2 in a"),
        ((4, 3, 2), (4, 1), "size 1 in x, but 2 in a"),
        ((0, 3, 2), (0, 1), "size 1 in x, but 2 in a"),
        ((4, 3, 2), (5, 2), r"a of shape \(4, 3, 2\) and x of shape \(5, 2\)"),
        ((0, 3, 2), (5, 2), "do not broadcast"),
        ((1,), (4, 1), r"a has shape \(1,\)"),
        ((4, 1, 1), (), r"x has shape \(\)"),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, da.from_array])
def test_invalid_shapes_after_valid_calls(a_shape, x_shape, message, convert):
    """A missing core axis must not select the kernel for a size of 1."""
    scale_columns(np.ones((4, 3, 2)), np.ones((4, 2)))
    scale_columns(np.ones((4, 1, 1)), np.ones((4, 1)))
    with pytest.raises(ValueError, match=message):
        scale_columns(convert(np.ones(a_shape)), np.ones(x_shape))


@pytest.mark.parametrize(
    ("signature", "function", "message"),
    [
        ("(3)->()", lambda x: x[0], "size 2 in x, but 3 in the signature"),
        ("(n)->(n)", lambda x: x[:1], "size 1 in result 0, but 2 in x"),
        ("(n)->()", lambda x: x, r"result 0 has shape \(2,\)"),
        ("(n)->(),()", lambda x: x, "a tuple of results"),
        ("(n)->(n)", tuple, "one result"),
        ("(n)->(),(),()", tuple, "3 results, but the function returned 2"),
        ("(n)->(n)", lambda x: apply_inverse(x, x), r"a has shape \(2,\)"),
        ("(n)", abs, "not of the form"),
        ("(n?)->()", abs, "not of the form"),
        (",".join(["()"] * 99) + "->()", abs, "at most"),
    ],
)
def test_disagreement_with_the_signature(signature, function, message):
    with pytest.raises(ValueError, match=message):
        jitgemm.vectorize(signature)(function)(np.ones((4, 2)))


def test_out_is_returned_and_cast(rng):
    a, x = make_integers(rng, (9, 3, 2), (9, 2))
    for out in (np.empty(a.shape, np.float32), np.empty(9, complex)), (None, np.empty(9)):
        results = assert_scales_columns(a, x, out=out)
        assert all(result is target for result, target in zip(results, out, strict=True) if target is not None)
    out = np.empty(2)
    assert apply_inverse(np.eye(2), x[0], out=out) is out
    assert apply_inverse(np.eye(2), x[0], out=(out,)) is out


def test_out_may_overlap_the_inputs(rng):
    a, x = make_integers(rng, (3001, 3, 2), (3000, 2))
    assert_scales_columns(a[:-1], x, out=(a[1:], x[::-1, 0]))
    assert_scales_columns(a[1:], x[0], out=(a[1:], x[:, 0]))


@pytest.mark.parametrize(
    ("others", "error"),
    [
        ([], ValueError),
        ([np.zeros(5)], ValueError),
        ([np.zeros((1, 4))], ValueError),
        ([np.broadcast_to(np.zeros(4), 4)], ValueError),
        ([np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,))], ValueError),
        ([np.zeros(4, int)], TypeError),
        ([[0.0] * 4], TypeError),
    ],
)
def test_invalid_out_is_rejected_before_any_write(others, error):
    out = np.zeros((4, 3, 2))
    with pytest.raises(error, match="out"):
        scale_columns(np.ones((4, 3, 2)), np.ones(2), out=(out, *others))
    assert not out.any()


def test_singular_item_raises_and_writes_nothing(rng):
    a, x, out = make_values(rng, (3000, 2, 2), float), np.ones(2), np.zeros((3000, 2))
    a[2345] = [[1, 2], [2, 4]]
    for options in {}, {"out": out}:
        with pytest.raises(np.linalg.LinAlgError):
            apply_inverse(a, x, **options)
    assert not out.any()


def test_suspect_items_have_the_results_of_numpy(rng):
    a, x = make_values(rng, (4, 1, 2, 2), float), make_values(rng, (3, 2), float)
    a[1] *= 1e-170
    a[2, 0, 0, 0] = np.nan
    expected = np.vectorize(np.linalg.solve, signature=apply_inverse.signature)(a, x)
    np.testing.assert_array_equal(apply_inverse(a, x)[1:3], expected[1:3])
    np.testing.assert_allclose(apply_inverse(a, x), expected, rtol=1e-13)


def test_bits_depend_on_neither_position_batch_size_nor_threads(rng):
    @jitgemm.vectorize("(n,n)->(n)")
    def compute(a):
        values, vectors = np.linalg.eigh(a)
        return vectors @ np.sin(values)

    a = make_values(rng, (20_000, 3, 3), float)
    a[::3] *= np.eye(3) + 1e-9  # these converge in fewer sweeps than their neighbors
    a[5] = 0  # NumPy computes this one
    jitgemm.set_num_threads(1)
    expected = compute(a)
    for selection in 0, 5, np.s_[3:6], np.s_[::3], rng.permutation(1000):
        assert compute(a[selection]).tobytes() == expected[selection].tobytes()
    jitgemm.set_num_threads(3)
    with ThreadPoolExecutor(2) as executor:
        assert {result.tobytes() for result in executor.map(compute, [a] * 4)} == {expected.tobytes()}
    if jitgemm.get_num_threads() > 1:
        assert_runs_in_parallel(partial(compute, a[6:]))


@pytest.mark.skipif(sys.platform == "win32", reason="the C library has another name")
def test_padding_lanes_set_no_floating_point_flag():
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    error_flags = 0x1D if platform.machine() == "x86_64" else 0x0F  # all but inexact
    divide = jitgemm.vectorize("(),()->()")(lambda x, y: np.log(x) / y)
    jitgemm.set_num_threads(1)

    def get_flags(x, y):
        divide(np.zeros(1000), np.zeros(1000))  # leaves zeros in the buffer
        library.feclearexcept(error_flags)
        divide(x, y)
        return library.fetestexcept(error_flags)

    assert get_flags(np.ones(3), np.zeros(3))
    for count in 1, 2, 3, 5, 17, 1001:
        assert not get_flags(np.ones(count), np.ones(count))
        assert not get_flags(np.ones((2, 1)), np.ones(count))


def test_function_is_traced_once_for_each_core_shape_and_dtype():
    traced_types = []
    factor = 2

    def scale(x):
        traced_types.append((x.shape, x.dtype))
        return factor * x

    function = jitgemm.vectorize("(n)->(n)")(scale)
    for shape, dtype in ((2,), "d"), ((5, 2), "d"), ((5, 2), "f"), ((5, 3), "f"), ((4, 1, 2), "d"):
        function(np.ones(shape, dtype))
    assert traced_types == [((2,), "d"), ((2,), "f"), ((3,), "f")]
    with assert_no_compilation():
        assert jitgemm.vectorize("(n)->(n)")(lambda y: 2 * y)(np.ones(2))[0] == 2
    factor = 3
    assert function(np.ones(2))[0] == 2
    assert jitgemm.vectorize("(n)->(n)")(scale)(np.ones(2))[0] == 3


def test_pickling():
    assert pickle.loads(pickle.dumps(apply_inverse)) is apply_inverse
    function = pickle.loads(pickle.dumps(jitgemm.vectorize("(n,n),(n)->(n)")(np.linalg.solve)))
    assert function(2 * np.eye(2), [2.0, 4]).tolist() == [1, 2]
    assert apply_inverse.__name__ == "apply_inverse"


def use_function_of_main_module():
    import pickle

    import cloudpickle
    import numba
    import numpy as np

    import jitgemm

    def compile_constant():
        return numba.njit(lambda: np.asarray(np.array([2.0])))()

    namespace = globals()
    namespace["compile_constant"] = compile_constant
    exec("import jitgemm\n@jitgemm.vectorize('()->(1)')\ndef double(x): return compile_constant() * x", namespace)
    functions = [pickle.loads(pickle.dumps(namespace["double"]))]
    data = cloudpickle.dumps(namespace["double"])
    del namespace["double"]  # as on a worker of Dask
    functions.append(pickle.loads(data))
    assert all(isinstance(function, jitgemm.VectorizedFunction) for function in functions)
    return [function(3.0).item() for function in functions] + compile_constant().tolist()


def test_function_of_main_module_pickles_and_may_initialize_numba():
    """Numba registers its overloads of `np.array` in its first compilation, which here is during the trace."""
    assert run_in_subprocess(use_function_of_main_module) == [6, 6, 2]


@pytest.mark.parametrize("chunks", [-1, 2, (3, 1, 2)])
def test_dask_operands_give_lazy_results(chunks, rng):
    a, x = make_integers(rng, (7, 3, 2), (4, 1, 2), dtype=np.float32)
    for operands in (
        (da.from_array(a, chunks), x),
        (a, da.from_array(x, chunks)),
        map(da.from_array, (a, x), (3, chunks)),
    ):
        np.testing.assert_equal(tuple(map(compute_and_check_chunks, scale_columns(*operands))), compute_expected(a, x))
    a = make_values(rng, (7, 2, 2), float)
    np.testing.assert_array_equal(
        compute_and_check_chunks(apply_inverse(da.from_array(a, chunks), [1, 2.0])), apply_inverse(a, [1, 2.0])
    )


def test_lists_and_labelled_operands(rng):
    a, x = make_integers(rng, (4, 3, 2), (4, 2))
    assert_scales_columns(a.tolist(), list(x))
    labelled = xarray.DataArray(a, dims=["item", "row", "column"])
    assert_scales_columns(labelled, xarray.DataArray(x, dims=["item", "column"]))
    with pytest.raises(ValueError, match="does not align"):
        scale_columns(labelled, xarray.DataArray(x, dims=["item", "row"]))


def test_torch_operands(rng):
    torch = pytest.importorskip("torch")
    a, x = map(torch.from_numpy, make_integers(rng, (4, 2, 2), (4, 2)))
    assert_scales_columns(a.mT, x)
    np.testing.assert_array_equal(jitgemm.linalg.solve(a, x[0]), jitgemm.linalg.solve(a.numpy(), x[0].numpy()))
    with pytest.raises(TypeError, match="x needs gradients"):
        scale_columns(a, x.requires_grad_())
