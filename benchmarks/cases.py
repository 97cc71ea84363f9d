"""What a row of the table is made from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

Call = Callable[[], object]


class Target(NamedTuple):
    """The least ratio of `against`'s time to nnkit's. By default that is the fastest peer's."""

    ratio: float
    against: str | None = None


@dataclass(frozen=True)
class Workload:
    """The same work, set up for each implementation. No call has been made yet.

    Attributes:
        ours: By interface.
        references: Calls that are timed alike, but are not peers doing the same work.
        start_ups: By peer, a call that does none of the work. Its time is subtracted.
        peers_repeat: How many times over the peers do the work.
        flops: Those of the matrix products that the work needs.
        moved_bytes: What it must read and write, where that takes longer than its arithmetic.
        less_work: The interfaces to which that roofline does not apply.
        once: It takes minutes, so each first call is all that is timed.
    """

    ours: Mapping[str, Call]
    peers: Mapping[str, Call] = field(default_factory=dict)
    references: Mapping[str, Call] = field(default_factory=dict)
    start_ups: Mapping[str, Call] = field(default_factory=dict)
    peers_repeat: int = 1
    flops: float = 0.0
    moved_bytes: float = 0.0
    dtype: str = "float32"
    precision: str | None = None
    less_work: tuple[str, ...] = ()
    once: bool = False
    note: str = ""


class Case(NamedTuple):
    """`roofline_share` is a second target: the least share of the roofline's speed."""

    work: str
    input: str
    build: Callable[[], Workload]
    target: Target | None = None
    roofline_share: float = 0.0
    torchaudio: bool = False
    environment: Mapping[str, str] = {}


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def between(rng: np.random.Generator, least: int, most: int, step: int = 1) -> int:
    return step * int(rng.integers(least // step, most // step + 1))


def noise(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Jitted:
    """A call that compiles when it is first made, and then knows its own memory."""

    def __init__(self, function: Callable, *arguments: Any):
        self._function, self._arguments = function, jax.device_put(arguments)
        self.compiled: Any = None

    def __call__(self) -> Any:
        if self.compiled is None:
            self.compiled = jax.jit(self._function).lower(*self._arguments).compile()
        return self.compiled(*self._arguments)
