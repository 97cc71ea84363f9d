"""The training loop of every task: steps, validation, the best model and checkpoints."""

import logging
import math
import time
from bisect import bisect
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.errors import InputError
from nnkit._core.settings import Settings
from nnkit._core.sizes import ceil_div
from nnkit.graph.edit.precision import set_compute_dtype
from nnkit.training.batch_statistics import BatchStatisticsPass
from nnkit.training.job import Job, Tally, Validation
from nnkit.training.monitor import Monitor
from nnkit.training.prefetch import Prefetched
from nnkit.training.run import Run
from nnkit.training.signals import HeldSignals, Interrupted
from nnkit.training.step import Outcome, Trainer, TrainState
from nnkit.training.team import Team

logger = logging.getLogger(__name__)

# The learning rate of each is listed beforehand.
MOST_UPDATES = 20_000_000
# Before a validation, batch statistics are taken from this share of an epoch, and this many
# batches at least. A whole pass would add a third to the epoch's time.
_STATISTICS_SHARE, _LEAST_STATISTICS_BATCHES = 1 / 8, 8


class _Position(Settings):
    """All of a checkpoint that is not an array.

    Attributes:
        step: The batches done, over all epochs. It fixes the place in the data.
        tally: Of this epoch's steps.
        recent: Of the steps since the metrics file's last.
        rate_factor: What going back to the best model has made of the learning rate.
        best: The best validation score so far.
        skipped: The steps since the last update that were not finite.
        logged: The size of the metrics file.
    """

    model_config = Settings.model_config | {"frozen": False}

    step: int = 0
    tally: Tally = Tally()
    recent: Tally = Tally()
    rate_factor: float = 1.0
    best: float | None = None
    skipped: int = 0
    logged: int = 0


class _Arrays(NamedTuple):
    """`best` is kept only to go back to, and `total` only to average."""

    state: TrainState
    best: TrainState | None
    total: tuple[nnx.State, nnx.State] | None
    carry: Any


def run_epochs(job: Job, monitor: Monitor | None, run: Run | None, team: Team) -> Any:
    """Trains, from the run's checkpoint if it has one, and returns the job's product."""
    if job.settings.revert and "validation data" not in job.fingerprints:
        raise InputError("training.revert needs validation data; pass --valid.")
    if run is not None:
        run.begin(job.fingerprints, job.signature)
        if run.was_finished:
            run.finish()
            return job.load(run.model)
    loop = _Loop(job, monitor or Monitor(), run, team)
    with ExitStack() as stack:
        try:
            if run is not None:
                loop.resume(run, stack)
            loop.finish(stack.enter_context(HeldSignals(run is not None)))
        except Exception:
            if run is not None:
                run.abandon()
            raise
    product = job.product(loop.trainer.model(), 1.0)
    if run is not None:
        with team.failing_together():
            if team.leads:
                job.save(product, run.model)
        run.finish()
    return product


class _Loop:
    def __init__(self, job: Job, monitor: Monitor, run: Run | None, team: Team):
        self.job, self.monitor, self.run, self.team = job, monitor, run, team
        self.settings = settings = job.settings
        if (total := settings.epochs * ceil_div(job.steps(1), settings.accumulate)) > MOST_UPDATES:
            raise InputError(
                f"training.epochs is {settings.epochs:,}, which makes {total:,} updates, and the "
                f"limit is {MOST_UPDATES:,}."
            )
        steps = [job.steps(epoch) for epoch in range(1, settings.epochs + 1)]
        updates = [ceil_div(count, settings.accumulate) for count in steps]
        self.first_steps, self.first_updates = ([0, *accumulate(n)] for n in (steps, updates))
        self.rates = job.rates(updates)
        self.trainer = Trainer(
            job.model, self._loss, job.optimiser, job.seed, team, settings.accumulate > 1
        )
        self.statistics = BatchStatisticsPass(job, self.trainer, self._loss)
        job.carry = team.replicate(job.carry)
        self.best = _copy(self.trainer.state) if settings.revert else None
        self.total = None
        if settings.average > 1:
            self.total = jax.tree.map(jnp.zeros_like, _averaged(self.trainer.state))
        self.position, self.checkpoints = _Position(), None
        self.saved_at, self.rate = time.monotonic(), 0.0

    def resume(self, run: Run, stack: ExitStack) -> None:
        # Orbax takes a second to import.
        from nnkit.training.checkpoints import Checkpoints

        self.checkpoints = stack.enter_context(closing(Checkpoints(run.checkpoints, self.team)))
        if restored := self.checkpoints.restore(self._arrays(), padded="carry"):
            self.trainer.state, self.best, self.total, self.job.carry = restored[0]
            self.position = _Position.parse(restored[1], run.checkpoints)
        run.rewind_metrics(self.position.logged)

    def finish(self, signals: HeldSignals) -> None:
        position = self.position
        self.monitor.start(self.job.model, self.first_steps[-1])
        if position.step:
            self.monitor.resume(bisect(self.first_steps, position.step), position.step)
        elif self.job.has_baseline and (validation := self.job.validate(self.trainer, 0.0)):
            self.monitor.baseline(validation.scores)
            self._judge(validation)
            self._log("epoch", 0, **validation.metrics)
        for epoch in range(1, self.settings.epochs + 1):
            if position.step < self.first_steps[epoch]:
                self._run_epoch(epoch, signals)
        if self.total is not None:
            count, state = min(self.settings.average, self.settings.epochs), self.trainer.state
            params, statistics = jax.tree.map(lambda x: x / count, self.total)
            rest = nnx.merge_state(state.rest, statistics)
            self.trainer.state = state._replace(params=params, rest=rest)
        self.statistics.run(self.settings.epochs, 1.0)

    def _run_epoch(self, epoch: int, signals: HeldSignals) -> None:
        position, (first, end) = self.position, self.first_steps[epoch - 1 : epoch + 1]
        started, frames = time.perf_counter(), 0
        batches = Prefetched(self.job.batches(epoch)[position.step - first :])
        for batch in self.team.agreed(batches):
            tally, norm = self._step(epoch, batch, batches.top_up)
            position.tally, recent = position.tally.plus(tally), position.recent.plus(tally)
            position.recent = recent
            frames += (count := int(batch.lengths.sum()))
            speed = {"frames_per_second": round(frames / (time.perf_counter() - started), 1)}
            self.monitor.step(tally.mean_loss, count)
            if position.step % self.settings.log_steps == 0:
                loss, position.recent = recent.mean_loss if recent.units else math.nan, Tally()
                self._log("step", epoch, loss=loss, gradient_norm=norm, **speed)
            if position.step == end:
                self._end_epoch(epoch, speed)
            self._checkpoint_if_due(signals)

    def _step(self, epoch: int, batch: Any, meanwhile: Callable[[], None]) -> tuple[Tally, float]:
        position, (first, end) = self.position, self.first_steps[epoch - 1 : epoch + 1]
        update, place = divmod(position.step - first, self.settings.accumulate)
        due = place + 1 == self.settings.accumulate or position.step + 1 == end
        self.rate = position.rate_factor * float(self.rates[self.first_updates[epoch - 1] + update])
        inputs = self.job.inputs(self.trainer, batch, self._progress())
        sequences = int(np.count_nonzero(batch.lengths))
        outcome = self.trainer.step(inputs, position.step, self.rate, sequences, due)
        meanwhile()
        tally, position.step = self.job.finish_step(batch, outcome), position.step + 1
        if outcome.finite:
            position.skipped *= not due
            return tally, math.sqrt(np.asarray(outcome.squares).sum())
        position.skipped += 1
        cause = self._cause(batch, outcome)
        if position.skipped >= min(self.settings.most_skipped, end - first):
            raise InputError(
                f"Training diverged in epoch {epoch}: {position.skipped} steps in a row were not "
                f"finite. In the last, {cause}. Check that data, or lower training.learning_rate "
                "in a new run."
            )
        logger.warning(f"Step {position.step} was skipped: {cause}.")
        return Tally(), math.nan

    def _cause(self, batch: Any, outcome: Outcome) -> str:
        loss, squares = jax.device_get((outcome.loss, outcome.squares))
        keys = [self.job.keys[int(index)] for index in batch.indices if index >= 0]
        where = f"on the batch of {', '.join(keys[:3])}{', ...' * (len(keys) > 3)}"
        if not np.isfinite(loss):
            return f"the loss was {loss} {where}"
        if np.isfinite(squares.sum()):
            return f"the update, at a rate of {self.rate:g}, overflowed {where}"
        name = self.trainer.names[np.nan_to_num(squares, nan=np.inf).argmax()]
        return f"the gradient of {name} was NaN or too large {where}"

    def _end_epoch(self, epoch: int, metrics: dict[str, Any]) -> None:
        position = self.position
        if "validation data" in self.job.fingerprints:
            steps = self.first_steps[epoch] - self.first_steps[epoch - 1]
            batches = max(int(_STATISTICS_SHARE * steps), _LEAST_STATISTICS_BATCHES)
            self.statistics.run(epoch, self._progress(), batches)
        validation = self.job.validate(self.trainer, self._progress())
        metrics = metrics | {"loss": position.tally.mean_loss}
        scores = validation and validation.scores
        metrics |= self.job.report(self.monitor, epoch, position.tally, scores)
        if validation is not None:
            metrics |= validation.metrics | {"best": self._judge(validation)}
            if self.settings.revert and not metrics["best"]:
                self.trainer.state, metrics["reverted"] = _copy(self.best), True
                position.rate_factor *= self.settings.revert
                self.monitor.revert(position.rate_factor)
        if self.total is not None and epoch > self.settings.epochs - self.settings.average:
            self.total = jax.tree.map(jnp.add, self.total, _averaged(self.trainer.state))
        position.tally = Tally()
        self._log("epoch", epoch, **metrics)

    def _judge(self, validation: Validation) -> bool:
        """Keeps the model if it is the best so far."""
        score, best = getattr(validation, self.settings.best_by), self.position.best
        if not (math.isfinite(score) and (best is None or score <= best)):
            return False
        self.position.best = score
        self.best = self.best and _copy(self.trainer.state)
        if self.run is not None:
            product = self.job.product(self.trainer.model(), self._progress())
            with self.team.failing_together():
                if self.team.leads:
                    self.job.save(product, self.run.best)
        return True

    def _checkpoint_if_due(self, signals: HeldSignals) -> None:
        if self.checkpoints is None:
            return
        due = time.monotonic() - self.saved_at >= 60 * self.settings.checkpoint_minutes
        due, signal = self.team.largest(due, signals.received)
        if due or signal:
            position = self.position.model_dump(mode="json")
            self.checkpoints.save(self.position.step, self._arrays(), position)
            self.saved_at = time.monotonic()
        if signal:
            raise Interrupted(signal)

    def _log(self, kind: str, epoch: int, **metrics: Any) -> None:
        if self.run is not None:
            line = {"kind": kind, "epoch": epoch, "step": self.position.step}
            rate = {"learning_rate": self.rate} if epoch else {}
            with self.team.failing_together():
                self.position.logged = self.run.log(line | rate | metrics)

    def _loss(self, model: nnx.Module, inputs: Any, key: PRNGKeyArray) -> tuple[Array, Any]:
        if self.settings.dtype != "float32":
            set_compute_dtype(model, jnp.dtype(self.settings.dtype))
        return self.job.loss(model, inputs, key)

    def _arrays(self) -> _Arrays:
        return _Arrays(self.trainer.state, self.best, self.total, self.job.carry)

    def _progress(self) -> float:
        return self.position.step / self.first_steps[-1]


def _copy(tree: Any) -> Any:
    """A step donates the state's buffers."""
    return jax.tree.map(lambda leaf: leaf.copy(), tree)


def _averaged(state: TrainState) -> Any:
    return state.params, nnx.filter_state(state.rest, nnx.BatchStat)
