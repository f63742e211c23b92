"""Keeps Ctrl-C out of the compiler.

llvmlite runs Python code in finalizers and ctypes callbacks, which discard a KeyboardInterrupt, and an exception at
an arbitrary point can leave the compiler's locks and registries inconsistent.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Call the Python handler of a SIGINT that arrives during the block only after the block."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no Python handler can run on this thread
        return
    interrupted_frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: interrupted_frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted_frames:
            handler(signal.SIGINT, interrupted_frames[0])
