"""The dtype of a product. The rules are NumPy's, with bfloat16 added."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, TypeAlias, get_args

import numpy as np

Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu"]
ACTIVATIONS = (None, *get_args(Activation))  # users' cached `@njit` functions contain indices into this
_resolve_matmul_dtypes = np.matmul.resolve_dtypes


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_real_float(dtype: np.dtype) -> bool:
    """Whether this is float64, float32 or a half type."""
    return (dtype.kind == "f" and has_kernel(dtype)) or is_bfloat16(dtype)


def has_kernel(dtype: np.dtype) -> bool:
    return (dtype.kind in "biufc" and dtype.char in "?bBhHiIlLqQefdFD") or is_bfloat16(dtype)


def _as_numpy_dtype(dtype: np.dtype) -> np.dtype:
    """bfloat16 casts as any other float does, but NumPy does not classify it as one."""
    return np.dtype(np.float32) if is_bfloat16(dtype) else dtype


def check_cast(name: str, source: np.dtype, target_name: str, target: np.dtype) -> None:
    if not np.can_cast(_as_numpy_dtype(source), _as_numpy_dtype(target), "same_kind"):
        raise TypeError(f"cannot cast {name} from {source} to {target_name} {target} under the 'same_kind' rule")


def promote_dtypes(a: np.dtype, b: np.dtype, names: str) -> np.dtype:
    if is_bfloat16(a) and is_bfloat16(b):
        return np.dtype(a.type)
    try:
        return _resolve_matmul_dtypes((a, b, None))[2]
    except TypeError:
        raise TypeError(f"no matrix product is defined for {names} of dtypes {a} and {b}") from None


@lru_cache(1024, typed=True)  # long and long long are equal dtypes, but give different scalars
def get_result_dtype(
    a: np.dtype, b: np.dtype, c: np.dtype | None = None, dtype: np.dtype | None = None, has_complex_scalar: bool = False
) -> np.dtype:
    """`has_complex_scalar` says that alpha or beta is complex."""
    scalar = np.dtype(np.complex64) if has_complex_scalar else None
    if dtype is None:
        result = promote_dtypes(a, b, "a and b")
        result = result if c is None else promote_dtypes(result, c, "a @ b and c")
        return result if scalar is None else promote_dtypes(result, scalar, "a @ b and alpha")
    result = promote_dtypes(dtype, dtype, "dtype=, with operands")
    for name, source in (("a", a), ("b", b), ("c", c), ("alpha or beta", scalar)):
        if source is not None:
            check_cast(name, source, "dtype", result)
    return result


def promote_with_python_number(dtype: np.dtype, number: complex) -> np.dtype:
    """A Python number changes a dtype's kind, but never its precision."""
    if is_bfloat16(dtype) and not isinstance(number, complex):
        return dtype
    return np.result_type(_as_numpy_dtype(dtype), type(number)(0))


def get_canonical_activation(activation: object) -> Activation | None:
    """Return the entry of ACTIVATIONS that equals `activation`."""
    if not isinstance(activation, str | None) or activation not in ACTIVATIONS:
        error_type = ValueError if isinstance(activation, str) else TypeError
        raise error_type(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {activation!r:.100}")
    return ACTIVATIONS[ACTIVATIONS.index(activation)]


def check_epilogue(result: np.dtype, activation: str | None) -> None:
    get_canonical_activation(activation)
    if result.kind == "b":
        raise TypeError("gemm cannot give a bool result: use batch_matmul, or pass an integer dtype")
    if activation and (result.kind == "c" or (activation != "relu" and result.kind in "iu")):
        raise TypeError(f"activation {activation!r} is not defined for {result}")


def get_real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a complex number's components, or any other dtype itself."""
    return np.empty(0, dtype).real.dtype


def get_accumulator_dtype(result: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if result == np.float16 or is_bfloat16(result) else result
