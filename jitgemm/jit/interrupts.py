"""Keeps the exceptions of signal handlers, such as Ctrl-C, out of the compiler.

llvmlite runs Python code in finalizers and ctypes callbacks, which discard an exception, and one at an arbitrary point
can leave the compiler's locks and registries inconsistent.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNAL_NUMBERS = list(map(int, signal.valid_signals()))
_SIGACTION_BYTES = 256  # at least the size of `struct sigaction`
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: 0


@contextmanager
def defer_signals() -> Iterator[None]:
    """Call the Python handlers of signals that arrive during the block after it, once each and in order of arrival."""
    if threading.current_thread() is not threading.main_thread():
        yield  # no Python handler can run on this thread
        return
    handlers = {number: handler for number in _SIGNAL_NUMBERS if callable(handler := signal.getsignal(number))}
    pending_frames: dict[int, FrameType | None] = {}
    is_deferring = True

    def defer_call(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            pending_frames.setdefault(number, frame)
        else:  # it stays installed if another handler raises during its restoration
            handlers[number](number, frame)

    try:
        with ExitStack() as restorations:
            for number, handler in handlers.items():
                restorations.callback(_set_python_handler, number, handler)
                _set_python_handler(number, defer_call)
            yield
    finally:
        is_deferring = False
        with ExitStack() as calls:  # runs the last callback first, and continues after an exception
            for number, frame in reversed(pending_frames.items()):
                calls.callback(handlers[number], number, frame)


def _set_python_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """`signal.signal` alone would clear SA_RESTART, and remove a native handler such as `faulthandler.register`'s."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)
