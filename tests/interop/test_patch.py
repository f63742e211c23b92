import itertools
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitgemm
from jitgemm.dispatch.loader import KernelLoader
from jitgemm.interop.numpy import patch as numpy_patch
from jitgemm.interop.numpy.ufunc_loop import LOOP_TABLE, NO_SITE
from tests.support.patching import record_numpy_loop_calls
from tests.support.process import run_in_subprocess

CORE_SHAPES = {
    "matmul": ((5, 7), (7, 3)),
    "matvec": ((5, 7), (7,)),
    "vecmat": ((7,), (7, 3)),
    "vecdot": ((7,), (7,)),
}
UFUNC_NAMES = [name for name in CORE_SHAPES if hasattr(np, name)]
BATCH_SIZE = 201  # large enough that NumPy keeps no product of CORE_SHAPES


@pytest.fixture(autouse=True)
def _unpatch_afterwards():
    yield
    jitgemm.unpatch_numpy()


def make_operand(rng, shape, dtype):
    """Small integers, whose products are exact in every dtype."""
    real, imaginary = rng.integers(-3, 4, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def make_operands(rng, name, dtype):
    return [make_operand(rng, (BATCH_SIZE, *shape), dtype) for shape in CORE_SHAPES[name]]


def reaches_kernels(function, *args):
    """Whether `function(*args)` asks for a call site, which a loop does before it first runs a kernel."""
    for loop in LOOP_TABLE.loops:
        loop.site = NO_SITE
    function(*args)
    return any(loop.site != NO_SITE for loop in LOOP_TABLE.loops)


def is_patched():
    a = np.ones((BATCH_SIZE, 3, 3))
    return reaches_kernels(np.matmul, a, a)


def get_warnings(function, *args):
    with warnings.catch_warnings(record=True) as records, np.errstate(all="warn"):
        warnings.simplefilter("always")
        function(*args)
    return [str(record.message) for record in records]


def test_patch_takes_effect_at_once_and_twice_is_harmless():
    assert not is_patched()
    jitgemm.patch_numpy()
    jitgemm.patch_numpy()
    assert is_patched()
    assert np.array_equal(np.eye(2) @ np.eye(2), np.eye(2))  # NumPy's own loop is still reachable
    jitgemm.unpatch_numpy()
    assert not is_patched()
    jitgemm.unpatch_numpy()
    assert not is_patched()


def test_context_manager_restores_previous_state():
    with jitgemm.patch_numpy():
        with jitgemm.patch_numpy():
            assert is_patched()
        assert is_patched()
    assert not is_patched()
    with pytest.raises(ZeroDivisionError), jitgemm.patch_numpy():
        raise ZeroDivisionError
    assert not is_patched()


@pytest.mark.parametrize("dtype", "?bBhHiIlLqQefdFD")
def test_every_dtype_with_a_kernel_is_patched(rng, dtype):
    a, b = make_operands(rng, "matmul", dtype)
    expected = a @ b
    jitgemm.patch_numpy()
    assert reaches_kernels(np.matmul, a, b)
    np.testing.assert_array_equal(a @ b, expected, strict=True)


@pytest.mark.parametrize("dtype", [object, np.longdouble])
def test_other_dtypes_stay_with_numpy(rng, dtype):
    jitgemm.patch_numpy()
    assert not reaches_kernels(np.matmul, *make_operands(rng, "matmul", dtype))


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
@pytest.mark.parametrize("name", UFUNC_NAMES)
def test_ufuncs_equal_numpy_for_all_layouts(rng, name, dtype):
    ufunc = getattr(np, name)
    layouts = (
        lambda x: x,
        np.asfortranarray,
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: np.stack([x, x], 1).swapaxes(0, 1),
    )
    operands = make_operands(rng, name, dtype)
    for make_a, make_b in itertools.product(layouts, repeat=2):
        a, b = make_a(operands[0]), make_b(operands[1])
        expected = ufunc(a, b)
        out = np.zeros((*expected.shape, 2), dtype)
        with jitgemm.patch_numpy():
            np.testing.assert_array_equal(ufunc(a, b), expected, strict=True)
            ufunc(a, b, out=out[..., 0])
        np.testing.assert_array_equal(out, np.stack([expected, np.zeros_like(expected)], -1))
    with jitgemm.patch_numpy():
        assert reaches_kernels(ufunc, *operands)


def test_bits_equal_batch_matmul_in_every_thread(rng):
    a, b = rng.standard_normal((2, 50, 9, 300), np.float32)
    expected = jitgemm.batch_matmul(a, b.mT)
    jitgemm.patch_numpy()
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(x, expected) for x in pool.map(lambda _: a @ b.mT, range(16)))
    gram = a @ a.mT
    assert np.array_equal(gram, gram.mT)


def test_patching_while_another_thread_multiplies(rng):
    a, b = make_operands(rng, "matmul", np.float64)
    expected, is_done = a @ b, threading.Event()

    def multiply():
        is_correct = True
        while is_correct and not is_done.is_set():
            is_correct = np.array_equal(a @ b, expected)
        return is_correct

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(multiply)
        try:
            for _ in range(200):
                with jitgemm.patch_numpy():
                    np.matmul(a, b)
        finally:
            is_done.set()
    assert future.result()


def test_numpy_still_handles_subclasses_and_options(rng):
    class Tagged(np.ndarray):
        pass

    def multiply_in_place(a):
        a @= a
        return a

    a = make_operand(rng, (BATCH_SIZE, 4, 4), np.float64)
    calls = (
        lambda: a.view(Tagged) @ a,
        lambda: np.matmul(a.T, a, axes=[(0, 1), (1, 2), (0, 2)]),
        lambda: np.matmul(a, a, dtype=np.float32, casting="unsafe"),
        lambda: a.astype(">f8") @ a.astype(np.int8),
        lambda: multiply_in_place(a.copy()),
    )
    for call in calls:
        expected = call()
        with jitgemm.patch_numpy():
            assert reaches_kernels(call)
            assert type(call()) is type(expected)
            np.testing.assert_array_equal(call(), expected, strict=True)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype"),
    [
        ((2, 2), (2, 2), "d"),
        ((200, 200), (200, 200), "f"),
        ((200, 200), (200,), "d"),
        ((5000,), (5000,), "D"),
        ((4, 4), (4, 4), "l"),
        ((1000, 3, 3), (1000, 3, 1), "q"),
        ((5000,), (5000,), "?"),
        ((500, 3, 0), (500, 0, 3), "d"),
    ],
)
def test_numpy_keeps_the_cases_that_it_wins(a_shape, b_shape, dtype):
    jitgemm.patch_numpy()
    assert not reaches_kernels(np.matmul, np.ones(a_shape, dtype), np.ones(b_shape, dtype))


@pytest.mark.parametrize("dtype", "efdF")
def test_finite_data_gives_no_warning(rng, dtype):
    jitgemm.patch_numpy()
    for value in (np.inf, np.finfo(dtype).max, np.finfo(dtype).tiny):
        for m, k, n in [(3, 3, 3), (1, 17, 1), (5, 7, 19), (33, 18, 1)]:
            dirty = np.full((BATCH_SIZE, 2 * k, 40), value, dtype)
            with np.errstate(all="ignore"):
                np.matmul(dirty.mT, dirty[..., ::2])  # leaves `value` in the scratch memory
            a, b = dirty[:, :k, :m].mT, make_operand(rng, (BATCH_SIZE, n, k), dtype).mT
            a[...] = 2
            assert get_warnings(np.matmul, a, b) == []


@pytest.mark.parametrize("dtype", "efdF")
@pytest.mark.parametrize("batch_shape", [(BATCH_SIZE,), (30_000,), (3, BATCH_SIZE)])
@pytest.mark.parametrize("matrix_index", [0, -1])
def test_overflow_and_invalid_operation_are_reported(dtype, batch_shape, matrix_index):
    """The large batch uses worker threads. With two batch axes, NumPy calls the loop several times."""
    a, b = np.ones((*batch_shape, 3, 3), dtype), np.ones((batch_shape[-1], 3, 3), dtype)
    a_matrix = a[(matrix_index,) * len(batch_shape)]
    a_matrix[2] = np.finfo(dtype).max
    expected = get_warnings(np.matmul, a, b)
    jitgemm.patch_numpy()
    assert "overflow encountered in matmul" in expected
    assert get_warnings(np.matmul, a, b) == expected
    a_matrix[2] = np.inf, -np.inf, 0
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError, match="invalid value encountered in matmul"):
        np.matmul(a, b)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("shape", [(BATCH_SIZE, 3, 3), (BATCH_SIZE, 19, 19)])
def test_propagated_infinity_or_nan_gives_no_warning(value, shape):
    a = np.ones(shape)
    a[-1, -1, -1] = value
    jitgemm.patch_numpy()
    assert get_warnings(np.matmul, a, np.ones(shape)) == []


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize("shape", [(3, 3, 3), (5, 7, 19), (1, 17, 1), (9, 4, 1)])
def test_special_values_and_warnings_are_numpys(rng, dtype, shape):
    m, k, n = shape
    for values in [(np.nan, np.inf), (np.inf, 1), (1, -np.inf), (np.nan, np.nan)]:
        a = (1 + rng.integers(3, size=(BATCH_SIZE, m, k))).astype(dtype)
        b = np.full((BATCH_SIZE, k, n), 1 + 1j if np.dtype(dtype).kind == "c" else 1, dtype)
        a[3, -1, -1], b[7, -1, -1] = values
        with np.errstate(all="ignore"):
            expected = a @ b
        expected_warnings = get_warnings(np.matmul, a, b)
        with jitgemm.patch_numpy(), np.errstate(all="ignore"):
            assert reaches_kernels(np.matmul, a, b)
            np.testing.assert_array_equal((a @ b).view(dtype.lower()), expected.view(dtype.lower()))
            actual_warnings = get_warnings(np.matmul, a, b)
        # A BLAS may also warn about the padding lanes of its own real kernels.
        assert actual_warnings == expected_warnings or (dtype in "fd" and not actual_warnings)


@pytest.mark.parametrize("failing_function", ["_make_site", "load_kernels"])
def test_failed_compilation_falls_back_and_is_not_repeated(rng, monkeypatch, failing_function):
    attempts = []

    def fail(*args):
        attempts.append(args)
        raise RuntimeError("compilation failed")

    a, b = make_operands(rng, "matmul", np.float64)
    expected = a @ b
    monkeypatch.setattr(numpy_patch, "_sites", {})
    monkeypatch.setattr("jitgemm.dispatch.gemm.site.get_kernel_loader", KernelLoader)  # with no kernel loaded
    monkeypatch.setattr(KernelLoader if failing_function == "load_kernels" else numpy_patch, failing_function, fail)
    with jitgemm.patch_numpy():
        assert np.array_equal(a @ b, expected)
        assert np.array_equal(a @ b, expected)
    assert len(attempts) == 1


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, TimeoutError, SystemExit])
@pytest.mark.parametrize("interrupted_function", ["_make_site", "load_kernels"])
def test_exception_of_signal_handler_during_first_call_propagates(
    monkeypatch, request, error_type, interrupted_function
):
    owner = KernelLoader if interrupted_function == "load_kernels" else numpy_patch
    original = getattr(owner, interrupted_function)

    def raise_error(*args):
        raise error_type("from the handler")

    def interrupt(*args):
        monkeypatch.setattr(owner, interrupted_function, original)
        signal.raise_signal(signal.SIGTERM)
        return original(*args)

    previous_handler = signal.signal(signal.SIGTERM, raise_error)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, previous_handler))
    monkeypatch.setattr(numpy_patch, "_sites", {})
    monkeypatch.setattr("jitgemm.dispatch.gemm.site.get_kernel_loader", KernelLoader)  # with no kernel loaded
    monkeypatch.setattr(owner, interrupted_function, interrupt)
    a = np.ones((4, BATCH_SIZE, 3, 3))[:, ::2]  # NumPy calls the loop several times
    with jitgemm.patch_numpy():
        with pytest.raises(error_type, match="from the handler"):
            np.matmul(a, a)
        with record_numpy_loop_calls() as calls:
            assert (a @ a == 3).all()
    assert not calls


def count_loaded_code():
    """Return the counts of sites and of specialized kernels: after patching, and after a shape has become hot."""
    import numpy as np

    import jitgemm
    from jitgemm.dispatch.specialization import specializer
    from jitgemm.interop.numpy import patch as numpy_patch

    specializer.COMPILE_SECONDS = specializer.SPECIALIZATION.initial_threshold_nanoseconds = 0
    jitgemm.patch_numpy()
    counts = [[len(numpy_patch._sites), len(specializer._kernels)]]
    a = np.random.default_rng(0).standard_normal((1000, 4, 4))
    assert len({(a @ a).tobytes() for _ in range(10)}) == 1
    return [*counts, [len(numpy_patch._sites), len(specializer._kernels)]]


@pytest.mark.parametrize(("setting", "kernel_count"), [(None, 1), ("0", 0)])
def test_sites_are_created_on_first_use_and_hot_shapes_are_specialized(setting, kernel_count):
    assert run_in_subprocess(count_loaded_code, JITGEMM_SPECIALIZE=setting) == [[0, 0], [1, kernel_count]]


@pytest.mark.parametrize("dtype", "fd")
def test_short_last_batch_axis_runs_on_the_scalar_loop(rng, dtype):
    for m, k, n in itertools.product([1, 2, 3], range(1, 7), [1, 3]):
        a, b = make_operand(rng, (5, 4, k, m), dtype).mT, make_operand(rng, (5, 1, k, 2 * n), dtype)[..., ::-2]
        expected = a @ b
        with jitgemm.patch_numpy(), record_numpy_loop_calls() as calls:
            np.testing.assert_array_equal(a @ b, expected, strict=True)
            np.testing.assert_array_equal(np.vecdot(a, b[..., None, :, 0]), expected[..., 0], strict=True)
            a[0, 0] = b[0, 0] = np.finfo(dtype).max
            assert get_warnings(np.matmul, a, b) == ["overflow encountered in matmul"]
        assert not calls
