"""`KernelKey`: selects a kernel variant, and identifies its machine code."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jitgemm.kernels.prepacked import PanelFormat
from jitgemm.targets import CpuTarget


@dataclass(frozen=True)
class KernelKey:
    """Everything about a call, other than shapes and strides, that its machine code depends on."""

    target: CpuTarget
    a: np.dtype
    b: np.dtype
    result: np.dtype
    out: np.dtype
    c: np.dtype | None = None
    activation: str | None = None
    conjugate_a: bool = False
    conjugate_b: bool = False
    has_zero_points: bool = False  # the product is MatMulInteger or QLinearMatMul
    b_format: PanelFormat | None = None  # of a prepacked B
    is_small_k: bool = False  # interleaving operands for a dot-product instruction would cost more than it saves
