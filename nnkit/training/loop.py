"""The training loop of every task: steps, validation, the best model and checkpoints."""

import logging
import math
import time
from bisect import bisect
from collections.abc import Callable
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.errors import InputError
from nnkit._core.settings import Settings
from nnkit._core.sizes import ceil_div
from nnkit.graph import set_compute_dtype
from nnkit.training.batch_statistics import BatchStatisticsPass
from nnkit.training.config import TaskConfig
from nnkit.training.dataset import Dataset
from nnkit.training.devices import Team
from nnkit.training.monitor import Monitor
from nnkit.training.prefetch import Prefetched
from nnkit.training.run import Run
from nnkit.training.signals import HeldSignals, Interrupted
from nnkit.training.step import StepResult, Trainer, TrainState
from nnkit.training.tasks import Task, Validation, task_for

logger = logging.getLogger(__name__)

# The learning rate of each is listed beforehand.
MAX_UPDATES = 20_000_000
# Before a validation, batch statistics are taken from this share of an epoch, and this many
# batches at least. A whole pass would add a third to the epoch's time.
_STATISTICS_SHARE, _MIN_STATISTICS_BATCHES = 1 / 8, 8


_Sums = tuple[float, ...]
"""Of what `Task.finish_step` gives: the loss, its count, and the task's own metrics."""
_ZEROS: _Sums = 0.0, 0.0, 0.0


class _Position(Settings):
    """All of a checkpoint that is not an array. The aliases are the stored names.

    Attributes:
        step: The batches done, over all epochs. It fixes the place in the data.
        epoch_sums: Of this epoch's steps.
        recent_sums: Of the steps since the metrics file's last.
        rate_factor: What going back to the best model has made of the learning rate.
        best: The best validation score so far.
        skipped: The steps since the last update that were not finite.
        logged: The size of the metrics file.
    """

    model_config = Settings.model_config | {"frozen": False}

    step: int = 0
    epoch_sums: _Sums = pydantic.Field(default=_ZEROS, alias="tally")
    recent_sums: _Sums = pydantic.Field(default=_ZEROS, alias="recent")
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


def train(
    config: TaskConfig,
    corpus: Dataset,
    valid: Dataset | None = None,
    monitor: Monitor | None = None,
    start: Any = None,
    *,
    run: Run | None = None,
    team: Team | None = None,
) -> Any:
    """Trains a model for the task that the config names.

    Args:
        config: The run's settings, such as `read_config` returns.
        corpus: The training set, from `load_corpora` or `hybrid.prepare`.
        valid: The validation set, which is scored after each epoch, if there is one.
        monitor: Is told of each step and epoch.
        start: A model to train a copy of, in place of a new one. For CTC or a transducer it is a
            `Network` or a `Recogniser`, and `config_for` gives the config and the vocabulary that
            go with it. A hybrid run needs the network from `hybrid.prepare`.
        run: Where checkpoints, metrics and models go, and where training resumes from. If it has
            finished, its model is returned. By default nothing is written.
        team: The devices to train on; by default the run's, or else one.

    Returns:
        The model after the last epoch, or the mean of the last `training.average`, in inference
        mode. It is a recogniser for CTC or a transducer, and a `Network` for a hybrid run.

    Raises:
        InputError: The settings do not suit the model or the data, the run has other data or
            another starting model, or training diverged.
        Interrupted: A signal stopped a `run`, after a checkpoint.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from nnkit import data, training
        >>> config = training.Config(
        ...     model={"hidden_features": 8, "layers": 1, "bidirectional": False},
        ...     training={"epochs": 60, "learning_rate": 0.05},
        ... )
        >>> features = list(np.random.default_rng(0).normal(size=(2, 8, 23)).astype("float32"))
        >>> utterances = [data.Utterance(key, Path()) for key in ("first", "second")]
        >>> vocabulary = data.Vocabulary.build([("no", "yes")], "words")
        >>> labels = [vocabulary.encode(["yes"]), vocabulary.encode(["no"])]
        >>> corpus = training.Corpus(utterances, features, labels, vocabulary)
        >>> training.train(config, corpus).transcribe(features)
        [('yes',), ('no',)]
    """
    team = team or (run.team if run else Team())
    task = task_for(config)(config, corpus, valid, start, team)
    if config.training.revert and valid is None:
        raise InputError("training.revert needs validation data; pass --valid.")
    if run is not None:
        sets = {"training data": corpus, "validation data": valid}
        fingerprints = {name: each.fingerprint for name, each in sets.items() if each is not None}
        run.begin(fingerprints, start if isinstance(start, nnx.Module | None) else start.model)
        if run.was_finished:
            run.finish()
            return task.load(run.model)
    loop = _Loop(task, monitor or Monitor(), run)
    try:
        if run is not None:
            loop.resume(run)
        with HeldSignals(run is not None) as signals:
            loop.run_to_end(signals)
    except Exception:
        if run is not None:
            run.abandon()
        raise
    trained = task.export(loop.trainer.model(), 1.0)
    if run is not None:
        loop.save(trained, run.model)
        run.finish()
    return trained


class _Loop:
    def __init__(self, task: Task, monitor: Monitor, run: Run | None):
        self.task, self.monitor, self.run, self.team = task, monitor, run, task.team
        self.settings = settings = task.config.training
        if (total := settings.epochs * ceil_div(task.steps(1), settings.accumulate)) > MAX_UPDATES:
            raise InputError(
                f"training.epochs is {settings.epochs:,}, which makes {total:,} updates, and the "
                f"limit is {MAX_UPDATES:,}."
            )
        steps = [task.steps(epoch) for epoch in range(1, settings.epochs + 1)]
        updates = [ceil_div(count, settings.accumulate) for count in steps]
        self.first_steps, self.first_updates = ([0, *accumulate(n)] for n in (steps, updates))
        self.rates = task.rates(updates)
        seed, accumulates = task.config.seed, settings.accumulate > 1
        self.trainer = Trainer(task.model, self._loss, task.optimiser, seed, task.team, accumulates)
        self.statistics = BatchStatisticsPass(task, self.trainer, self._loss)
        task.carry = task.team.replicate(task.carry)
        self.best = _copy(self.trainer.state) if settings.revert else None
        self.total = None
        if settings.average > 1:
            self.total = jax.tree.map(jnp.zeros_like, _averaged(self.trainer.state))
        self.position, self.checkpoints = _Position(), None
        self.saved_at, self.rate = time.monotonic(), 0.0
        # Whether the last validation has gathered the batch statistics that the final model needs.
        self.has_final_statistics = False

    def resume(self, run: Run) -> None:
        # Orbax takes a second to import.
        from nnkit.training.checkpoints import Checkpoints

        self.checkpoints = Checkpoints(run)
        if restored := self.checkpoints.restore(self._arrays(), padded="carry"):
            self.trainer.state, self.best, self.total, self.task.carry = restored[0]
            self.position = _Position.parse(restored[1], run.checkpoints)
        run.rewind_metrics(self.position.logged)

    def run_to_end(self, signals: HeldSignals) -> None:
        position = self.position
        self.monitor.start(self.task.model, self.first_steps[-1])
        if position.step:
            self.monitor.resume(bisect(self.first_steps, position.step), position.step)
        elif self.task.validates_first and (validation := self._validate()):
            self.monitor.baseline(validation.scores)
            self.monitor.epoch_metrics(0, validation.metrics)
            self._keep_if_best(validation)
            self._log("epoch", 0, **validation.metrics)
        for epoch in range(1, self.settings.epochs + 1):
            if position.step < self.first_steps[epoch]:
                self._run_epoch(epoch, signals)
        if self.total is not None:
            count, state = min(self.settings.average, self.settings.epochs), self.trainer.state
            params, statistics = jax.tree.map(lambda x: x / count, self.total)
            rest = nnx.merge_state(state.rest, statistics)
            self.trainer.state = state._replace(params=params, rest=rest)
        if self.total is not None or not self.has_final_statistics:
            self.statistics.run(self.settings.epochs, 1.0)

    def save(self, trained: Any, path: Path) -> None:
        with self.team.sharing_errors():
            if self.team.leads:
                self.task.save(trained, path)

    def _run_epoch(self, epoch: int, signals: HeldSignals) -> None:
        position, (first, end) = self.position, self.first_steps[epoch - 1 : epoch + 1]
        started, frames = time.perf_counter(), 0
        batches = Prefetched(self.task.batches(epoch)[position.step - first :])
        for batch in self.team.in_lockstep(batches):
            sums, norm = self._step(epoch, batch, batches.top_up)
            position.epoch_sums = _added(position.epoch_sums, sums)
            position.recent_sums = recent = _added(position.recent_sums, sums)
            frames += (count := int(batch.lengths.sum()))
            speed = {"frames_per_second": round(frames / (time.perf_counter() - started), 1)}
            self.monitor.step(_means(sums)[0], count)
            if position.step % self.settings.log_steps == 0:
                loss, position.recent_sums = _means(recent)[0] if recent[1] else math.nan, _ZEROS
                self._log("step", epoch, loss=loss, gradient_norm=norm, **speed)
            if position.step == end:
                self._end_epoch(epoch, speed)
            self._checkpoint_if_due(signals)

    def _step(self, epoch: int, batch: Any, meanwhile: Callable[[], None]) -> tuple[_Sums, float]:
        position, (first, end) = self.position, self.first_steps[epoch - 1 : epoch + 1]
        update, place = divmod(position.step - first, self.settings.accumulate)
        due = place + 1 == self.settings.accumulate or position.step + 1 == end
        self.rate = position.rate_factor * float(self.rates[self.first_updates[epoch - 1] + update])
        inputs = self.task.inputs(self.trainer, batch, self._progress())
        sequences = int(np.count_nonzero(batch.lengths))
        result = self.trainer.step(inputs, position.step, self.rate, sequences, due)
        meanwhile()
        sums = tuple(map(float, self.task.finish_step(batch, result)))
        position.step += 1
        if result.finite:
            position.skipped *= not due
            return sums, math.sqrt(np.asarray(result.squares).sum())
        position.skipped += 1
        cause = self._cause(batch, result)
        if position.skipped >= min(self.settings.most_skipped, end - first):
            raise InputError(
                f"Training diverged in epoch {epoch}: {position.skipped} steps in a row were not "
                f"finite. In the last, {cause}. Check that data, or lower training.learning_rate "
                "in a new run."
            )
        logger.warning(f"Step {position.step} was skipped: {cause}.")
        return _ZEROS, math.nan

    def _cause(self, batch: Any, result: StepResult) -> str:
        loss, squares = jax.device_get((result.loss, result.squares))
        keys = [self.task.corpus.keys[int(index)] for index in batch.indices if index >= 0]
        where = f"on the batch of {', '.join(keys[:3])}{', ...' * (len(keys) > 3)}"
        if not np.isfinite(loss):
            return f"the loss was {loss} {where}"
        if np.isfinite(squares.sum()):
            return f"the update, at a rate of {self.rate:g}, overflowed {where}"
        name = self.trainer.names[np.nan_to_num(squares, nan=np.inf).argmax()]
        return f"the gradient of {name} was NaN or too large {where}"

    def _end_epoch(self, epoch: int, speed: dict[str, float]) -> None:
        task, position, settings = self.task, self.position, self.settings
        if task.valid is not None:
            steps = self.first_steps[epoch] - self.first_steps[epoch - 1]
            batches = max(int(_STATISTICS_SHARE * steps), _MIN_STATISTICS_BATCHES)
            self.has_final_statistics = self.statistics.run(epoch, self._progress(), batches)
        validation = self._validate()
        metrics = dict(zip(("loss", *task.metric_names), _means(position.epoch_sums), strict=False))
        metrics |= validation.metrics if validation else {}
        task.report(self.monitor, epoch, metrics, validation and validation.scores)
        self.monitor.epoch_metrics(epoch, metrics)
        verdict = {"best": self._keep_if_best(validation)} if validation else {}
        if settings.revert and not verdict["best"]:
            self.trainer.state, verdict["reverted"] = _copy(self.best), True
            self.has_final_statistics = False
            position.rate_factor *= settings.revert
            self.monitor.revert(position.rate_factor)
        if self.total is not None and epoch > settings.epochs - settings.average:
            self.total = jax.tree.map(jnp.add, self.total, _averaged(self.trainer.state))
        position.epoch_sums = _ZEROS
        self._log("epoch", epoch, **speed, **metrics, **verdict)

    def _validate(self) -> Validation | None:
        valid = self.task.valid
        return None if valid is None else self.task.validate(self.trainer, valid, self._progress())

    def _keep_if_best(self, validation: Validation) -> bool:
        score, best = getattr(validation, self.settings.best_by), self.position.best
        if not (math.isfinite(score) and (best is None or score <= best)):
            return False
        self.position.best = score
        self.best = self.best and _copy(self.trainer.state)
        if self.run is not None:
            self.save(self.task.export(self.trainer.model(), self._progress()), self.run.best)
        return True

    def _checkpoint_if_due(self, signals: HeldSignals) -> None:
        if self.checkpoints is None:
            return
        due = time.monotonic() - self.saved_at >= 60 * self.settings.checkpoint_minutes
        due, signal = self.team.largest(due, signals.received)
        if due or signal:
            position = self.position.model_dump(mode="json", by_alias=True)
            self.checkpoints.save(self.position.step, self._arrays(), position)
            self.saved_at = time.monotonic()
        if signal:
            raise Interrupted(signal)

    def _log(self, kind: str, epoch: int, **metrics: Any) -> None:
        if self.run is not None:
            line = {"kind": kind, "epoch": epoch, "step": self.position.step}
            rate = {"learning_rate": self.rate} if epoch else {}
            with self.team.sharing_errors():
                self.position.logged = self.run.log(line | rate | metrics)

    def _loss(self, model: nnx.Module, inputs: Any, key: PRNGKeyArray) -> tuple[Array, Any]:
        if self.settings.dtype != "float32":
            set_compute_dtype(model, jnp.dtype(self.settings.dtype))
        return self.task.loss(model, inputs, key)

    def _arrays(self) -> _Arrays:
        return _Arrays(self.trainer.state, self.best, self.total, self.task.carry)

    def _progress(self) -> float:
        return self.position.step / self.first_steps[-1]


def _added(one: _Sums, other: _Sums) -> _Sums:
    return tuple(map(sum, zip_longest(one, other, fillvalue=0.0)))


def _means(sums: _Sums) -> list[float]:
    """The loss and the task's own metrics, each divided by the count."""
    loss, count, *others = sums
    return [each / max(count, 1) for each in (loss, *others)]


def _copy(tree: Any) -> Any:
    """A step donates the state's buffers."""
    return jax.tree.map(lambda leaf: leaf.copy(), tree)


def _averaged(state: TrainState) -> Any:
    return state.params, nnx.filter_state(state.rest, nnx.BatchStat)
