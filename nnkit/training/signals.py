"""Lets Ctrl-C, SIGTERM and SIGHUP wait for a checkpoint."""

import signal
import threading
from typing import Any, Self


class Interrupted(KeyboardInterrupt):
    """Training stopped for a signal, after writing a checkpoint.

    Args:
        number: The signal's number, which is kept as `number`.
    """

    def __init__(self, number: int):
        super().__init__(f"stopped by {signal.Signals(number).name}, with a checkpoint")
        self.number = number


class HeldSignals:
    """Notes the first signal. A second Ctrl-C acts at once; schedulers often repeat SIGTERM."""

    def __init__(self, active: bool):
        self.received, self._handlers = 0, {}
        self._active = active and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        # Under nohup, training is meant to outlast its terminal.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        for number in numbers if self._active else ():
            self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
