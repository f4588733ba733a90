"""Turning a signal into a request that the training loop polls."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, current_thread, main_thread


@contextmanager
def set_event_on_signal(signal_number: signal.Signals, event: Event) -> Iterator[None]:
    """Within the block, make SIGINT or SIGTERM set `event`, unless the program has its own handler.

    A second SIGINT interrupts as usual. SIGTERM may arrive twice, from a scheduler and from torchrun, so
    it stays intercepted.
    """
    is_interrupt = signal_number == signal.SIGINT
    default_handler = signal.default_int_handler if is_interrupt else signal.SIG_DFL
    if current_thread() is not main_thread() or signal.getsignal(signal_number) is not default_handler:
        yield
        return

    def handle_signal(*_: object) -> None:
        event.set()
        if is_interrupt:
            signal.signal(signal_number, default_handler)

    signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal_number, default_handler)
