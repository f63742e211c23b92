"""Tells the user of a terminal why a command pauses."""

import sys
from contextlib import suppress
from functools import cache

from jitgemm.import_hooks import call_after_import

_COMPILER_MODULE = "jitgemm.jit.compiler"


def enable_compile_notice() -> None:
    call_after_import(_COMPILER_MODULE, lambda: setattr(sys.modules[_COMPILER_MODULE], "on_compile", _print_notice))


@cache  # once per process
def _print_notice() -> None:
    with suppress(OSError, ValueError, AttributeError):  # the program may have closed or replaced stderr
        if sys.stderr.isatty():
            print("jitgemm: compiling kernels that are not in the cache yet", file=sys.stderr, flush=True)
