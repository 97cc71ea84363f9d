"""The LSTM as pure functions: one step, one direction, both directions, a stack.

They are jitted, so they are fast from Python too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.lengths import Lengths, checked_lengths
from nnkit._core.sharding import per_shard, sharded_by_compiler, vary_like
from nnkit._core.xla import on_accelerator
from nnkit.functional.lstm.cell import (
    CellWatch,
    LSTMOptions,
    LSTMState,
    LSTMWeights,
    StepMasks,
    draw_zoneout,
)
from nnkit.functional.lstm.plain import plain_step, run_plain
from nnkit.functional.lstm.stack import (
    Direction,
    check_dropout,
    check_inputs,
    check_state_type,
    run_stack,
    with_dtype,
)
from nnkit.functional.lstm.tuned import run_tuned
from nnkit.functional.lstm.weights import LSTMSpec, LSTMStack, Merge

DEFAULTS = LSTMOptions()
_BATCH_AXES = (0, LSTMState._make((1, 1)))


def stacked_lstm(
    weights: LSTMStack,
    x: Float[ArrayLike, "batch time features"],
    lengths: Lengths | None = None,
    state: LSTMState | None = None,
    *,
    merge: Merge = "concat",
    dropout: float = 0.0,
    key: PRNGKeyArray | None = None,
    options: LSTMOptions = DEFAULTS,
    watches: Sequence[CellWatch] | None = None,
) -> tuple[Float[Array, "batch time output"], LSTMState]:
    """Runs a stack of LSTM layers, each of one or two directions, over a padded batch.

    Args:
        weights: By layer, then by direction, as `init_lstm` returns them.
        x: Frames, `[batch, time, in_features]`. What is on padding does not matter, even NaN.
        lengths: The number of valid frames in each sequence, `[batch]`; by default all of them.
        state: The initial state, each part `[layers * directions, batch, width]`; zeros by default.
            A backward direction's row is its state beyond each sequence's last frame.
        merge: `"concat"` to put a layer's two directions side by side, or `"sum"` to add them.
        dropout: The chance of dropping each input of every layer but the first.
        key: Seeds dropout and random zoneout. `None` means inference.
        options: Clipping, zoneout, types and memory.
        watches: Natural gradient's backward hooks, one for each direction of each layer, as
            `nnkit.LSTM` makes them; by default none.

    Returns:
        The last layer's outputs, `[batch, time, out_features]` with zeros on padding, and the state
        after each sequence's last valid step.

    Raises:
        ValueError: A shape does not fit the weights, or a length is outside the time axis.

    Example:
        >>> import jax
        >>> from nnkit import functional as F
        >>> weights = F.init_lstm(jax.random.key(0), F.LSTMSpec(4, 8, layers=2))
        >>> x = jax.random.normal(jax.random.key(1), (2, 5, 4))
        >>> y, state = F.stacked_lstm(weights, x, lengths=[5, 3])
        >>> y.shape, state.h.shape
        ((2, 5, 8), (2, 2, 8))
        >>> bool((state.h[-1, 1] == y[1, 2]).all()), bool(y[1, 3:].any())
        (True, False)
    """
    x = jnp.asarray(x)
    check_inputs(LSTMSpec.of(weights, merge), x, ("batch", "time"), state)
    check_dropout(dropout)
    lengths = checked_lengths(lengths, len(x), x.shape[1])
    return _run_layers(weights, x, lengths, state, key, merge, dropout, options, watches=watches)


def bidirectional_lstm(
    forward: LSTMWeights,
    backward: LSTMWeights,
    x: Float[ArrayLike, "batch time features"],
    lengths: Lengths | None = None,
    state: LSTMState | None = None,
    *,
    merge: Merge = "concat",
    key: PRNGKeyArray | None = None,
    options: LSTMOptions = DEFAULTS,
) -> tuple[Float[Array, "batch time output"], LSTMState]:
    """Runs one LSTM layer in both directions over a padded batch.

    Args:
        forward: The weights of the forward direction.
        backward: Those of the backward direction, which starts at each sequence's last valid frame.
        x: Frames, `[batch, time, in_features]`. What is on padding does not matter, even NaN.
        lengths: The number of valid frames in each sequence, `[batch]`; by default all of them.
        state: The initial state, each part `[2, batch, width]` with the forward direction first;
            zeros by default.
        merge: `"concat"` to put a layer's two directions side by side, or `"sum"` to add them.
        key: Seeds random zoneout. `None` means inference.
        options: Clipping, zoneout, types and memory.

    Returns:
        The merged outputs, `[batch, time, out_features]` with zeros on padding, and the final
        state.
    """
    stack = [[forward, backward]]
    return stacked_lstm(stack, x, lengths, state, merge=merge, key=key, options=options)


def lstm_scan(
    weights: LSTMWeights,
    x: Float[ArrayLike, "batch time features"],
    lengths: Lengths | None = None,
    state: LSTMState | None = None,
    *,
    reverse: bool = False,
    key: PRNGKeyArray | None = None,
    options: LSTMOptions = DEFAULTS,
) -> tuple[Float[Array, "batch time output"], LSTMState]:
    """Runs one direction of one LSTM layer over a padded batch.

    Args:
        weights: The weights of one direction, such as `init_lstm(...)[0][0]`.
        x: Frames, `[batch, time, in_features]`. What is on padding does not matter, even NaN.
        lengths: The number of valid frames in each sequence, `[batch]`; by default all of them.
        state: The initial state, each part `[batch, width]`; zeros by default.
        reverse: Whether to start at each sequence's last valid frame. The outputs stay in time
            order.
        key: Seeds random zoneout. `None` means inference.
        options: Clipping, zoneout, types and memory.

    Returns:
        The outputs, `[batch, time, out_features]` with zeros on padding, and the final state.
    """
    x = jnp.asarray(x)
    check_inputs(_spec_of_cell(weights), x, ("batch", "time"), state, stacked=False)
    lengths = checked_lengths(lengths, len(x), x.shape[1])
    stacked = jax.tree.map(lambda part: part[None], state)
    y, last = _run_layers([[weights]], x, lengths, stacked, key, "concat", 0.0, options, reverse)
    return y, LSTMState(last.h[0], last.c[0])


@partial(jax.jit, static_argnames=("dropout", "options"))
def stacked_lstm_step(
    weights: LSTMStack,
    x: Float[Array, "batch features"],
    state: LSTMState | None = None,
    *,
    dropout: float = 0.0,
    key: PRNGKeyArray | None = None,
    options: LSTMOptions = DEFAULTS,
    watches: Sequence[CellWatch] | None = None,
) -> tuple[Float[Array, "batch output"], LSTMState]:
    """Advances a stack of forward-only LSTM layers by one frame.

    Args:
        weights: By layer, then by direction, as `init_lstm` returns them.
        x: One frame of each sequence, `[batch, in_features]`.
        state: The state so far, each part `[layers, batch, width]`; zeros by default.
        dropout: The chance of dropping each input of every layer but the first.
        key: Seeds dropout and random zoneout. `None` means inference.
        options: Clipping, zoneout, types and memory.
        watches: Natural gradient's backward hooks, one for each direction of each layer, as
            `nnkit.LSTM` makes them; by default none.

    Returns:
        The last layer's output, `[batch, out_features]`, and the new state.

    Raises:
        ValueError: The stack is bidirectional, or a shape does not fit it.
    """
    spec = LSTMSpec.of(weights)
    if spec.bidirectional:
        raise ValueError("A bidirectional LSTM cannot take a single step: it needs later frames.")
    check_inputs(spec, x, ("batch",), state)
    check_dropout(dropout)
    options = with_dtype(options, weights, x)
    units = spec.state_features + spec.hidden_features

    def run(direction: Direction) -> tuple[Array, LSTMState]:
        masks = StepMasks(zoned_out=draw_zoneout(direction.key, 0, units, len(x), options))
        state = plain_step(direction, masks, options)
        return state.h, state

    def run_all(weights: Any, x: Array, state: Any, key: Any, watches: Any) -> tuple:
        return run_stack(run, weights, x, state, "concat", dropout, key, options, watches)

    return sharded_by_compiler(run_all, x, _BATCH_AXES)(weights, x, state, key, watches)


@partial(jax.jit, static_argnames="options")
def lstm_cell(
    weights: LSTMWeights,
    x: Float[Array, "batch features"],
    state: LSTMState | None = None,
    *,
    key: PRNGKeyArray | None = None,
    options: LSTMOptions = DEFAULTS,
) -> tuple[Float[Array, "batch output"], LSTMState]:
    """Advances one direction of one LSTM layer by one frame.

    Args:
        weights: The weights of one direction, such as `init_lstm(...)[0][0]`.
        x: One frame of each sequence, `[batch, in_features]`.
        state: The state so far, each part `[batch, width]`; zeros by default.
        key: Seeds random zoneout. `None` means inference.
        options: Clipping, zoneout, types and memory.

    Returns:
        The output, `[batch, out_features]`, and the new state.
    """
    check_inputs(_spec_of_cell(weights), x, ("batch",), state, stacked=False)
    stacked = jax.tree.map(lambda part: part[None], state)
    y, last = stacked_lstm_step([[weights]], x, stacked, key=key, options=options)
    return y, LSTMState(last.h[0], last.c[0])


def carry_state(
    state: LSTMState, reset: ArrayLike | list[bool] | None = None, *, bidirectional: bool = False
) -> LSTMState:
    """Turns a chunk's final state into the next chunk's initial one.

    Args:
        state: As the previous chunk returned it.
        reset: `[batch]`, true or 1 for the streams that start a new sequence, from zeros.
        bidirectional: Also zero the backward directions. They ended on the previous chunk's first
            frame, which says nothing about what follows the next chunk.

    Returns:
        The state, with zeros for those streams and directions.
    """
    check_state_type(state)
    *rows, batch, _ = state.h.shape
    cleared = jnp.zeros(batch, bool) if reset is None else jnp.asarray(reset).astype(bool)
    if cleared.shape != (batch,):
        raise ValueError(
            f"reset has shape {cleared.shape}, expected ({batch},): a flag per stream."
        )
    cleared = jnp.broadcast_to(cleared, (*rows, batch))
    if bidirectional:
        if len(rows) != 1 or rows[0] % 2:
            raise ValueError(
                f"state.h has shape {state.h.shape}, expected (layers * 2, batch, width)."
            )
        cleared = cleared.at[1::2].set(True)
    return jax.tree.map(lambda part: jnp.where(cleared[..., None], 0, part), state)


def _spec_of_cell(weights: LSTMWeights) -> LSTMSpec:
    if not isinstance(weights, LSTMWeights):
        raise ValueError(f"weights is a {type(weights).__name__}, expected one LSTMWeights.")
    return LSTMSpec.of([[weights]])


@partial(jax.jit, static_argnames=("merge", "dropout", "options", "reverse"))
def _run_layers(
    weights: LSTMStack,
    x: Array,
    lengths: Array | None,
    state: LSTMState | None,
    key: PRNGKeyArray | None,
    merge: Merge,
    dropout: float,
    options: LSTMOptions,
    reverse: bool = False,
    watches: Sequence[CellWatch] | None = None,
) -> tuple[Array, LSTMState]:
    options = with_dtype(options, weights, x)

    def run_all(weights: Any, x: Array, lengths: Any, state: Any, key: Any, watches: Any) -> tuple:
        def run(direction: Direction) -> tuple[Array, LSTMState]:
            if x.size == 0:
                shape = (*x.shape[:2], direction.weights.out_features)
                return jnp.zeros(shape, options.sum_dtype), direction.state
            direction = direction._replace(reverse=direction.reverse != reverse)
            loop = run_tuned if options.custom_vjp else run_plain

            def on_rows(shared: Any, x: Array, state: LSTMState, lengths: Any) -> tuple:
                weights, watch = vary_like(x, shared)
                rows = direction._replace(weights=weights, watch=watch, x=x, state=state)
                return loop(rows, lengths, options)[:2]

            arguments = (direction.weights, direction.watch), direction.x, direction.state, lengths
            # Zoneout draws for the whole batch at once.
            if options.zoneout and direction.key is not None:
                return on_rows(*arguments)
            return per_shard(on_rows, *arguments)

        # The tuned loop alone can take its direction as an array.
        together = options.custom_vjp and on_accelerator()
        return run_stack(run, weights, x, state, merge, dropout, key, options, watches, together)

    return sharded_by_compiler(run_all, x, _BATCH_AXES)(weights, x, lengths, state, key, watches)
