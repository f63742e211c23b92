"""Keeps the exceptions of signal handlers, such as Ctrl-C, out of the compiler.

llvmlite runs Python code in finalizers and ctypes callbacks, which discard an exception, and one at an arbitrary point
can leave the compiler's locks and registries inconsistent.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNAL_NUMBERS = list(map(int, signal.valid_signals()))


@contextmanager
def defer_signals() -> Iterator[None]:
    """Call the Python handler of a signal that arrives during the block only after the block."""
    if threading.current_thread() is not threading.main_thread():
        yield  # no Python handler can run on this thread
        return
    handlers = {number: handler for number in _SIGNAL_NUMBERS if callable(handler := signal.getsignal(number))}
    with ExitStack() as deferred_calls, ExitStack() as restorations:

        def defer_call(number: int, frame: FrameType | None) -> None:
            deferred_calls.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            restorations.callback(signal.signal, number, handler)
            signal.signal(number, defer_call)
        yield
