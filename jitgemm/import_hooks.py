"""Runs a callback once another library has been imported, so that jitgemm need not import it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_callbacks: dict[str, list[Callable[[], object]]] = {}  # by the name of a module whose import has not finished


def call_after_import(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` now if module `name` has been imported, and otherwise at the end of its import."""
    if name in _callbacks or sys.modules.get(name) is None:
        _callbacks.setdefault(name, []).append(callback)
    else:
        importlib.import_module(name)  # waits if another thread is importing it
        callback()


class _ObservingLoader:
    """Stands in for the loader of `spec` until the module executes."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks.pop(self._spec.name, ()):
            callback()


class _ObservingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _ObservingLoader(spec)  # type: ignore[assignment]
                return spec
        return None


sys.meta_path.insert(0, _ObservingFinder())
