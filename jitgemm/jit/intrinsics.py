"""Scalar intrinsics that Numba lacks: raw memory access, atomics, and calls by address or symbol name.

They are callable from compiled code only, without the parameter `e`. Every argument and result is a 64-bit word.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import binding, ir

from jitgemm.jit.builder import ScalarEmitter, Value, make_intrinsic
from jitgemm.jit.structs import WORD, WORD_BYTES


def _as_pointer(e: ScalarEmitter, address: Value) -> Value:
    return e.inttoptr(address, WORD.as_pointer())


@make_intrinsic
def count_whole_blocks(e: ScalarEmitter, size: Value, block_size: Value) -> Value:
    """Return `size // block_size`, where 0 < block_size <= size.

    The usual result, 1, skips the division, which takes as long as a small tile.
    """
    is_single_block = e.compare(e.sub(size, block_size), "<", block_size)
    return e.emit_conditional(is_single_block, lambda: WORD(1), lambda: e.udiv(size, block_size))


@make_intrinsic
def load_word(e: ScalarEmitter, address: Value) -> Value:
    return e.load_unaligned(address, WORD)


@make_intrinsic
def store_word(e: ScalarEmitter, address: Value, value: Value) -> None:
    e.store_unaligned(address, value)


@make_intrinsic
def load_byte(e: ScalarEmitter, address: Value) -> Value:
    """Return the byte at `address`, zero-extended."""
    return e.zext(e.load_unaligned(address, ir.IntType(8)), WORD)


@make_intrinsic
def zero_memory(e: ScalarEmitter, address: Value, byte_count: Value) -> None:
    zero, is_volatile = ir.IntType(8)(0), ir.IntType(1)(0)
    e.call_external("llvm.memset.p0.i64", ir.VoidType(), _as_pointer(e, address), zero, byte_count, is_volatile)


@make_intrinsic
def atomic_add(e: ScalarEmitter, address: Value, increment: Value) -> Value:
    """Add to the aligned word at `address` with acquire-release ordering, and return its previous value."""
    return e.atomic_rmw("add", _as_pointer(e, address), increment, "acq_rel")


@make_intrinsic
def atomic_exchange(e: ScalarEmitter, address: Value, value: Value) -> Value:
    """Replace the aligned word at `address` with acquire-release ordering, and return its previous value."""
    return e.atomic_rmw("xchg", _as_pointer(e, address), value, "acq_rel")


@make_intrinsic
def store_release(e: ScalarEmitter, address: Value, value: Value) -> None:
    """Store an aligned word after all earlier loads and stores. It is cheaper than `atomic_exchange`."""
    e.store_atomic(value, _as_pointer(e, address), "release", WORD_BYTES)


@make_intrinsic
def load_acquire(e: ScalarEmitter, address: Value) -> Value:
    return e.load_atomic(_as_pointer(e, address), "acquire", WORD_BYTES)


@make_intrinsic
def atomic_or(e: ScalarEmitter, address: Value, bits: Value) -> Value:
    return e.atomic_rmw("or", _as_pointer(e, address), bits, "acq_rel")


@make_intrinsic
def multiply_saturating(e: ScalarEmitter, lhs: Value, rhs: Value) -> Value:
    """Return `lhs * rhs` for non-negative words, or 2**63 - 1 if it overflows."""
    result_type = ir.LiteralStructType([WORD, ir.IntType(1)])
    result = e.call_external("llvm.smul.with.overflow.i64", result_type, lhs, rhs)
    return e.select(e.extract_value(result, 1), WORD(2**63 - 1), e.extract_value(result, 0))


@make_intrinsic
def call_function(e: ScalarEmitter, function_address: Value, argument: Value) -> Value:
    """Call the C function `int64 f(int64)` at `function_address`."""
    return e.call(e.inttoptr(function_address, ir.FunctionType(WORD, [WORD]).as_pointer()), [argument])


@make_intrinsic
def optimize_for_size(e: ScalarEmitter) -> None:
    """Mark the calling function `optsize`, which saves the compile time of unrolling and auto-vectorization."""
    e.function.attributes.add("optsize")


@make_intrinsic
def never_inline(e: ScalarEmitter) -> None:
    """Mark the calling function `noinline`, so that its callers need neither its stack frame nor its registers."""
    e.function.attributes.add("noinline")


@make_intrinsic
def always_inline(e: ScalarEmitter) -> None:
    """Mark the calling function `alwaysinline`."""
    e.function.attributes.add("alwaysinline")


def declare_symbol(name: str) -> Callable[[], int]:
    """Return an intrinsic that gives the address of symbol `name`.

    The address is resolved at link time, so object code that uses it can be cached on disk.
    """

    def get_symbol_address(e: ScalarEmitter) -> Value:
        variable = e.module.globals.get(name) or ir.GlobalVariable(e.module, WORD, name)
        return e.ptrtoint(variable, WORD)

    return make_intrinsic(get_symbol_address)


def declare_function(name: str) -> Callable[..., int]:
    """Return an intrinsic that calls the C function `name`, whose arguments and result must all be word-sized.

    Only `jitable` code can use it. The upper half of an `int` result is undefined.
    """

    def call_by_name(e: ScalarEmitter, *args: Value) -> Value:
        function_type = ir.FunctionType(WORD, [WORD] * len(args))
        function = e.module.globals.get(name) or ir.Function(e.module, function_type, name)
        return e.call(e.bitcast(function, function_type.as_pointer()), args)

    return make_intrinsic(call_by_name)


def bind_function(name: str, address: int | None) -> Callable[..., int]:
    """`declare_function` for the C function at `address`. Cached code refers to it by a symbol made of `name`."""
    binding.add_symbol(f"jitgemm_{name}", address)
    return declare_function(f"jitgemm_{name}")
