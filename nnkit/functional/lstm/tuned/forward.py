"""The forward pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nnkit.functional.lstm.cell import LSTMState, advance
from nnkit.functional.lstm.tuned.loop import Loop, Tape, get, put, repeat, rows


class Forward(NamedTuple):
    """The results, with what was saved for a backward pass: the tape, or each block's state."""

    y: Float[Array, "batch time output"]
    state: LSTMState
    tape: Tape | None
    checkpoints: LSTMState | None


class StepKernels(NamedTuple):
    """The left sides of a step's products, in the compute type."""

    gates: Float[Array, "gates inputs"]
    projection: Float[Array, "output hidden"] | None

    @classmethod
    def of(cls, loop: Loop) -> "StepKernels":
        kernels, gates = loop.kernels, loop.kernels.recurrent
        if not loop.timeline.plan.hoist:
            bias = [] if kernels.bias is None else [kernels.bias[:, None]]
            gates = jnp.hstack([kernels.input, kernels.recurrent, *bias])
        uncast = cls(gates, kernels.projection)
        return jax.tree.map(lambda kernel: kernel.astype(loop.options.dtype), uncast)


def forward(loop: Loop, state: LSTMState, saving: bool) -> Forward:
    timeline, plan, kernels = loop.timeline, loop.timeline.plan, StepKernels.of(loop)

    def run_block(block: Array, carry: Forward) -> Forward:
        y, state, tape, checkpoints = carry
        if checkpoints is not None:
            checkpoints = put(checkpoints, block, state)
        state, outputs, tape = forward_block(loop, kernels, block, state, tape, block * plan.frames)
        return Forward(timeline.write(y, block, outputs), state, tape, checkpoints)

    tape = checkpoints = None
    if saving and loop.options.remat:
        checkpoints = jax.tree.map(lambda part: loop.zeros(plan.blocks, *part.shape), state)
    elif saving:
        tape = loop.empty_tape(plan.blocks * plan.frames)
    y = loop.zeros(timeline.batch, timeline.time, len(state.h))
    return repeat(timeline.blocks, run_block, Forward(y, state, tape, checkpoints))


def forward_block(
    loop: Loop,
    kernels: StepKernels,
    block: Array,
    state: LSTMState,
    tape: Tape | None,
    offset: Array | int,
) -> tuple[LSTMState, Float[Array, "frames width output"], Tape | None]:
    """Runs one block, and records its steps on `tape` from `offset` on."""
    plan, options = loop.timeline.plan, loop.options
    frames = loop.timeline.read(loop.x, block)
    if plan.hoist:
        frames = options.matmul(rows(frames), loop.kernels.input.T)
        if loop.kernels.bias is not None:
            frames += loop.kernels.bias[None]
        frames = frames.reshape(plan.frames, plan.width, -1)

    def step(slot: Array, carry: tuple) -> tuple:
        state, outputs, tape = carry
        inputs = get(frames, slot).T
        if plan.hoist:
            products = inputs + options.matmul(kernels.gates, state.h)
        else:
            products = options.matmul(kernels.gates, loop.gate_inputs(inputs, state.h, axis=0))
        if tape is not None:
            tape = put(tape, offset + slot, Tape(products, state.c))
        frame = loop.frame(block, slot)
        state = advance(loop.kernels.vectors, kernels.projection, products, state, frame, options)
        return state, put(outputs, slot, state.h.T), tape

    outputs = loop.zeros(plan.frames, plan.width, len(state.h))
    return repeat(loop.timeline.steps_in(block), step, (state, outputs, tape))
