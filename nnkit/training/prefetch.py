"""Makes batches in the background, while the steps run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")

AHEAD = 4


class Prefetched(Iterator[Item]):
    """In order, on one thread, since a second would only wait for Python's lock."""

    def __init__(self, makers: Iterable[Callable[[], Item]]):
        self._makers, self._pool = iter(makers), ThreadPoolExecutor(1)
        self._waiting: deque[Future[Item]] = deque()

    def __next__(self) -> Item:
        self.top_up()
        if not self._waiting:
            self._pool.shutdown()
            raise StopIteration
        return self._waiting.popleft().result()

    def top_up(self) -> None:
        """Call it once a step has started, or the thread holds the lock that starting it needs."""
        self._waiting.extend(
            map(self._pool.submit, islice(self._makers, AHEAD - len(self._waiting)))
        )
