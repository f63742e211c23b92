"""NumPy's own tests of `matmul`, from its wheel, run on `batch_matmul`. Error messages are not compared."""

import numpy as np
import pytest
from numpy._core.tests import test_multiarray

from jitgemm import batch_matmul


class ModuleProxy:
    """A proxy for `module` in which the attributes in `overrides` are replaced."""

    def __init__(self, module, **overrides):
        vars(self).update(overrides, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


@pytest.fixture(autouse=True)
def _patch_numpy_tests(monkeypatch):
    def assert_raises(error, _message, function, *args, **kwargs):
        np.testing.assert_raises(error, function, *args, **kwargs)

    monkeypatch.setattr(test_multiarray, "np", ModuleProxy(np, matmul=batch_matmul))
    monkeypatch.setattr(
        test_multiarray, "pytest", ModuleProxy(pytest, raises=lambda error, match: pytest.raises(error))
    )
    monkeypatch.setattr(test_multiarray, "assert_raises_regex", assert_raises)


class TestMatmul(test_multiarray.TestMatmul):
    matmul = staticmethod(batch_matmul)
