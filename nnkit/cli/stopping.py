"""Makes SIGTERM and SIGHUP unwind a command as Ctrl-C does, so that it leaves no partial file."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nnkit.files import remove_partial_files

SECONDS_TO_UNWIND = 5.0
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int):
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Raises `Stopped`. A signal that is ignored, as under nohup, or has a handler, is left so."""
    received: list[int] = []

    def give_up() -> None:
        """Unwinding may wait for a thread that is blocked, or a finaliser may swallow the error."""
        remove_partial_files()
        os._exit(128 + received[0])

    deadline = threading.Timer(SECONDS_TO_UNWIND, give_up)
    deadline.daemon = True

    def stop(number: int, _: Any) -> None:
        # Schedulers often repeat the signal, which must not cut the cleaning short.
        if not received:
            received.append(number)
            deadline.start()
            raise Stopped(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in _SIGNALS if is_main and signal.getsignal(each) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, stop)
        yield
    except Exception as error:
        # Compiled modules turn an error during their import into one of their own.
        if received:
            raise Stopped(received[0]) from error
        raise
    finally:
        deadline.cancel()
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
