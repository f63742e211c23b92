"""`patch_numpy` and `unpatch_numpy`: replace inner loops of ufuncs and two private globals, and restore them.

Public names keep their identity. A private name that this NumPy lacks leaves its functions unpatched.
"""

from __future__ import annotations

import atexit
import ctypes
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from jitgemm.api.matmul import Matmul
from jitgemm.dispatch.request import Flag, Status
from jitgemm.dispatch.sites import Site, SitePolicy
from jitgemm.interop.numpy.divided_loop import run_divided_loop
from jitgemm.interop.numpy.einsum import wrap_einsum
from jitgemm.interop.numpy.linalg import KERNEL_GUFUNC_NAMES, replace_gufuncs
from jitgemm.interop.numpy.matmul_selection import MIN_FLOAT_VOLUME, MIN_INTEGER_VOLUME, LoopTraits
from jitgemm.interop.numpy.ufunc_loop import FAILED_SITE, LOOP_TABLE, NO_SITE, Loop, load_entry_points
from jitgemm.interop.torch_compile import exclude_from_tracing
from jitgemm.jit.globals import publish_field
from jitgemm.jit.interrupts import defer_signals
from jitgemm.jit.lock import COMPILER_LOCK
from jitgemm.jit.structs import get_field_offset
from jitgemm.runtime.cpython import get_numpy_function_address
from jitgemm.spec.dtypes import has_kernel

_CORE_AXES = {"matmul": "mn", "matvec": "m", "vecmat": "n", "vecdot": ""}  # besides K
# The gufuncs of each function of `np.linalg` whose signs are arbitrary, so that NumPy's loop must stay.
_DIVIDED_GUFUNCS = {
    "eigh": ("eigh_lo", "eigh_up"),
    "svd": ("svd", "svd_s", "svd_f"),
    "eig": ("eig",),
    "eigvals": ("eigvals",),
    "qr": ("qr_r_raw", "qr_reduced", "qr_complete"),
}
_THREAD_SAFE_LAPACKS = ("scipy-openblas", "mkl-sdl", "accelerate")  # a serial build of OpenBLAS may lack its locks
_LINALG_MODULE = sys.modules.get("numpy.linalg._linalg")
_EINSUM_MODULE = sys.modules.get("numpy._core.einsumfunc")
_GUFUNC_MODULE = getattr(_LINALG_MODULE, "_umath_linalg", None)


def _list_divided_gufuncs(function_name: str) -> list[np.ufunc]:
    lapack = np.show_config("dicts").get("Build Dependencies", {}).get("lapack", {}).get("name")
    names = _DIVIDED_GUFUNCS[function_name] if lapack in _THREAD_SAFE_LAPACKS else ()
    return [getattr(_GUFUNC_MODULE, name) for name in names if hasattr(_GUFUNC_MODULE, name)]


def _list_loop_keys() -> list[tuple[np.ufunc, str]]:
    """Return each ufunc with the type characters of one loop, in the order of `LOOP_TABLE.loops`."""
    products = [getattr(np, name) for name in _CORE_AXES if hasattr(np, name)]  # matvec and vecmat need NumPy 2.2
    keys = [(ufunc, types) for ufunc in products for types in ufunc.types if has_kernel(np.dtype(types[0]))]
    factorizations = [gufunc for name in _DIVIDED_GUFUNCS for gufunc in _list_divided_gufuncs(name)]
    keys += [(gufunc, types) for gufunc in factorizations for types in gufunc.types if types[0] in "dD"]
    return [(ufunc, types.replace("->", "")) for ufunc, types in keys]


def list_patched_functions() -> list[str]:
    """Return the names, within `numpy`, of the functions that `patch_numpy` affects."""
    names = [name for name in _CORE_AXES if hasattr(np, name)] + ["einsum"] * hasattr(_EINSUM_MODULE, "c_einsum")
    linalg_names = [name.split("_")[0].rstrip("1") for name in KERNEL_GUFUNC_NAMES if hasattr(_GUFUNC_MODULE, name)]
    linalg_names += filter(_list_divided_gufuncs, _DIVIDED_GUFUNCS)
    return names + [f"linalg.{name}" for name in dict.fromkeys(linalg_names)]


_LOOP_KEYS = _list_loop_keys()
_replace_loop_by_signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)(
    get_numpy_function_address("_UFUNC_API", 30)
)

_restorations: list[Callable[[], object]] = []  # empty unless NumPy is patched
_sites: dict[int, Site] = {}  # by loop index; never removed, because another thread may be running one


def patch_numpy() -> AbstractContextManager[object]:
    """Run `@`, NumPy's other product ufuncs, `np.einsum` and `np.linalg` on jitgemm's kernels, in every thread.

    It takes effect at once. As a context manager it restores, on exit, the state from before the call.
    """
    load_entry_points()
    context = ExitStack()
    with defer_signals(), COMPILER_LOCK:
        if not _restorations:
            context.callback(unpatch_numpy)
            for index in range(len(_LOOP_KEYS)):
                _patch_loop(index)
            _patch_global(_EINSUM_MODULE, "c_einsum", wrap_einsum)
            _patch_global(_LINALG_MODULE, "_umath_linalg", replace_gufuncs)
    return context


def unpatch_numpy() -> None:
    """Restore NumPy's own functions. It does nothing unless NumPy is patched."""
    with defer_signals(), COMPILER_LOCK:
        while _restorations:
            _restorations.pop()()


def _patch_global(module: ModuleType | None, name: str, wrap: Callable[[Any], object]) -> None:
    if original := getattr(module, name, None):
        setattr(module, name, wrap(original))
        _restorations.append(partial(setattr, module, name, original))


def _patch_loop(index: int) -> None:
    ufunc, types = _LOOP_KEYS[index]
    loop = LOOP_TABLE.loops[index]
    loop.site = NO_SITE
    if ufunc.__name__ in _CORE_AXES:
        loop.traits = _make_traits(ufunc, np.dtype(types[0]))
    else:
        loop.operand_count = ufunc.nargs
        loop.dimension_count = 1 + len(set(re.findall(r"\w+", str(ufunc.signature))))
    _replace_loop(index, loop.entry_point, ctypes.addressof(loop) + get_field_offset(Loop, "numpy_function"))
    _restorations.append(partial(_replace_loop, index, loop.numpy_function, None))


def _replace_loop(index: int, function: int, previous_function_address: int | None) -> None:
    ufunc, types = _LOOP_KEYS[index]
    type_numbers = (ctypes.c_int * len(types))(*(np.dtype(character).num for character in types))
    if _replace_loop_by_signature(ufunc, function, type_numbers, previous_function_address) != 0:
        raise RuntimeError(f"cannot replace the {np.dtype(types[0])} loop of {ufunc.__name__}")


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
    """A product's loop is `Matmul` on a stack of matrices, in which a vector is a row or a column."""
    policy = SitePolicy(raises_errors=False)
    if loop.operand_count:
        site = Site(run_divided_loop, policy, 0, dtype)
    else:
        site = Matmul(conjugate_a=not loop.traits.has_m).create_site([np.empty(0, dtype)] * 3, dtype, policy)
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
            site = _sites.get(index) or _sites.setdefault(index, _make_site(loop, np.dtype(_LOOP_KEYS[index][1][0])))
            publish_field(loop, "site", site.address)
        except Exception:
            loop.site = FAILED_SITE
    return 0


LOOP_TABLE.create_site = id(_create_site)
exclude_from_tracing(_create_site, Site)
atexit.register(unpatch_numpy)  # a finalizer may use `@` after the sites have been freed
