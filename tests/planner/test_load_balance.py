"""The simulated scaling to more cores than a test machine has."""

import numpy as np
import pytest

from jitgemm import batch_matmul
from tests.support.dispatcher import plan_descriptor, use_cpu_target
from tests.support.scheduling import compute_imbalance

SHAPES = [
    ((1024, 1024), (1024, 1024)),
    ((606, 1447), (1447, 1164)),
    ((4, 8192), (8192, 4096)),
    ((100, 60_000), (60_000, 90)),
    ((6, 6, 378, 378), (6, 6, 378, 32)),
    ((72, 146, 80), (72, 80, 146)),
    ((400, 67, 62), (400, 62, 57)),
    ((1_000_000, 4, 4), (1_000_000, 4, 4)),
    ((3000, 50, 64), (64, 40)),
    ((1100, 1200), None),
    ((900, 500), None),
]


@pytest.mark.parametrize("thread_count", [8, 16, 64])
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_busiest_thread_is_within_15_percent_of_the_mean(a_shape, b_shape, thread_count):
    a = np.empty(a_shape, np.float32)
    b = a.mT if b_shape is None else np.empty(b_shape, np.float32)
    with use_cpu_target("avx2"):
        assert compute_imbalance(plan_descriptor(batch_matmul, a, b, thread_limit=thread_count), thread_count) <= 1.15
