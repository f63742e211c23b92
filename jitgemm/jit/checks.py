"""The checked mode, in which `jitable` code tests its `assert` statements and the preconditions of its operators.

Compiled code cannot raise, so a failed check records its source line and continues.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import binding, ir

from jitgemm.jit.builder import ScalarEmitter, Value, make_intrinsic
from jitgemm.jit.structs import WORD

_FAILURE_SYMBOL = "jitgemm_check_failure"
_failure = ctypes.c_char_p()
binding.add_symbol(_FAILURE_SYMBOL, ctypes.addressof(_failure))
is_enabled = False


@contextmanager
def enable_checks() -> Iterator[None]:
    """Functions that are loaded in the block have checks. Raise AssertionError at its end if one has failed."""
    global is_enabled
    is_enabled = True
    _failure.value = None
    try:
        yield
    finally:
        is_enabled = False
    if _failure.value is not None:
        raise AssertionError(_failure.value.decode())


def emit_check(builder: ir.IRBuilder, has_failed: Value, message: str) -> None:
    module = builder.module
    characters = bytearray(f"{message}\0".encode())
    initializer = ir.ArrayType(ir.IntType(8), len(characters))(characters)
    variable = ir.GlobalVariable(module, initializer.type, module.get_unique_name("check_message"))
    variable.linkage = "private"
    variable.initializer = initializer
    failure = module.globals.get(_FAILURE_SYMBOL) or ir.GlobalVariable(module, WORD, _FAILURE_SYMBOL)
    with builder.if_then(has_failed, likely=False):
        builder.store(builder.ptrtoint(variable, WORD), failure)


@make_intrinsic
def check_condition(e: ScalarEmitter, condition: Value, expected: Value, message: str) -> None:
    """What an `assert` becomes."""
    emit_check(e, e.xor(e.compare(condition, "!=", 0), e.compare(expected, "!=", 0)), message)
