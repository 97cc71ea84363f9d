"""The LSTM as one step, and as a plain scan of it that JAX can differentiate in any way."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from nnkit.functional.lstm.cell import (
    ActivationHook,
    CellVectors,
    LSTMOptions,
    LSTMState,
    StepMasks,
    advance,
    draw_zoneout,
    no_hook,
    transposed,
)
from nnkit.functional.lstm.stack import Direction
from nnkit.functional.natural_gradient import watch_affine


def plain_step(
    direction: Direction, masks: StepMasks, options: LSTMOptions, hook: ActivationHook = no_hook
) -> LSTMState:
    """Advances `direction.state` by `direction.x`, which is one frame of each sequence."""
    weights, x, watch = direction.weights, direction.x, direction.watch
    state = transposed(direction.state)
    products = options.matmul(weights.input_kernel, x.T)
    products += options.matmul(weights.recurrent_kernel, state.h)
    if watch is not None:
        products = watch_affine(jnp.hstack([x, state.h.T]), products.T, masks.valid, watch.gates).T

    def project(hidden: Array) -> Array:
        assert weights.projection is not None
        output = options.matmul(weights.projection, hidden)
        if watch is None or watch.projection is None:
            return output
        return watch_affine(hidden.T, output.T, masks.valid, watch.projection).T

    vectors = CellVectors.of(weights, len(x), options)
    projection = None if weights.projection is None else project
    return transposed(advance(vectors, projection, products, state, masks, options, hook))


def run_plain(
    direction: Direction,
    lengths: Int[Array, " batch"] | None,
    options: LSTMOptions,
    perturbations: Mapping[str, Float[Array, "batch time units"]] | None = None,
) -> tuple[Float[Array, "batch time output"], LSTMState, dict[str, Array]]:
    """Runs one direction, and also returns the activations that `perturbations` names.

    Each perturbation is zeros, added just before its activation function. Its gradient is then the
    derivative there.
    """
    _, reverse, weights, x, state, key, _ = direction
    batch, time, _ = x.shape
    units = weights.out_features + weights.hidden_features

    def step(state: LSTMState, inputs: tuple) -> tuple[LSTMState, tuple]:
        time, x, perturbations = inputs
        seen = {}

        def hook(name: str, function: Callable[[Array], Array], value: Array) -> Array:
            if name not in perturbations:
                return function(value)
            result = function(value + perturbations[name].T.reshape(value.shape))
            seen[name] = result.reshape(-1, batch).T
            return result

        def masked(frames: Array) -> Array:
            return frames if valid is None else jnp.where(valid[:, None], frames, 0)

        valid = None if lengths is None else time < lengths
        masks = StepMasks(valid, draw_zoneout(key, time, units, batch, options))
        state = plain_step(direction._replace(x=masked(x), state=state), masks, options, hook)
        return state, (masked(state.h), seen)

    def swap(tree: object) -> tuple:
        return jax.tree.map(lambda array: array.swapaxes(0, 1), tree)

    inputs = (jnp.arange(time, dtype=jnp.int32), *swap((x, dict(perturbations or {}))))
    body = jax.checkpoint(step, prevent_cse=False) if options.remat else step
    state, outputs = lax.scan(body, state, inputs, reverse=reverse)
    y, seen = swap(outputs)
    return y, state, seen
