"""The errors for faults in a user's files or model, as opposed to faults in a program."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

MAX_PROBLEMS_SHOWN = 10


class InputError(ValueError):
    """A file, directory or setting that nnkit was given cannot be used.

    The message names it and the cause, with a line for each fault. The `nnkit` command prints that
    without a traceback. A fault in a call's arguments is a plain `ValueError`.

    Example:
        >>> import nnkit
        >>> try:
        ...     nnkit.load("missing.raw")
        ... except nnkit.InputError as error:
        ...     print(error)
        missing.raw: No such file or directory.
    """


class NaNOutputError(ValueError):
    """A model's output for an utterance is NaN.

    Args:
        utterance: Its index in the batch, or its key.
    """

    def __init__(self, utterance: int | str):
        super().__init__(utterance)
        self.utterance = utterance

    def __str__(self) -> str:
        return f"The model's output for utterance {self.utterance} is NaN."


@contextmanager
def errors_at(place: object, *others: type[Exception]) -> Iterator[None]:
    """Turns a `ValueError`, or one of `others`, into an `InputError` that starts with `place`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, *others) as error:
        raise InputError(f"{place}: {error}") from error


def raise_problems(problems: Sequence[str]) -> None:
    """Raises one error for all of `problems`, if there are any, so that one run reveals them."""
    if not problems:
        return
    lines = list(problems[:MAX_PROBLEMS_SHOWN])
    if len(problems) > len(lines):
        lines.append(f"... and {len(problems) - len(lines)} more.")
    raise InputError("\n".join(lines))
