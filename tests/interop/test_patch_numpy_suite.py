"""NumPy's own tests of its product ufuncs, from its wheel, run while patched."""

import pytest
from numpy._core.tests import test_multiarray, test_ufunc

import jitgemm
from jitgemm.interop.numpy.ufunc_loop import LOOP_TABLE
from tests.support.patching import record_numpy_loop_calls


@pytest.fixture(autouse=True)
def _patch_numpy():
    """Most operands in these tests are so small that NumPy's loop would keep them by default."""
    with jitgemm.patch_numpy():
        for loop in LOOP_TABLE.loops:
            loop.traits.min_volume = 0
        with record_numpy_loop_calls() as calls:
            yield
    assert not calls


class TestMatmul(test_multiarray.TestMatmul):
    pass


class TestMatmulOperator(test_multiarray.TestMatmulOperator):
    pass


class TestMatmulInplace(test_multiarray.TestMatmulInplace):
    pass


TestVectorProducts = type(
    "TestVectorProducts",
    (),
    {name: test for name, test in vars(test_ufunc.TestUfunc).items() if name.startswith(("test_vec", "test_matvec"))},
)
