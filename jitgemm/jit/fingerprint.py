"""Identifies everything that compiled code depends on: the package's source, the ABI, the compiler and the CPU."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib import machinery, resources
from importlib.resources.abc import Traversable

import llvmlite
import numpy as np
from llvmlite import binding

from jitgemm.targets import get_cpu_name, get_host_features

_UNCOMPILED_DIRECTORIES = ("__pycache__", "bench", "cli", "onnx")


def _iterate_modules(directory: Traversable, prefix: str) -> Iterator[tuple[str, Traversable]]:
    """Yield (module name, file) recursively, for a package in a directory or in a zip file."""
    for child in sorted(directory.iterdir(), key=lambda child: child.name):
        stem, _, extension = child.name.partition(".")
        if extension in ("py", "pyc") and stem.isidentifier():  # .pyc: an installation without source
            yield f"{prefix}.{stem}", child
        elif not extension and stem not in _UNCOMPILED_DIRECTORIES and child.is_dir():
            yield from _iterate_modules(child, f"{prefix}.{stem}")


def _compute_source_digest() -> bytes | None:
    """Return None if the modules that this process runs cannot be read, as in a frozen application."""
    if getattr(sys, "frozen", False):
        return None
    try:
        modules = [(name, file.read_bytes()) for name, file in _iterate_modules(resources.files("jitgemm"), "jitgemm")]
    except OSError:
        return None
    digest = hashlib.sha256()
    for name, content in modules:
        digest.update(f"{name}:{len(content)}:".encode() + content)
    return digest.digest() if __name__ in dict(modules) else None


_SOURCE_DIGEST = _compute_source_digest()  # at import: an upgrade may replace the files under a running process


@cache
def get_fingerprint() -> str | None:
    """Return a hexadecimal digest, or None if the source is unknown and compiled code must not be cached."""
    if _SOURCE_DIGEST is None:
        return None
    target = binding.get_process_triple(), get_cpu_name(), sorted(get_host_features())
    # The extension suffix distinguishes free-threaded and debug builds, whose object layouts differ.
    abi = sys.implementation.cache_tag, machinery.EXTENSION_SUFFIXES, np.__version__
    return hashlib.sha256(repr((target, abi, llvmlite.__version__)).encode() + _SOURCE_DIGEST).hexdigest()
