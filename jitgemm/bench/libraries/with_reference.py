"""The plain kernel that `JITGEMM_CPU=reference` selects. It shows what the tuned kernels gain, and is not a peer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jitgemm.bench.libraries import Variant
from jitgemm.kernels.reference import reference_matmul


def get_matmul_variants(a: np.ndarray, b: np.ndarray) -> Iterator[Variant]:
    yield "reference_matmul", lambda: reference_matmul(a, b)
