"""Interleaved timing, and the roofline: the least time that this machine needs for some work."""

import functools
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.cases import Call, Case, Jitted, Workload, noise, on_gpu
from benchmarks.memory import peak_bytes
from benchmarks.processes import Usage

# Long enough for the previous call's worker threads to stop spinning. A GPU gets no pause,
# which would let its clock fall.
PAUSE_SECONDS = 0.05
# A longer call warms its own caches.
BRIEF_SECONDS = 0.25
CASE_SECONDS = 6.0
FEWEST_ROUNDS = 3
ROOFLINE = "the roofline"


class Measurement:
    """Makes each first call, which compiles. `rows` then times them."""

    def __init__(self, case: Case, alone: bool):
        """Unless it is `alone`, other measurements need JAX's caches to stay as they are."""
        self.workload = workload = case.build()
        self.calls = {**workload.ours, **workload.peers, **workload.references}
        self.firsts: dict[str, float] = {}
        self.usages: dict[str, Usage] = {}
        self._cleared = list(workload.ours)[:-1] if alone and not workload.once else []
        for name in () if workload.once else workload.ours:
            if alone:
                jax.clear_caches()
            self._first_call(name)

    def rows(self, most_rounds: int) -> Iterator[dict[str, Any]]:
        workload = self.workload
        for name in self._cleared:
            seconds_of(self.calls[name])
        for name in [name for name in self.calls if name not in self.firsts]:
            self._first_call(name)
        product, share = _roofline_work(workload)
        rooflines = [seconds_of(product) for _ in range(3)]
        samples = {name: [seconds] for name, seconds in self.firsts.items()}
        if not workload.once:
            samples = time_interleaved(self.calls | {ROOFLINE: product}, most_rounds)
            rooflines += samples.pop(ROOFLINE)
        times = {name: statistics.median(each) for name, each in samples.items()}
        for name, call in workload.start_ups.items():
            times[name] -= min(seconds_of(call) for _ in range(2))
        for name in workload.ours:
            yield {
                "interface": name,
                "seconds": times[name],
                "peers": {peer: times[peer] / workload.peers_repeat for peer in workload.peers},
                "references": {each: times[each] for each in workload.references},
                "roofline": min(rooflines) * share * (name not in workload.less_work),
                "compiling": None if workload.once else max(self.firsts[name] - times[name], 0),
                "peak": self._peak_bytes(name),
                "note": workload.note,
            }

    def _first_call(self, name: str) -> None:
        start = time.perf_counter()
        result = jax.block_until_ready(self.calls[name]())
        self.firsts[name] = time.perf_counter() - start
        if isinstance(result, Usage):
            self.usages[name] = result

    def _peak_bytes(self, name: str) -> int | None:
        return self.usages[name].peak_bytes if name in self.usages else peak_bytes(self.calls[name])


def time_interleaved(calls: Mapping[str, Call], most_rounds: int) -> dict[str, list[float]]:
    """Each call's seconds in each round. A brief call is first made once more, untimed."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    start = time.perf_counter()
    for done in range(most_rounds):
        if done >= FEWEST_ROUNDS and time.perf_counter() - start > CASE_SECONDS:
            break
        for name, call in calls.items():
            time.sleep(0 if on_gpu() else PAUSE_SECONDS)
            seconds = seconds_of(call)
            times[name].append(seconds_of(call) if seconds < BRIEF_SECONDS else seconds)
    return times


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _roofline_work(workload: Workload) -> tuple[Call, float]:
    """A call that runs at the machine's best rate, and how many of it the work amounts to."""
    call, amount = (
        _product(workload.dtype, workload.precision) if workload.flops else _pass_over_memory()
    )
    return call, (workload.flops or workload.moved_bytes) / amount


@functools.cache
def _product(dtype: str, precision: str | None) -> tuple[Call, float]:
    size = 8192 if on_gpu() else 1280
    matrix = jnp.asarray(noise(0, size, size), dtype)
    call = Jitted(
        lambda a: jnp.matmul(a, a, precision=precision, preferred_element_type=jnp.float32), matrix
    )
    call()
    return call, 2.0 * size**3


@functools.cache
def _pass_over_memory() -> tuple[Call, float]:
    arrays = [jnp.zeros(1 << (28 if on_gpu() else 25), jnp.float32)]
    add = jax.jit(lambda a: a + 1, donate_argnums=0).lower(arrays[0]).compile()

    def call() -> jax.Array:
        arrays[0] = add(arrays[0])
        return arrays[0]

    return call, 2.0 * call().nbytes
