"""Makes batches in the background, while the steps run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")

AHEAD = 4


def prefetched(makers: Iterable[Callable[[], Item]]) -> Iterator[Item]:
    """In order, on one thread, since a second would only wait for Python's lock."""
    with ThreadPoolExecutor(1) as pool:
        waiting: deque[Future[Item]] = deque()
        for make in makers:
            waiting.append(pool.submit(make))
            if len(waiting) > AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
