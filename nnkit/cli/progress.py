"""Training progress: a bar on a terminal, and a line per epoch everywhere."""

import time
from collections.abc import Mapping
from typing import Self

import jax
from flax import nnx
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from nnkit.training import Monitor

# Any other metric is shown by its name, to four decimals.
_FORMATS = {
    "accuracy": "accuracy {:.2%}",
    "valid_accuracy": "accuracy {:.2%}",
    "valid_wer": "WER {:.2%}",
    "valid_risk": "risk {:.5f}",
}


class ProgressBar(Monitor):
    """Shows the loss, and the epoch's frames per second, padding excluded."""

    def __init__(self, epochs: int):
        self._epochs = epochs
        console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", total=None)
        self._begin_epoch(1)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def start(self, model: nnx.Module, steps: int) -> None:
        parameters = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
        self._bar.console.print(f"model: {parameters:,} parameters; {steps:,} steps")
        self._bar.update(self._task, total=steps)
        self._begin_epoch(1)

    def resume(self, epoch: int, steps: int) -> None:
        self._bar.console.print(f"resuming after step {steps:,}")
        self._bar.update(self._task, completed=steps)
        self._begin_epoch(epoch)

    def revert(self, rate_factor: float) -> None:
        self._bar.console.print(f"back to the best model, at {rate_factor:g} times the rate")

    def step(self, loss: float, frames: int) -> None:
        self._frames += frames
        self._frames_per_second = self._frames / (time.perf_counter() - self._started)
        self._bar.update(self._task, advance=1, description=self._describe(loss))

    def epoch_metrics(self, epoch: int, metrics: Mapping[str, float]) -> None:
        scores = [_shown(name, value) for name, value in metrics.items() if name != "loss"]
        start = self._describe(metrics["loss"]) if epoch else "before training"
        self._bar.console.print("  ".join([start, *scores]))
        self._begin_epoch(epoch + 1)

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch, self._frames, self._frames_per_second = epoch, 0, 0.0
        self._started = time.perf_counter()

    def _describe(self, loss: float) -> str:
        epoch = f"epoch {self._epoch}/{self._epochs}"
        return f"{epoch}  loss {loss:.4f}  {self._frames_per_second:,.0f} frames/s"


def _shown(name: str, value: float) -> str:
    return _FORMATS.get(name, name.replace("_", " ") + " {:.4f}").format(value)
