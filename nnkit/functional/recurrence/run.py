"""Joins the two passes with `jax.custom_vjp`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import jax
from jaxtyping import Array, Float, Int

from nnkit.functional.recurrence.backward import backward
from nnkit.functional.recurrence.forward import Saved, forward
from nnkit.functional.recurrence.loop import Inputs, Loop
from nnkit.functional.recurrence.plain import plain_scan
from nnkit.functional.recurrence.step import Matmul, Recurrence, StepContext
from nnkit.functional.recurrence.timeline import Reverse


def recur(
    recurrence: Recurrence,
    matmuls: Sequence[Matmul],
    constants: Any,
    frames: Any,
    state: Any,
    lengths: Int[Array, " batch"] | None,
    reverse: Reverse,
) -> tuple[list[Float[Array, "batch time output"]], Any]:
    """Runs a loop over a batch that is not empty.

    Args:
        recurrence: The step, and how to run it.
        matmuls: The step's matrix products.
        constants: Any other arrays that it needs.
        frames: `[batch, time, features]` arrays, of which it gets one frame at a time.
        state: Its first state, in floating point.
        lengths: The steps that each sequence takes.
        reverse: Start from the last of them. It can be traced only with `custom_vjp`.

    Returns:
        The outputs, zero on padding, and the last state.
    """
    constants, constant_structure = jax.tree.flatten(constants)
    frames, frame_structure = jax.tree.flatten(frames)

    def step(constants: list[Array], state: Any, context: StepContext) -> tuple[Any, list[Array]]:
        context = context._replace(frames=frame_structure.unflatten(context.frames))
        return recurrence.step(constant_structure.unflatten(constants), state, context)

    run = _run if recurrence.custom_vjp else plain_scan
    inputs = Inputs(list(matmuls), constants, frames, state, lengths, reverse)
    return cast(tuple[list[Array], Any], run(recurrence._replace(step=step), inputs))


def _forward(recurrence: Recurrence, inputs: Inputs, saving: bool) -> tuple[tuple, tuple]:
    awaited = [matmul.x for matmul in inputs.matmuls], inputs.frames
    ys, state, saved = forward(Loop.of(recurrence, inputs, awaited), saving)
    return (ys, state), (inputs, saved)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(recurrence: Recurrence, inputs: Inputs) -> tuple:
    return _forward(recurrence, inputs, saving=False)[0]


def _backward(
    recurrence: Recurrence, residuals: tuple[Inputs, Saved], cotangents: tuple
) -> tuple[Inputs]:
    (inputs, saved), (d_ys, d_state) = residuals, cotangents
    return (backward(Loop.of(recurrence, inputs, d_ys), saved, d_ys, d_state),)


_run.defvjp(partial(_forward, saving=True), _backward)
