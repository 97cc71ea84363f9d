"""Interleaved timing, the FLOP floor and Markdown tables."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# Long enough for the previous contestant's worker threads to stop spinning. A GPU gets no pause,
# which would let its clock fall.
PAUSE_SECONDS = 0.05


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def race(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each call's median seconds. They take turns, and each turn starts with an untimed call."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0 if on_gpu() else PAUSE_SECONDS)
            jax.block_until_ready(call())
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def peak_flops(dtype: DTypeLike) -> float:
    """The best rate that XLA reaches on a large matrix product."""
    product = jax.jit(lambda a: jnp.matmul(a, a, preferred_element_type=jnp.float32))
    rates = []
    for size in (8192,) if on_gpu() else (1024, 2048):
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        for _ in range(15):
            rates.append(2 * size**3 / race({"": lambda a=matrix: product(a)}, 1)[""])
    return max(rates)


def describe_machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "torch"))
    return (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}, "
        f"Python {platform.python_version()}, {packages}"
    )


def print_header(title: str, columns: list[str]) -> None:
    print(f"\n### {title}\n")
    print_row(columns)
    print_row("---" for _ in columns)


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(runs: list[dict[str, float]], name: str, digits: int = 1) -> str:
    return " / ".join(f"{run[name] * 1e3:.{digits * (run[name] < 0.1)}f}" for run in runs)


def pair(values: list[float]) -> str:
    return " / ".join(f"{value:.2f}" for value in values)


def mean_pair(rows: list[list[float]]) -> str:
    return f"**{pair([statistics.geometric_mean(column) for column in zip(*rows, strict=True)])}**"
