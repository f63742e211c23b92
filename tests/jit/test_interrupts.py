"""Ctrl-C during a first call raises KeyboardInterrupt, and a retry works."""

import faulthandler
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitgemm.jit.interrupts import defer_signals
from tests.support.process import run_in_subprocess


@pytest.fixture(autouse=True)
def _install_interrupt_handler():
    """A background job starts with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_interrupt_is_raised_after_the_outermost_block():
    handler, steps = signal.getsignal(signal.SIGINT), []

    def run_nested_blocks():
        with defer_signals():
            with defer_signals():
                signal.raise_signal(signal.SIGINT)
            steps.append("completed")

    with pytest.raises(KeyboardInterrupt):
        run_nested_blocks()
    assert steps == ["completed"]
    assert signal.getsignal(signal.SIGINT) is handler


def test_another_thread_leaves_the_handler_unchanged():
    with ThreadPoolExecutor(1) as executor:
        handler = executor.submit(defer_signals()(signal.getsignal), signal.SIGINT).result()
    assert handler is signal.getsignal(signal.SIGINT)


@pytest.fixture
def received_signals():
    numbers = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: numbers.append(number))
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGTERM))
    yield numbers
    signal.signal(signal.SIGTERM, previous_handler)


@pytest.mark.parametrize("numbers", [[signal.SIGINT, signal.SIGTERM], [signal.SIGTERM, signal.SIGINT]])
def test_handlers_run_once_each_in_order_of_arrival(received_signals, numbers):
    with defer_signals():
        for number in numbers * 3:
            signal.raise_signal(number)
    assert received_signals == numbers


def test_exception_during_restoration_loses_no_later_signal(received_signals, monkeypatch):
    def raise_timeout(*_):
        raise TimeoutError  # `signal.signal` runs pending handlers before it installs one

    with monkeypatch.context() as patch, pytest.raises(TimeoutError), defer_signals():
        patch.setattr(signal, "signal", raise_timeout)
    signal.raise_signal(signal.SIGTERM)
    assert received_signals == [signal.SIGTERM]


@pytest.mark.skipif(not hasattr(faulthandler, "register"), reason="needs faulthandler.register")
def test_native_handler_stays_installed(received_signals, tmp_path):
    with (tmp_path / "traceback.txt").open("w") as file:
        faulthandler.register(signal.SIGTERM, file, chain=True)
        try:
            with defer_signals():
                pass
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert received_signals == [signal.SIGTERM]
    assert "test_native_handler_stays_installed" in (tmp_path / "traceback.txt").read_text()


def interrupt_first_call():
    import signal

    import numpy as np
    import pytest
    from llvmlite import binding

    import jitgemm

    class InterruptingFinalizer:
        """Python discards an exception from a finalizer, as it does for llvmlite's own."""

        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def load_object_file(data, original=binding.ObjectFileRef.from_data):
        InterruptingFinalizer()
        return original(data)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    a = np.ones((2, 2))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(binding.ObjectFileRef, "from_data", load_object_file)
        jitgemm.batch_matmul(a, a)
    return jitgemm.batch_matmul(a, a).tolist()


def test_interrupt_inside_llvmlite_is_not_discarded():
    assert run_in_subprocess(interrupt_first_call) == [[2, 2], [2, 2]]
