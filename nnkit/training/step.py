"""One jitted update of a model, with its training rules and statistics."""

import importlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import threadpoolctl
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit.errors import InputError
from nnkit.gradients import apply_stats, value_and_grad
from nnkit.layers.preconditioners import Preconditioner
from nnkit.modules import copy_of, modules_of_type


class TrainState(NamedTuple):
    params: nnx.State
    rest: nnx.State
    optimiser: optax.OptState
    steps: Array


class Trainer:
    """Holds a model's structure, so that all that changes is one `TrainState`.

    Args:
        loss: From `(model, batch, key)` to the loss, and anything else that is wanted of a step.
    """

    def __init__(
        self,
        model: nnx.Module,
        loss: Callable[[Any, Any, PRNGKeyArray], tuple[Array, Any]],
        optimiser: optax.GradientTransformation,
        seed: int,
        key: PRNGKeyArray,
    ):
        self._graph, params, rest = nnx.split(copy_of(model), nnx.Param, ...)
        self._differentiate = value_and_grad(loss, has_aux=True, seed=seed)
        self._optimiser, self._key = optax.with_extra_args_support(optimiser), key
        self._step = jax.jit(self._update, donate_argnums=0)
        self._infer = jax.jit(self._run_in_inference_mode, static_argnums=0)
        self.state = TrainState(params, rest, optimiser.init(params), jnp.int32(0))
        if modules_of_type(model, Preconditioner):
            weakref.finalize(self, _one_lapack_thread().restore_original_limits)

    def step(self, batch: Any, **optimiser_arguments: Any) -> tuple[Array, Any]:
        """Returns what `loss` did, without waiting for it."""
        self.state, result = self._step(self.state, batch, optimiser_arguments)
        return result

    def infer(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """`function(model, *arrays)`, jitted, with the model in inference mode."""
        return self._infer(function, self.state, *arrays)

    def model(self, state: TrainState | None = None) -> Any:
        """It shares its buffers with the state, so the next step spoils it."""
        state = state or self.state
        return nnx.merge(self._graph, state.params, state.rest, copy=True)

    def _run_in_inference_mode(self, function: Callable, state: TrainState, *arrays: Any) -> Any:
        model = self.model(state)
        model.eval()
        return function(model, *arrays)

    def _update(self, state: TrainState, batch: Any, arguments: dict) -> tuple[TrainState, Any]:
        model, key = self.model(state), jax.random.fold_in(self._key, state.steps)
        result, gradients, stats = self._differentiate(model, batch, key)
        apply_stats(model, stats)
        updates, optimiser = self._optimiser.update(
            gradients, state.optimiser, state.params, **arguments
        )
        params: Any = optax.apply_updates(state.params, updates)
        rest = nnx.state(model, nnx.Not(nnx.Param))
        return TrainState(params, rest, optimiser, state.steps + 1), result


def diverged(epoch: int) -> InputError:
    return InputError(f"Training diverged in epoch {epoch}; lower training.learning_rate.")


def _one_lapack_thread() -> threadpoolctl.threadpool_limits:
    """Natural gradient's SVDs are small, and OpenBLAS's idle threads spin on XLA's cores."""
    importlib.import_module("scipy.linalg")  # JAX's LAPACK, which has to be loaded to be limited.
    return threadpoolctl.threadpool_limits(1, "blas")
