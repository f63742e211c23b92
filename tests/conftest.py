import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import jitgemm

pytest.register_assert_rewrite("tests.support")

# The same examples on every run. A first call compiles, so there is no deadline.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    for name in ("leaks_references", "slow", "thread_unsafe", "valgrind_error"):
        config.addinivalue_line("markers", f"{name}: in the module of NumPy's own matmul tests")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _restore_thread_count():
    thread_count = jitgemm.get_num_threads()
    yield
    jitgemm.set_num_threads(thread_count)
