"""Turns a function of words into machine code, once per process and usually from the disk cache."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

import numba
from llvmlite import binding
from numba.core import config
from numba.core.codegen import initialize_llvm
from numba.core.runtime import _nrt_python

from jitgemm.jit.cache import read_entry, write_entry
from jitgemm.jit.interrupts import defer_signals
from jitgemm.jit.lock import COMPILER_LOCK
from jitgemm.targets import get_llvm_features

F = TypeVar("F", bound=Callable[..., object])

WordFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)  # makes the address of a kernel callable from Python


def jitable(function: F) -> F:
    """Mark a function as callable from compiled code. `frontend.py` defines the subset of Python that it may use."""
    function.is_jitable = True  # type: ignore[attr-defined]
    return function


class KernelSpec(NamedTuple):
    """A function to compile: `build(*arguments)`, or `build` itself if it is `jitable`.

    The `repr` of `arguments` is part of the cache key, so it must identify them.
    """

    build: Callable[..., object]
    arguments: tuple[Hashable, ...] = ()
    uses_prange: bool = False

    @property
    def cache_key(self) -> str:
        return f"{self.build.__module__}.{self.build.__qualname__}{self.arguments!r}"


_addresses: dict[KernelSpec, int] = {}


def load_function(spec: KernelSpec) -> int:
    """Return the address of the machine code, which stays loaded until the process exits."""
    if spec not in _addresses:
        with defer_signals(), COMPILER_LOCK:
            if spec not in _addresses:
                initialize_llvm()
                entry = read_entry(spec.cache_key)
                if entry is None:
                    entry = _compile_entry(spec)
                    write_entry(spec.cache_key, entry)
                _addresses[spec] = _link_entry(entry, spec.uses_prange)
    return _addresses[spec]


def is_cached(spec: KernelSpec) -> bool:
    return spec in _addresses or read_entry(spec.cache_key) is not None


def _compile_entry(spec: KernelSpec) -> bytes:
    """Return the entry point's name and the object code, separated by a zero byte."""
    function = spec.build if hasattr(spec.build, "is_jitable") else spec.build(*spec.arguments)
    assert callable(function)
    with _configure_compilation():
        if spec.uses_prange:
            result = numba.cfunc(numba.int64(numba.int64), parallel=True)(function)
            name, code = result.native_name, result._library._get_compiled_object()
        else:
            from jitgemm.jit.frontend import lower_module  # a process with a filled cache never needs it

            module, name = lower_module(function)
            _optimize_module(module, is_vector_code=bool(spec.arguments))
            code = _get_target_machine().emit_object(module)
    return b"\0".join([name.encode(), code])


@contextmanager
def _configure_compilation() -> Iterator[None]:
    """Kernels have no interpreted form, so NUMBA_DISABLE_JIT does not apply. Garbage collection would add a third."""
    was_jit_disabled, was_gc_enabled = config.DISABLE_JIT, gc.isenabled()
    try:
        config.DISABLE_JIT = False
        gc.disable()
        yield
    finally:
        config.DISABLE_JIT = was_jit_disabled
        if was_gc_enabled:
            gc.enable()


def _optimize_module(module: binding.ModuleRef, is_vector_code: bool) -> None:
    """Vector code is emitted explicitly, so auto-vectorization would only cost compile time."""
    machine = _get_target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=3 if is_vector_code else 1)
    options.loop_vectorization, options.slp_vectorization, options.loop_unrolling = False, False, is_vector_code
    with binding.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
        passes.run(module, builder)


def _create_target_machine() -> binding.TargetMachine:
    binding.initialize_native_asmparser()  # for inline assembly
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(
        cpu=binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME,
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
        numba.core.registry.cpu_target.target_context  # noqa: B018  registers the C helpers that Numba's code calls
        binding.add_symbol("NRT_Free", _nrt_python.c_helpers["Free"])  # Numba registers this one only as it compiles
    name, _, code = entry.partition(b"\0")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(name.decode())
    engine.detach()  # never unloaded: other threads may still run the code when Python exits
    return address
