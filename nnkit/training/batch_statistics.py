"""Batch norm's statistics of the data, in place of those of the last few minibatches."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnkit._core.modules import modules_of_type
from nnkit.functional import BatchStatistics
from nnkit.layers import BatchNorm
from nnkit.training.prefetch import Prefetched
from nnkit.training.step import Loss, StepResult, Trainer, TrainState
from nnkit.training.tasks import Task

MAX_FRAMES = 1 << 20
"""About three hours, beyond which the statistics no longer change."""

_Gathered = dict[str, BatchStatistics]


class BatchStatisticsPass:
    """Runs training batches through fixed weights, with no augmentation and no dropout."""

    def __init__(self, task: Task, trainer: Trainer, loss: Loss):
        self._task, self._trainer, self._loss = task, trainer, loss
        self._needed = bool(_gathering(task.model))
        self._gather = jax.jit(self._add_batch, out_shardings=trainer.team.replicated)
        self._store = jax.jit(self._stored, out_shardings=trainer.team.replicated)

    def run(self, epoch: int, progress: float, batches: int | None = None) -> bool:
        """Replaces the trainer's statistics with those of the epoch's first `batches`, or all.

        Returns whether a pass with no such limit would have read the same batches.
        """
        if not self._needed:
            return True
        task, trainer, team = self._task, self._trainer, self._trainer.team
        empty = {path: norm.statistics.scaled(0) for path, norm in _gathering(task.model).items()}
        gathered, carry = team.replicate(empty), task.carry
        makers, frames = task.batches(epoch, augmented=False), 0
        for batch in team.in_lockstep(Prefetched(makers[:batches])):
            inputs = task.inputs(trainer, batch, progress)
            with team.context():
                gathered, result = self._gather(trainer.state, gathered, inputs)
            task.finish_step(batch, result)
            if (frames := frames + int(batch.lengths.sum())) >= MAX_FRAMES:
                break
        task.carry = carry
        with team.context():
            trainer.state = trainer.state._replace(rest=self._store(trainer.state, gathered))
        return frames >= MAX_FRAMES or len(makers[:batches]) == len(makers)

    def _add_batch(
        self, state: TrainState, gathered: _Gathered, inputs: Any
    ) -> tuple[_Gathered, StepResult]:
        norms = _gathering(model := self._trainer.model(state))
        model.eval()
        for path, norm in norms.items():
            norm.train()
            norm.set_time_constants(math.inf, 0)
            norm.set_statistics(gathered[path])
        loss, aux = self._loss(model, inputs, jax.random.key(0))
        result = StepResult(loss, aux, jnp.zeros(0), jnp.isfinite(loss))
        return {path: norm.statistics for path, norm in norms.items()}, result

    def _stored(self, state: TrainState, gathered: _Gathered) -> nnx.State:
        for path, norm in _gathering(model := self._trainer.model(state)).items():
            # A layer that the loss does not reach has seen nothing.
            seen, pair = gathered[path].samples > 0, (gathered[path], norm.statistics)
            norm.set_statistics(jax.tree.map(partial(jnp.where, seen), *pair))
        return nnx.state(model, nnx.Not(nnx.Param))


def _gathering(model: nnx.Module) -> dict[str, BatchNorm]:
    norms = modules_of_type(model, BatchNorm)
    return {path: norm for path, norm in norms.items() if norm.gathers_statistics}
