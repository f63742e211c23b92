"""`patch_numpy` and `unpatch_numpy`: replace the inner loops of NumPy's product ufuncs, and restore them."""

from __future__ import annotations

import atexit
import ctypes
from contextlib import AbstractContextManager, ExitStack

import numpy as np

from jitgemm.api.matmul import Matmul
from jitgemm.dispatch.request import Flag, Status
from jitgemm.dispatch.sites import Site, SitePolicy
from jitgemm.interop.numpy.matmul_loop import FAILED_SITE, LOOP_TABLE, NO_SITE, Loop, load_entry_points
from jitgemm.interop.numpy.matmul_selection import MIN_FLOAT_VOLUME, MIN_INTEGER_VOLUME, LoopTraits
from jitgemm.interop.torch_compile import exclude_from_tracing
from jitgemm.jit.globals import publish_field
from jitgemm.jit.interrupts import defer_signals
from jitgemm.jit.lock import COMPILER_LOCK
from jitgemm.jit.structs import get_field_offset
from jitgemm.runtime.cpython import get_numpy_function_address
from jitgemm.spec.dtypes import has_kernel

_CORE_AXES = {"matmul": "mn", "matvec": "m", "vecmat": "n", "vecdot": ""}  # besides K
_LOOP_KEYS = [  # in the order of LOOP_TABLE.loops
    (ufunc, np.dtype(signature[0]))
    for ufunc in (getattr(np, name) for name in _CORE_AXES if hasattr(np, name))  # matvec and vecmat need NumPy 2.2
    for signature in ufunc.types
    if has_kernel(np.dtype(signature[0]))
]
_replace_loop_by_signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)(
    get_numpy_function_address("_UFUNC_API", 30)
)

_patched_indices: list[int] = []
_sites: dict[int, Site] = {}  # by loop index; never removed, because another thread may be running one


def patch_numpy() -> AbstractContextManager[object]:
    """Run `@`, `np.matmul`, `np.matvec`, `np.vecmat` and `np.vecdot` on jitgemm's kernels, in every thread.

    It takes effect at once. As a context manager it restores, on exit, the state from before the call.
    """
    load_entry_points()
    context = ExitStack()
    with COMPILER_LOCK:
        if not _patched_indices:
            context.callback(unpatch_numpy)
        for index in range(len(_patched_indices), len(_LOOP_KEYS)):
            loop = LOOP_TABLE.loops[index]
            loop.site = NO_SITE
            loop.traits = _make_traits(*_LOOP_KEYS[index])
            previous_function_address = ctypes.addressof(loop) + get_field_offset(Loop, "numpy_function")
            _replace_loop(index, loop.entry_point, previous_function_address)
            _patched_indices.append(index)
    return context


def unpatch_numpy() -> None:
    """Restore NumPy's own loops. It does nothing unless NumPy is patched."""
    with COMPILER_LOCK:
        while _patched_indices:
            index = _patched_indices.pop()
            _replace_loop(index, LOOP_TABLE.loops[index].numpy_function, None)


def _replace_loop(index: int, function: int, previous_function_address: int | None) -> None:
    ufunc, dtype = _LOOP_KEYS[index]
    type_numbers = (ctypes.c_int * 3)(*[dtype.num] * 3)
    if _replace_loop_by_signature(ufunc, function, type_numbers, previous_function_address) != 0:
        raise RuntimeError(f"cannot replace the {dtype} loop of np.{ufunc.__name__}")


def _make_traits(ufunc: np.ufunc, dtype: np.dtype) -> LoopTraits:
    axes = _CORE_AXES[ufunc.__name__]
    float_bytes = np.finfo(dtype).dtype.itemsize if dtype.kind in "fc" else 0
    return LoopTraits(
        has_m="m" in axes,
        has_n="n" in axes,
        itemsize=dtype.itemsize,
        float_bytes=float_bytes,
        is_bool=dtype.kind == "b",
        min_volume=MIN_FLOAT_VOLUME if float_bytes else MIN_INTEGER_VOLUME,
    )


def _make_site(loop: Loop, dtype: np.dtype) -> Site:
    """NumPy's loops are `Matmul` on a stack of matrices, in which a vector is a row or a column."""
    operands = [np.empty(0, dtype)] * 3
    site = Matmul(conjugate_a=not loop.traits.has_m).create_site(operands, dtype, SitePolicy(raises_errors=False))
    site.struct.flags |= Flag.OUT_IS_SEPARATE  # NumPy has copied an operand that `out` overlaps

    def disable_loop(status: int) -> None:
        if status in (Status.MISSING_KERNELS, Status.MISSING_WORKER_POOL):
            loop.site = FAILED_SITE  # otherwise every call would repeat the failed compilation

    site.on_failure = disable_loop
    return site


def _create_site(index: int) -> int:
    loop = LOOP_TABLE.loops[index]
    with defer_signals():  # an exception of a signal handler is no failure of the site
        try:
            site = _sites.get(index) or _sites.setdefault(index, _make_site(loop, _LOOP_KEYS[index][1]))
            publish_field(loop, "site", site.address)
        except Exception:
            loop.site = FAILED_SITE
    return 0


LOOP_TABLE.create_site = id(_create_site)
exclude_from_tracing(_create_site, Site)
atexit.register(unpatch_numpy)  # a finalizer may use `@` after the sites have been freed
