"""The LSTM as one step, and as a plain scan of it that JAX can differentiate in any way."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from nnkit.functional.lstm.cell import (
    CellVectors,
    Frame,
    LSTMOptions,
    LSTMState,
    Probe,
    advance,
    draw_zoneout,
    no_probe,
    transposed,
)
from nnkit.functional.lstm.stack import Direction
from nnkit.functional.natural_gradient import watch_affine


def plain_step(
    direction: Direction, frame: Frame, options: LSTMOptions, probe: Probe = no_probe
) -> LSTMState:
    """Advances `direction.state` by `direction.x`, which is one frame of each sequence."""
    weights, x, watch = direction.weights, direction.x, direction.watch
    state = transposed(direction.state)
    products = options.matmul(weights.input_kernel, x.T)
    products += options.matmul(weights.recurrent_kernel, state.h)
    if watch is not None:
        products = watch_affine(jnp.hstack([x, state.h.T]), products.T, frame.valid, watch.gates).T

    def project(hidden: Array) -> Array:
        assert weights.projection is not None
        output = options.matmul(weights.projection, hidden)
        if watch is None or watch.projection is None:
            return output
        return watch_affine(hidden.T, output.T, frame.valid, watch.projection).T

    vectors = CellVectors.of(weights, len(x), options)
    projection = None if weights.projection is None else project
    return transposed(advance(vectors, projection, products, state, frame, options, probe))


def run_plain(
    direction: Direction,
    lengths: Int[Array, " batch"] | None,
    options: LSTMOptions,
    taps: Mapping[str, Float[Array, "batch time units"]] | None = None,
) -> tuple[Float[Array, "batch time output"], LSTMState, dict[str, Array]]:
    """Runs one direction, and also returns the activations that `taps` names.

    A tap is added just before its activation function, so its gradient is the derivative there.
    """
    _, reverse, weights, x, state, key, _ = direction
    batch, time, _ = x.shape
    units = weights.out_features + weights.hidden_features

    def step(state: LSTMState, inputs: tuple) -> tuple[LSTMState, tuple]:
        time, x, taps = inputs
        seen = {}

        def probe(name: str, function: Callable[[Array], Array], value: Array) -> Array:
            if name not in taps:
                return function(value)
            result = function(value + taps[name].T.reshape(value.shape))
            seen[name] = result.reshape(-1, batch).T
            return result

        def masked(frames: Array) -> Array:
            return frames if valid is None else jnp.where(valid[:, None], frames, 0)

        valid = None if lengths is None else time < lengths
        frame = Frame(valid, draw_zoneout(key, time, units, batch, options))
        state = plain_step(direction._replace(x=masked(x), state=state), frame, options, probe)
        return state, (masked(state.h), seen)

    def swap(tree: object) -> tuple:
        return jax.tree.map(lambda array: array.swapaxes(0, 1), tree)

    inputs = (jnp.arange(time, dtype=jnp.int32), *swap((x, dict(taps or {}))))
    body = jax.checkpoint(step, prevent_cse=False) if options.remat else step
    state, outputs = lax.scan(body, state, inputs, reverse=reverse)
    y, seen = swap(outputs)
    return y, state, seen
