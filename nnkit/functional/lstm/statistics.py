"""Moments of an LSTM's weights, activations and derivatives, for seeing what training does."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from nnkit.functional.lstm.api import DEFAULTS
from nnkit.functional.lstm.cell import LSTMOptions, LSTMState
from nnkit.functional.lstm.plain import run_plain
from nnkit.functional.lstm.stack import Direction, check_inputs, run_stack, with_dtype
from nnkit.functional.lstm.weights import LSTMSpec, LSTMStack, Merge
from nnkit.functional.moments import Moments, moments
from nnkit.functional.sequences import Lengths, checked_lengths, frame_mask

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
    """Moments by name, such as `"0.forward.input_gate"`: layer, direction and quantity.

    Attributes:
        weights: Of each weight.
        activations: Of each of `ACTIVATIONS`, over the valid frames.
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
    """Summarises the weights; with `x`, the activations; with `loss` of the outputs, derivatives.

    The stack runs as at inference. The other arguments are those of `stacked_lstm`.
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
