"""The limit on the memory that a few bytes of a file can ask for.

A reader opens a budget, and whatever makes a model's first arrays calls `reserve` beforehand.
Outside a budget, as in a program's own constructors, there is no limit.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

Built = TypeVar("Built")

MAX_MODEL_VALUES = 800_000_000
"""In the weights and state of a model that a definition or a config asks for."""
MAX_UNSTORED_VALUES = 200_000_000
"""In what a model file asks for but does not hold, such as natural gradient's estimates."""
MIN_ARRAY_VALUES = 4096
"""What a smaller array counts as, since each also takes objects and time."""


@dataclass
class _Budget:
    limit: int
    what: str
    dry_run: bool
    used: int = 0


_BUDGET = ContextVar[_Budget | None]("budget", default=None)


def with_dry_run(build: Callable[[], Built]) -> Built:
    """Calls `build` twice: a dry run counts its arrays and then, if they fit, they are made."""
    with _in_force(_Budget(MAX_MODEL_VALUES, "weights and statistics", dry_run=True)):
        build()
    return build()


def limiting_unstored() -> contextlib.AbstractContextManager[None]:
    """For reading a model file, whose weights are bounded by its size."""
    return _in_force(_Budget(MAX_UNSTORED_VALUES, "values that its file lacks", dry_run=False))


def is_dry_run() -> bool:
    return (budget := _BUDGET.get()) is not None and budget.dry_run


def reserve(*sizes: int) -> None:
    """Counts arrays with these numbers of values, and raises a `ValueError` if they do not fit."""
    if (budget := _BUDGET.get()) is not None:
        budget.used += sum(max(size, MIN_ARRAY_VALUES) for size in sizes)
        check_values(budget.used, budget.limit, budget.what)


def check_values(count: int, limit: int = MAX_MODEL_VALUES, what: str = "weights") -> None:
    if count > limit:
        raise ValueError(
            f"the model would need at least {count:,} {what} ({4 * count / 1e9:,.1f} GB), and the "
            f"limit is {limit:,}; give it fewer weights, or smaller sizes."
        )


@contextlib.contextmanager
def _in_force(budget: _Budget) -> Iterator[None]:
    token = _BUDGET.set(budget)
    try:
        yield
    finally:
        _BUDGET.reset(token)
