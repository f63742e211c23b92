"""Patches NumPy once the program has imported it, so that the program can still configure it first."""

from __future__ import annotations

import sys
from collections.abc import Callable

from jitgemm.import_hooks import call_after_import

# Patching may compile, which needs these complete. The last two import NumPy while they are imported themselves.
_COMPILER_DEPENDENCIES = ("numpy", "numba", "scipy")


class _InheritedPatch:
    """An item of a process's configuration, which `multiprocessing` pickles for each worker that it does not fork."""

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        can_import = any(finder.find_spec("jitgemm", None) for finder in sys.meta_path)  # the worker gets this path
        return patch_numpy_on_import if can_import else tuple, ()


def _pass_patch_to_workers() -> None:
    sys.modules["multiprocessing.process"].current_process()._config["jitgemm"] = _InheritedPatch()


def patch_numpy_on_import() -> _InheritedPatch:
    call_after_import("multiprocessing.process", _pass_patch_to_workers)
    for name in _COMPILER_DEPENDENCIES[1:]:
        call_after_import(name, lambda: None)  # the end of an import is seen only if it is observed from its start
    call_after_import("numpy", _patch_after_outermost_import)
    return _InheritedPatch()


def _patch_after_outermost_import() -> None:
    outermost_name = next(name for name in list(sys.modules) if name in _COMPILER_DEPENDENCIES)
    call_after_import(outermost_name, _patch_numpy)


def _patch_numpy() -> None:
    import jitgemm

    jitgemm.patch_numpy()  # not undone: the program's threads and exit handlers outlive its main module
