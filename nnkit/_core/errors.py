"""The errors for faults in a user's files or model, as opposed to faults in a program."""

from collections.abc import Sequence

MOST_PROBLEMS_SHOWN = 10


class InputError(ValueError):
    """A file, directory or setting cannot be used. The message names it and the cause."""


class NaNOutputError(ValueError):
    """The model gave NaN for the utterance with this index, or key."""

    def __init__(self, utterance: int | str):
        super().__init__(utterance)
        self.utterance = utterance

    def __str__(self) -> str:
        return f"The model's output for utterance {self.utterance} is NaN."


def raise_problems(problems: Sequence[str]) -> None:
    """Raises one error for all of `problems`, if there are any, so that one run reveals them."""
    if not problems:
        return
    lines = list(problems[:MOST_PROBLEMS_SHOWN])
    if len(problems) > len(lines):
        lines.append(f"... and {len(problems) - len(lines)} more.")
    raise InputError("\n".join(lines))
