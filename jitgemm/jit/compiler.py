"""Turns a function of words into machine code, once per process and usually from the disk cache."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

from llvmlite import binding

from jitgemm.jit import checks
from jitgemm.jit.cache import read_entry, write_entry
from jitgemm.jit.interrupts import defer_signals
from jitgemm.jit.lock import COMPILER_LOCK, import_lazily
from jitgemm.jit.numba_runtime import compile_prange_function, import_numba, register_runtime_symbols
from jitgemm.targets import get_cpu_name, get_llvm_features

F = TypeVar("F", bound=Callable[..., object])

WordFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)  # makes the address of a kernel callable from Python


def jitable(function: F) -> F:
    """Mark a function as callable from compiled code. `subset.py` defines the subset of Python that it may use."""
    function.is_jitable = True  # type: ignore[attr-defined]
    return function


class KernelSpec(NamedTuple):
    """A function to compile: `build(*arguments)`, or `build` itself if it is `jitable`.

    The `repr` of `arguments` is part of the cache key, so it must identify them.
    """

    build: Callable[..., object]
    arguments: tuple[Hashable, ...] = ()
    uses_prange: bool = False
    is_checked: bool = False

    @property
    def cache_key(self) -> str:
        runtime = f" on Numba {import_numba().__version__}" if self.uses_prange else ""
        mode = " with checks" * self.is_checked
        return f"{self.build.__module__}.{self.build.__qualname__}{self.arguments!r}{runtime}{mode}"


_addresses: dict[KernelSpec, int] = {}
on_compile: Callable[[], None] | None = None  # called before each compilation


def load_function(spec: KernelSpec) -> int:
    """Return the address of the machine code, which stays loaded until the process exits."""
    if checks.is_enabled and not spec.arguments:  # vector code is generated, and has nothing to check
        spec = spec._replace(is_checked=True)
    if spec not in _addresses:
        with defer_signals(), COMPILER_LOCK:
            if spec not in _addresses:
                entry = read_entry(spec.cache_key)
                if entry is None:
                    if on_compile:
                        on_compile()
                    with _disable_garbage_collection():
                        entry = _compile_entry(spec)
                    write_entry(spec.cache_key, entry)
                _addresses[spec] = _link_entry(entry, spec.uses_prange)
    return _addresses[spec]


def is_cached(spec: KernelSpec) -> bool:
    return spec in _addresses or read_entry(spec.cache_key) is not None


def _compile_entry(spec: KernelSpec) -> bytes:
    """Return the entry point's name and the object code, separated by a zero byte."""
    import_numba()
    function = spec.build if hasattr(spec.build, "is_jitable") else spec.build(*spec.arguments)
    assert callable(function)
    if spec.uses_prange:
        name, code = compile_prange_function(function)
    else:
        module, name = import_lazily("jitgemm.jit.frontend").lower_module(function, spec.is_checked)
        _optimize_module(module, is_vector_code=bool(spec.arguments))
        code = _get_target_machine().emit_object(module)
    return b"\0".join([name.encode(), code])


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collections would add a third to the time of a compilation."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _optimize_module(module: binding.ModuleRef, is_vector_code: bool) -> None:
    """Vector code is emitted explicitly, so auto-vectorization would only cost compile time."""
    machine = _get_target_machine()
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=3 if is_vector_code else 1)
    options.loop_vectorization = False
    options.slp_vectorization = False
    options.loop_unrolling = is_vector_code
    with binding.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
        passes.run(module, builder)


def _create_target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()  # for inline assembly
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(
        cpu=get_cpu_name(),
        features=get_llvm_features(),
        opt=3,
        reloc="static" if target.name.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )


_get_target_machine = cache(_create_target_machine)


def _link_entry(entry: bytes, uses_numba_runtime: bool) -> int:
    """Each function gets its own engine, because symbol names from different processes may collide."""
    if uses_numba_runtime:
        register_runtime_symbols()
    name, _, code = entry.partition(b"\0")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(name.decode())
    engine.detach()  # never unloaded: other threads may still run the code when Python exits
    return address
