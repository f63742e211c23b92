import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jitgemm import batch_matmul, describe, gemm, pack, plan, set_num_threads
from tests.support.dispatcher import assert_no_compilation
from tests.support.operands import LAYOUTS, assert_still_poisoned, make_poisoned_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close


def check_that_calls_never_compile():
    rng = np.random.default_rng(0)
    for dtype, k, n, is_packed, has_c in [
        ("float32", 4, 3, False, False),
        ("float32", 700, 130, False, True),
        ("float32", 9000, 2, False, False),
        ("bfloat16", 70, 3, True, True),
        ("int8", 70, 3, False, False),
    ]:
        b = make_random_array(rng, (k, n), dtype)
        c = make_random_array(rng, (n,), dtype) if has_c else None
        set_num_threads(1)
        planned = plan(np.ones((2, 5, k), dtype), pack(b) if is_packed else b, c)
        set_num_threads(2)
        with assert_no_compilation():
            for (batch, m), layout in itertools.product([(1, 1), (0, 3), (2, 5), (19, 2), (1, 60)], LAYOUTS.values()):
                a, out = (
                    layout(make_random_array(rng, (batch, m, k), dtype)),
                    layout(make_poisoned_array((batch, m, n), dtype)),
                )
                b_operand = pack(b) if is_packed else layout(b)
                assert_matmul_close(planned(a, b_operand, c), a, b, c)
                assert_matmul_close(planned(a, b_operand, c, alpha=2, beta=3, out=out), a, b, c, alpha=2, beta=3)


def test_planned_calls_never_compile_for_any_sizes_strides_and_scalars():
    """Runs in a new process, where no other test has loaded a kernel that `plan` fails to load."""
    script = "from tests.api.test_plan import *; check_that_calls_never_compile()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_plan_from_shapes_stores_options(rng):
    options = {"alpha": 0.5, "beta": 2, "transpose_a": True, "transpose_b": True, "activation": "relu"}
    planned = plan((3, 7, 5), (9, 7), (9,), **options)
    a, b, c = (make_random_array(rng, shape) for shape in ((4, 7, 6), (9, 7), (9,)))
    assert planned.product == describe((3, 7, 5), (9, 7), (9,), transpose_a=True, transpose_b=True)
    assert_bitwise_equal(planned(a, b, c), gemm(a, b, c, **options))
    assert_bitwise_equal(planned(a, b, c, alpha=0, beta=-1), gemm(a, b, c, **options | {"alpha": 0, "beta": -1}))


def test_plan_created_with_beta_zero_reads_c_for_nonzero_beta(rng):
    a, b, c = make_random_array(rng, (3, 6, 6))
    planned = plan(a, b, c, beta=0)
    assert_matmul_close(planned(a, b, make_poisoned_array((6, 6))), a, b)
    assert_matmul_close(planned(a, b, c, beta=1), a, b, c)


def test_plan_with_scalar_c_accepts_any_python_scalar(rng):
    a = make_random_array(rng, (3, 3))
    assert_matmul_close(plan(a, a, 0.5)(a, a, 2), a, a, 2)


def test_complex_plan_stays_complex_with_real_alpha():
    one = np.ones((1, 1), np.float32)
    assert_bitwise_equal(plan(one, one, alpha=1j)(one, one, alpha=2), np.complex64([[2]]))


def test_planning_does_not_write_out_and_calls_may_run_in_place(rng):
    a, out = make_random_array(rng, (6, 6)), make_poisoned_array((6, 6))
    planned, expected = plan(a, a, out=out), batch_matmul(a, a)
    assert_still_poisoned(out)
    assert planned(a, a, out=a) is a
    assert_bitwise_equal(a, expected)


def test_plan_for_empty_batch_accepts_nonempty_batch(rng):
    planned, a = plan((0, 4, 4), (4, 4)), make_random_array(rng, (5, 4, 4))
    assert "empty" in repr(planned)
    with assert_no_compilation():
        assert_matmul_close(planned(a, a[0]), a, a[0])


def test_plan_prints_kernel_and_selection_reason():
    planned = plan((3, 200, 300), (3, 300, 400))
    for substring in (planned.kernel, "float32", "3 x (200 x 300 @ 300 x 400)", "why: "):
        assert substring in str(planned)


def make_ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"a": make_ones(2, 3, 4, dtype="f8")}, TypeError, "a has dtype float64.*float32"),
        ({"a": make_ones(2, 3, 4, dtype=">f4")}, TypeError, "a has dtype >f4"),
        ({"a": make_ones(2, 3, 4, dtype="i4")}, TypeError, "a has dtype int32"),
        ({"a": make_ones(2, 3, 4, dtype="f2").tolist()}, TypeError, "a has dtype float64"),
        ({"b": make_ones(4, 5, dtype="f2")}, TypeError, "b has dtype float16"),
        ({"c": make_ones(5, dtype="f2")}, TypeError, "c has dtype float16"),
        ({"a": make_ones(2, 3, 4, dtype="O"), "out": None}, TypeError, "a has dtype object"),
        ({"out": make_ones(2, 3, 5, dtype="f8")}, TypeError, "out has dtype float64"),
        ({"b": pack(make_ones(4, 5))}, TypeError, "b must not be a Packed"),
        ({"alpha": 1j, "out": None}, TypeError, "complex64"),
        ({"c": None}, ValueError, "with a c"),
        ({"c": make_ones(4)}, ValueError, "c of shape"),
        ({"a": make_ones(2, 3, 6)}, ValueError, "K is 6"),
        ({"a": make_ones(2, 3, 6), "b": make_ones(6, 5)}, ValueError, r"\(2, 3, 6\).*do not match"),
        ({"b": make_ones(4, 1), "c": make_ones(1), "out": None}, ValueError, r"\(4, 1\).*do not match"),
        ({"b": make_ones(2, 4, 5)}, ValueError, "do not match"),
        ({"a": make_ones(3, 4), "out": None}, ValueError, "do not match"),
        ({"a": make_ones(2, 4, 4)}, ValueError, "out has shape"),
    ],
)
def test_incompatible_operands_are_rejected(overrides, error, message):
    operands = {"a": make_ones(2, 3, 4), "b": make_ones(4, 5), "c": make_ones(5), "out": make_poisoned_array((2, 3, 5))}
    planned = plan(**operands)
    planned(**operands | {"out": make_ones(2, 3, 5)})
    with assert_no_compilation(), pytest.raises(error, match=message):
        planned(**operands | overrides)
    assert_still_poisoned(operands["out"])


def test_plan_for_packed_b_without_c_rejects_unpacked_b_and_c():
    a = make_ones(3, 3)
    planned = plan(a, pack(a))
    with pytest.raises(TypeError, match="b must be a Packed"):
        planned(a, a)
    with pytest.raises(ValueError, match="without a c"):
        planned(a, pack(a), a)


@pytest.mark.parametrize("dtype", [object, np.longdouble])
@pytest.mark.parametrize("name", ["a", "c", "out"])
def test_dtypes_without_kernel_cannot_be_planned(name, dtype):
    with pytest.raises(TypeError, match=f"no kernel.*{name} of dtype {np.dtype(dtype)}"):
        plan(**{"a": (2, 2), "b": (2, 2), name: make_ones(2, 2, dtype=dtype)})
