from importlib import metadata

import pytest

from tests.support.process import run_in_subprocess


@pytest.fixture(params=["tbb", "workqueue"])
def layer_environment(request):
    """The environment variables that select four threads on one of Numba's threading layers.

    By default there is one layer for each executor. A test that forks adds "omp", whose pool aborts in a child.
    """
    if request.param == "tbb" and not any(metadata.distributions(name="tbb")):
        pytest.skip("there is no TBB for this platform")
    if request.param == "omp":
        pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    return {"NUMBA_THREADING_LAYER": request.param, "NUMBA_NUM_THREADS": 4}


@pytest.fixture(scope="session")
def numba_cache_directory(tmp_path_factory):
    """A Numba cache directory in which an earlier process stored a user's compiled functions."""

    def populate_cache():
        import numpy as np

        from tests.support import cached_callers

        a = np.ones((2, 3, 3), np.float32)
        assert cached_callers.sum_in_prange(10) == 45
        return [f(a, a[0]).sum().item() for f in (cached_callers.multiply, cached_callers.multiply_in_prange)]

    directory = tmp_path_factory.mktemp("numba")
    assert run_in_subprocess(populate_cache, NUMBA_CACHE_DIR=directory) == [54, 54]
    return directory
