"""Intrinsics that differ by instruction set: the clock, the spin-wait hint and the floating-point environment."""

from __future__ import annotations

from llvmlite import binding, ir

from jitgemm.jit.builder import ScalarEmitter, make_intrinsic
from jitgemm.jit.structs import WORD

_IS_X86 = binding.get_process_triple().startswith("x86")
_IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
_MXCSR_FLAGS = 0x3F
_TICKS_PER_NANOSECOND = 2.5  # the x86 time-stamp counter runs at 2 to 4 GHz

# Sticky flags for an invalid operation and for overflow.
FP_ERROR_FLAGS = 0x9 if _IS_X86 else 0x5
FP_INEXACT_FLAG = 0x20 if _IS_X86 else 0x10  # NumPy ignores it


def _emit_asm(e: ScalarEmitter, instruction: str, constraints: str, *args: ir.Value) -> ir.Value:
    result_type = WORD if constraints.startswith("=") else ir.VoidType()
    return e.asm(ir.FunctionType(result_type, [x.type for x in args]), instruction, constraints, args, True)


@make_intrinsic
def read_clock(e: ScalarEmitter) -> ir.Value:
    """Monotonic time in nanoseconds, at a rate that may be off by a factor of 1.6."""
    double = ir.DoubleType()
    if _IS_ARM:
        ticks, frequency = (_emit_asm(e, f"mrs $0, {register}", "=r") for register in ("cntvct_el0", "cntfrq_el0"))
        tick_length = e.fdiv(double(1e9), e.uitofp(frequency, double))
    else:
        ticks = e.call_external("llvm.readcyclecounter", WORD)
        tick_length = double(1 / _TICKS_PER_NANOSECOND)
    return e.fptosi(e.fmul(e.sitofp(ticks, double), tick_length), WORD)


@make_intrinsic
def pause_cpu(e: ScalarEmitter) -> None:
    _emit_asm(e, "pause" if _IS_X86 else "yield" if _IS_ARM else "", "~{memory}")


def _access_mxcsr(e: ScalarEmitter, value: ir.Value | None = None) -> ir.Value:
    with e.goto_entry_block():
        pointer = e.alloca(ir.IntType(32))
    if value is not None:
        e.store(e.trunc(value, ir.IntType(32)), pointer)
    e.call_external(f"llvm.x86.sse.{'st' if value is None else 'ld'}mxcsr", ir.VoidType(), pointer)
    return e.zext(e.load(pointer), WORD)


def _read_fp_register(e: ScalarEmitter, arm_register: str, mxcsr_mask: int) -> ir.Value:
    if _IS_X86:
        return e.and_(_access_mxcsr(e), WORD(mxcsr_mask))
    return _emit_asm(e, f"mrs $0, {arm_register}", "=r") if _IS_ARM else WORD(0)


def _write_fp_register(e: ScalarEmitter, arm_register: str, mxcsr_mask: int, value: ir.Value) -> None:
    if _IS_X86:
        _access_mxcsr(e, e.or_(e.and_(_access_mxcsr(e), WORD(~mxcsr_mask)), value))
    elif _IS_ARM:
        _emit_asm(e, f"msr {arm_register}, $0", "r", value)


@make_intrinsic
def get_fp_mode(e: ScalarEmitter) -> ir.Value:
    """This thread's rounding and flush-to-zero settings."""
    return _read_fp_register(e, "fpcr", ~_MXCSR_FLAGS)


@make_intrinsic
def set_fp_mode(e: ScalarEmitter, mode: ir.Value) -> None:
    _write_fp_register(e, "fpcr", ~_MXCSR_FLAGS, mode)


@make_intrinsic
def get_fp_flags(e: ScalarEmitter) -> ir.Value:
    """This thread's sticky floating-point exception flags."""
    return _read_fp_register(e, "fpsr", _MXCSR_FLAGS)


@make_intrinsic
def set_fp_flags(e: ScalarEmitter, flags: ir.Value) -> None:
    _write_fp_register(e, "fpsr", _MXCSR_FLAGS, flags)
