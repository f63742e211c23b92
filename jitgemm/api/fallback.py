"""The epilogue of `gemm` through NumPy, for the dtypes that have no kernel: objects and long doubles."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def _compute_sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x >= 0 else math.exp(x) / (1 + math.exp(x))


_GATES: dict[str, Callable[[float], float]] = {
    "gelu": lambda x: math.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: _compute_sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)),
    "silu": _compute_sigmoid,
}


def _apply_gate(activation: str, x: Any) -> Any:
    gate = _GATES[activation](float(x))
    return x * gate if gate else 0.0  # an infinite x must not be multiplied by 0


def apply_epilogue_with_numpy(
    y: Any, c: np.ndarray | None, alpha: complex, beta: complex, activation: str | None, dtype: np.dtype
) -> Any:
    if alpha != 1:
        y = alpha * y
    if c is not None and beta != 0:
        y = y + beta * c.astype(dtype)
    if activation == "relu":
        y = np.maximum(y, 0)
    elif activation is not None:
        with np.errstate(all="ignore"):  # the gate saturates
            y = np.vectorize(partial(_apply_gate, activation), [dtype])(y)[()]
    return y
