"""NumPy's own tests of `linalg`, from its wheel, run on `jitgemm.linalg` with kernels for single matrices too."""

import numpy as np
import pytest
from numpy.linalg.tests import test_linalg

from jitgemm import linalg
from jitgemm.linalg import Factorization
from tests.api.test_numpy_suite import ModuleProxy

MAX_ORDER = 3  # bounds the compilation time


@pytest.fixture(autouse=True)
def _patch_numpy_tests(monkeypatch):
    has_kernel = Factorization.has_kernel
    monkeypatch.setattr(
        Factorization, "has_kernel", lambda self, a, b=None: has_kernel(self, a, b, 1) and a.shape[-1] <= MAX_ORDER
    )
    proxy = ModuleProxy(np.linalg, **{name: getattr(linalg, name) for name in linalg.__all__})
    monkeypatch.setattr(test_linalg, "linalg", proxy)
    monkeypatch.setattr(test_linalg, "np", ModuleProxy(np, linalg=proxy))


TestSolve = test_linalg.TestSolve
TestInv = test_linalg.TestInv
TestDet = test_linalg.TestDet
TestCholesky = test_linalg.TestCholesky
TestEigh = test_linalg.TestEigh
TestEighCases = test_linalg.TestEighCases
TestEigvalsh = test_linalg.TestEigvalsh
TestEigvalshCases = test_linalg.TestEigvalshCases
test_byteorder_check = test_linalg.test_byteorder_check
test_generalized_raise_multiloop = test_linalg.test_generalized_raise_multiloop
test_unsupported_commontype = test_linalg.test_unsupported_commontype
