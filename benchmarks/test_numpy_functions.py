"""NumPy's other products, compared with jitgemm's functions of the same name and with NumPy's patched loops."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import jitgemm
from jitgemm.bench.operands import Operand
from jitgemm.bench.operations import ExpectedResult, make_arrays

CASES = [
    ("matmul", (4, 4), (4, 4)),
    ("matmul", (20_000, 4, 4), (20_000, 4, 4)),
    ("matmul", (500, 500), (500, 500)),
    ("matvec", (30_000, 6, 6), (30_000, 6)),
    ("vecmat", (30_000, 6), (30_000, 6, 6)),
    ("vecdot", (200_000, 3), (200_000, 3)),
    ("vecdot", (2000, 384), (384,)),
    ("tensordot", (40, 30, 20), (30, 20, 50)),
]


@pytest.mark.parametrize("library", ["jitgemm", "numpy", "patched"])
@pytest.mark.parametrize(("name", "a_shape", "b_shape"), CASES, ids=str)
def test_function(measure_call, name, a_shape, b_shape, library):
    operands = Operand(a_shape), Operand(b_shape)
    a, b = make_arrays(*operands)
    function = getattr(np, name)
    expected = ExpectedResult.allow_rounding(function(a.astype(np.float64), b), a.dtype)
    if library == "jitgemm":
        function = jitgemm.batch_matmul if name == "matmul" else getattr(jitgemm, name)
    with jitgemm.patch_numpy() if library == "patched" else nullcontext():
        assert expected.matches(function(a, b))
        measure_call(partial(function, a, b), "{} of {} and {}".format(name, *operands), specialize=library != "numpy")
