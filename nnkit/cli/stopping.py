"""Makes SIGTERM and SIGHUP unwind a command as Ctrl-C does, so that it leaves no partial file."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nnkit._core.files import remove_partial_files

SECONDS_TO_UNWIND = 5.0
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """The signal with this number has asked the command to stop."""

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

    try:
        with _handled(stop, lambda handler: handler == signal.SIG_DFL):
            yield
    except Exception as error:
        # Compiled modules turn an error during their import into one of their own.
        if received:
            raise Stopped(received[0]) from error
        raise
    finally:
        deadline.cancel()


def ending_at_once() -> AbstractContextManager[None]:
    """Lets the signals kill the process during a library's long wait, when no handler would run.

    No output file may be open.
    """
    return _handled(signal.SIG_DFL, callable)


@contextmanager
def _handled(handler: Any, replaces: Callable[[Any], bool]) -> Iterator[None]:
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {each: old for each in numbers if replaces(old := signal.getsignal(each))}
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
