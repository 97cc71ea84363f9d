"""One jitted update of a model, with its training rules and statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from nnkit._core.modules import copy_of
from nnkit.layers.gradients import value_and_grad
from nnkit.training.devices import Team

Loss = Callable[[Any, Any, PRNGKeyArray], tuple[Array, Any]]
"""From `(model, batch, key)` to the loss, and anything else that is wanted of a step."""
Optimiser = Callable[[optax.Schedule], optax.GradientTransformation]
"""Builds the optimiser around a schedule, which gives whatever rate the step was called with."""


class TrainState(NamedTuple):
    """`pending` has the gradients and sequences of the batches since the last update."""

    params: nnx.State
    rest: nnx.State
    optimiser: optax.OptState
    pending: tuple[nnx.State, Array] | None


class StepResult(NamedTuple):
    """A step that is not `finite` has changed nothing.

    Attributes:
        aux: The loss's second result.
        squares: The sum of squares of each parameter's gradient.
    """

    loss: Float[Array, ""]
    aux: Any
    squares: Float[Array, " parameters"]
    finite: Bool[Array, ""]


class Trainer:
    """Holds a model's structure, so that all that changes is one `TrainState`.

    Args:
        accumulates: Whether some steps only add to the gradient.
    """

    def __init__(
        self,
        model: nnx.Module,
        loss: Loss,
        optimiser: Optimiser,
        seed: int,
        team: Team | None = None,
        accumulates: bool = False,
    ):
        self.team, self._optimiser, self._seed = team or Team(), optimiser, seed
        self._graph, params, rest = nnx.split(copy_of(model), nnx.Param, ...)
        self._differentiate = value_and_grad(loss, has_aux=True, seed=seed)
        everywhere = self.team.replicated
        self._step = jax.jit(self._take_step, donate_argnums=0, out_shardings=everywhere)
        self._infer = jax.jit(self._run_inference, static_argnums=0, out_shardings=everywhere)
        pending = (optax.tree.zeros_like(params), jnp.float32(0)) if accumulates else None
        state = TrainState(params, rest, optimiser(lambda _: 0.0).init(params), pending)
        self.state: TrainState = self.team.replicate(state)
        self.names = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(params)]

    def step(
        self, batch: Any, number: int, rate: float, sequences: int, update: bool = True
    ) -> StepResult:
        """Does not wait for the result. With the seed, `number` fixes the step's random draws."""
        scalars = np.int32(number), np.float32(rate), np.float32(sequences), np.bool_(update)
        with self.team.context():
            self.state, result = self._step(self.state, batch, *scalars)
        return result

    def infer(self, function: Callable[..., Any], *batches: Any, shared: Any = None) -> Any:
        """`function(model, *batches)`, then any `shared`, in inference mode, as NumPy arrays."""
        arguments = [*self.team.split(batches), *[shared] * (shared is not None)]
        with self.team.context():
            return jax.device_get(self._infer(function, self.state, *arguments))

    def model(self, state: TrainState | None = None) -> Any:
        """It may share its buffers with the state, so the next step spoils it."""
        params, rest, *_ = state or self.team.local(self.state)
        return nnx.merge(self._graph, params, rest, copy=True)

    def _run_inference(self, function: Callable, state: TrainState, *arrays: Any) -> Any:
        model = self.model(state)
        model.eval()
        return function(model, *arrays)

    def _take_step(
        self, old: TrainState, batch: Any, number: Array, rate: Array, sequences: Array, due: Array
    ) -> tuple[TrainState, StepResult]:
        model, key = self.model(old), jax.random.fold_in(jax.random.key(self._seed), number)
        (loss, aux), gradients, _ = self._differentiate(model, batch, key)
        new = old._replace(rest=nnx.state(model, nnx.Not(nnx.Param)))
        if old.pending is None:
            new = self._update(new, rate, gradients, sequences)
        else:
            new = new._replace(pending=optax.tree.add(old.pending, (gradients, sequences)))
            new = lax.cond(due, lambda s: self._update(s, rate, *s.pending), lambda s: s, new)
        squares = jnp.array([jnp.sum(jnp.square(leaf)) for leaf in jax.tree.leaves(gradients)])
        finite = jnp.isfinite(loss + squares.sum() + optax.tree.norm(new.params))
        kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), new, old)
        return kept, StepResult(loss, aux, squares, finite)

    def _update(self, state: TrainState, rate: Array, gradients: Any, sequences: Array) -> Any:
        optimiser = optax.with_extra_args_support(self._optimiser(lambda _: rate))
        updates, moved = optimiser.update(
            gradients, state.optimiser, state.params, sequences=sequences
        )
        params: Any = optax.apply_updates(state.params, updates)
        return TrainState(params, state.rest, moved, optax.tree.zeros_like(state.pending))
