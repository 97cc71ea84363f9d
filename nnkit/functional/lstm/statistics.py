"""Moments of an LSTM's weights, activations and derivatives, for seeing what training does."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from nnkit._core.lengths import Lengths, checked_lengths
from nnkit.functional.lstm.api import DEFAULTS
from nnkit.functional.lstm.cell import LSTMOptions, LSTMState
from nnkit.functional.lstm.plain import run_plain
from nnkit.functional.lstm.stack import Direction, check_inputs, run_stack, with_dtype
from nnkit.functional.lstm.weights import LSTMSpec, LSTMStack, Merge
from nnkit.functional.moments import Moments, moments
from nnkit.functional.sequences import frame_mask

ACTIVATIONS = (
    "input_gate",
    "forget_gate",
    "candidate",
    "output_gate",
    "cell",
    "cell_tanh",
    "hidden",
    "output",
)


class LSTMStatistics(NamedTuple):
    """Summaries of an LSTM's arrays, under names such as `"0.forward.input_gate"`.

    A name has the layer, the direction and the quantity. Print the whole for a table.

    Attributes:
        weights: Of each weight.
        activations: Over the valid frames, of `input_gate`, `forget_gate`, `candidate`,
            `output_gate`, `cell`, `cell_tanh`, `hidden` and `output`.
        derivatives: Of the loss's derivative there, taken before the sigmoid or tanh.
        gradients: Of the loss's gradient for each weight.
    """

    weights: dict[str, Moments]
    activations: dict[str, Moments]
    derivatives: dict[str, Moments]
    gradients: dict[str, Moments]

    def __str__(self) -> str:
        lines = []
        for title, table in self._asdict().items():
            width = max(map(len, table), default=0)
            lines += [f"{title}:"] if table else []
            lines += [f"  {name:{width}}  {summary}" for name, summary in table.items()]
        return "\n".join(lines)


def lstm_statistics(
    weights: LSTMStack,
    x: Float[ArrayLike, "batch time features"] | None = None,
    lengths: Lengths | None = None,
    state: LSTMState | None = None,
    *,
    loss: Callable[[Float[Array, "batch time output"]], Float[Array, ""]] | None = None,
    merge: Merge = "concat",
    options: LSTMOptions = DEFAULTS,
) -> LSTMStatistics:
    """Summarises an LSTM's weights, activations and derivatives, as Kaldi's nnet1 does in training.

    The stack runs as at inference.

    Args:
        weights: By layer, then by direction, as `init_lstm` returns them.
        x: Frames, `[batch, time, in_features]`. Without them, only the weights are summarised.
        lengths: The number of valid frames in each sequence, `[batch]`; by default all of them.
        state: The initial state, as for `stacked_lstm`; zeros by default.
        loss: From the outputs to a scalar. Without it, there are no derivatives or gradients.
        merge: `"concat"` to put a layer's two directions side by side, or `"sum"` to add them.
        options: Clipping, zoneout and types.

    Returns:
        The summaries. Those that were not asked for are empty.

    Raises:
        ValueError: `loss` is given without `x`.
    """
    spec = LSTMSpec.of(weights, merge)
    statistics = LSTMStatistics(_weight_moments(spec, weights), {}, {}, {})
    if x is None:
        if loss is not None:
            raise ValueError("loss was given without x, so there are no outputs to differentiate.")
        return statistics
    x = jnp.asarray(x)
    check_inputs(spec, x, ("batch", "time"), state)
    batch, time, _ = x.shape
    lengths = checked_lengths(lengths, batch, time)
    valid = None if lengths is None else frame_mask(lengths, time)[..., None]
    options = with_dtype(options, weights, x)

    widths = dict.fromkeys(ACTIVATIONS, spec.hidden_features) | {"output": spec.state_features}
    zeros = {
        name: jnp.zeros((batch, time, width), options.sum_dtype) for name, width in widths.items()
    }
    perturbations = [zeros] * spec.cells
    run = partial(_run_perturbed, x=x, lengths=lengths, state=state, merge=merge, options=options)
    if loss is None:
        _, activations = run(weights, perturbations)
    else:
        y, pull_back, activations = jax.vjp(run, weights, perturbations, has_aux=True)
        gradients, derivatives = pull_back(jax.grad(loss)(y))
        statistics = statistics._replace(
            derivatives=_frame_moments(spec, derivatives, valid),
            gradients=_weight_moments(spec, gradients),
        )
    return statistics._replace(activations=_frame_moments(spec, activations, valid))


@partial(jax.jit, static_argnames=("merge", "options"))
def _run_perturbed(
    weights: LSTMStack,
    perturbations: list[dict[str, Array]],
    x: Array,
    lengths: Array | None,
    state: LSTMState | None,
    merge: Merge,
    options: LSTMOptions,
) -> tuple[Array, list[dict[str, Array]]]:
    activations = []

    def run(direction: Direction) -> tuple[Array, LSTMState]:
        y, state, seen = run_plain(direction, lengths, options, perturbations[direction.row])
        activations.append(seen)
        return y, state

    return run_stack(run, weights, x, state, merge, 0.0, None, options)[0], activations


def _cell_name(spec: LSTMSpec, row: int) -> str:
    layer, direction = divmod(row, spec.directions)
    return f"{layer}.{'backward' if direction else 'forward'}"


def _frame_moments(
    spec: LSTMSpec, cells: list[dict[str, Array]], valid: Array | None
) -> dict[str, Moments]:
    return {
        f"{_cell_name(spec, row)}.{name}": moments(values[name], valid)
        for row, values in enumerate(cells)
        for name in ACTIVATIONS
    }


def _weight_moments(spec: LSTMSpec, stack: LSTMStack) -> dict[str, Moments]:
    table = {}
    for row, weights in enumerate(cell for layer in stack for cell in layer):
        named = {name: value for name, value in weights._asdict().items() if value is not None}
        if "peepholes" in named:
            names = ("input_peephole", "forget_peephole", "output_peephole")
            named.update(zip(names, named.pop("peepholes"), strict=True))
        table |= {f"{_cell_name(spec, row)}.{name}": moments(named[name]) for name in named}
    return table
