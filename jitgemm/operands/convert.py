"""Converts array-likes to ndarrays, and rejects those whose mask, unit or derivative would be dropped.

No array library is imported here: an instance of its types can exist only after the caller has imported it.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from jitgemm.jit.lock import import_lazily
from jitgemm.operands.nested import iterate_leaves
from jitgemm.spec.shapes import check_no_self_overlap, get_layout

READ_ONLY = "out is read-only"
_DLPACK_HOST_DEVICES = (1, 3, 11)  # kDLCPU, kDLCUDAHost, kDLROCMHost
_UNIT_ATTRIBUTES = ("unit", "units")  # astropy, scipp and OpenMM; pint, unyt and quantities
_DIMENSIONLESS_UNITS = ("", "dimensionless")


def is_instance(x: object, module: str, name: str) -> bool:
    """`isinstance(x, module.name)` without importing `module`."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def as_array(name: str, x: Any) -> np.ndarray:
    """Return the argument `name` as a plain ndarray, without a copy if its memory can be viewed."""
    if type(x) is np.ndarray:
        return x
    if is_instance(x, "torch", "Tensor"):
        _check_torch_tensor(name, x)
        return _view_torch_tensor(name, x)
    check_convertible(name, x)
    if hasattr(type(x), "__dlpack__") and not hasattr(type(x), "__array__"):
        try:
            return np.from_dlpack(x)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{name} is a DLPack array that NumPy cannot view: {error}") from None
    try:
        array = np.asanyarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if array is not x:  # `__array__` may return a subclass, as a netCDF variable returns a masked array
        check_convertible(name, array)
    return np.asarray(array)


def check_convertible(name: str, x: object) -> None:
    """Raise TypeError if `x`, or an array nested in a sequence `x`, is not fully represented by an ndarray."""
    for leaf in iterate_leaves(x):
        leaf_name = name if leaf is x else f"an element of {name}"
        if is_instance(leaf, "torch", "Tensor"):
            _check_torch_tensor(leaf_name, leaf)
        else:
            _check_values_only(leaf_name, leaf)
            _check_dense_on_cpu(leaf_name, leaf)


def _get_declared_attribute(x: object, attribute: str) -> object:
    """Return None for an attribute that only `__getattr__` supplies, such as a DataFrame column named "unit"."""
    is_declared = hasattr(type(x), attribute) or attribute in getattr(x, "__dict__", ())
    value = getattr(x, attribute, None) if is_declared else None
    return None if callable(value) else value


def _check_values_only(name: str, x: Any) -> None:
    if _get_declared_attribute(x, "mask") is not None:
        raise TypeError(f"{name} is a masked array, whose mask would be ignored: replace it by its filled(0)")
    # A pandas extension array has its unit in its dtype.
    dtypes = x.dtypes if is_instance(x, "pandas", "DataFrame") else [getattr(x, "dtype", None)]
    for unit_source in (x, *(dtype for dtype in dtypes if not isinstance(dtype, np.dtype | None))):
        for attribute in _UNIT_ATTRIBUTES:
            unit = _get_declared_attribute(unit_source, attribute)
            if unit is not None and str(unit) not in _DIMENSIONLESS_UNITS:
                raise TypeError(f"{name} has the unit '{unit}', which would be ignored: pass its magnitude instead")
    if is_instance(x, "xarray", "DataArray") or is_instance(x, "xarray", "Variable"):
        check_convertible(name, x.data)
    elif is_instance(x, "dask.array", "Array"):
        check_convertible(f"a chunk of {name}", x._meta)


def _check_dense_on_cpu(name: str, x: Any) -> None:
    if hasattr(type(x), "nnz") or hasattr(type(x), "todense"):
        raise TypeError(f"{name} is a sparse {type(x).__name__}: make it dense first")
    if is_instance(x, "jax.core", "Tracer"):
        raise TypeError(f"{name} is being traced by JAX, and has no values yet: use jax.pure_callback")
    if is_instance(x, "jax", "Array"):
        other_devices = [device for device in x.devices() if device.platform != "cpu"]
    elif hasattr(type(x), "__dlpack_device__"):
        device_type = x.__dlpack_device__()[0]
        other_devices = [] if device_type in _DLPACK_HOST_DEVICES else [getattr(x, "device", device_type)]
    else:
        return
    if other_devices:
        raise TypeError(f"{name} is on device {other_devices[0]}: move it to the CPU first")


def _check_torch_tensor(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise TypeError(f"{name} is on device {tensor.device}: move it to the CPU first")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor: make it dense first")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{name} needs gradients, which jitgemm does not track: use detach() or torch.no_grad()")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(f"{name} is a dual tensor, whose tangent jitgemm does not propagate: use detach()")


def _view_torch_tensor(name: str, tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    try:
        if tensor.dtype != torch.bfloat16:
            return tensor.numpy()
        return tensor.view(torch.int16).numpy().view(import_lazily("ml_dtypes").bfloat16)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a tensor of {tensor.dtype} that NumPy cannot view: {error}") from None


def as_out(out: object) -> np.ndarray | None:
    """Return `out` as a plain ndarray on the same memory."""
    if out is None or type(out) is np.ndarray:
        return out
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    return as_array("out", out)


def check_writable(out: np.ndarray) -> None:
    check_no_self_overlap(get_layout(out))
    if not out.flags.writeable:
        raise ValueError(READ_ONLY)
