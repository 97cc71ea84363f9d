"""The backward pass. `d_name` is the loss's derivative with respect to `name`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from nnkit.functional.lstm.cell import CellVectors, CellWatch, LSTMState, activate, settle
from nnkit.functional.lstm.tuned.forward import Forward, StepKernels, forward_block
from nnkit.functional.lstm.tuned.loop import Kernels, Loop, Tape, get, put, repeat, rows
from nnkit.functional.natural_gradient import FisherSums, Watch, fisher_sums


class _Operands(NamedTuple):
    """What a block's steps leave for its weight gradients; the last two for a projection's."""

    d_products: Float[Array, "*frames width gates"]
    hidden: Float[Array, "*frames width hidden"] | None = None
    d_output: Float[Array, "*frames width output"] | None = None


class _Steps(NamedTuple):
    """Carried from step to step."""

    d_state: LSTMState
    d_vectors: CellVectors
    operands: _Operands


class _Blocks(NamedTuple):
    """Carried from block to block."""

    steps: _Steps
    d_gate_kernel: Float[Array, "inputs gates"]
    d_projection: Float[Array, "output hidden"] | None
    d_x: Float[Array, "batch time features"]
    sums: list[FisherSums]


def backward(
    loop: Loop,
    first: LSTMState,
    saved: Forward,
    d_y: Float[Array, "batch time output"],
    d_state: LSTMState,
    watch: CellWatch | None,
) -> tuple[Kernels, Float[Array, "batch time features"], LSTMState, CellWatch | None]:
    """Returns the gradients of the kernels, the input, the `first` state and `watch`."""
    watches, watch_structure = jax.tree.flatten(watch, lambda node: isinstance(node, Watch))
    kernels, timeline, plan = loop.kernels, loop.timeline, loop.timeline.plan
    features, outputs, matmul = loop.x.shape[-1], len(first.h), loop.options.matmul
    step_kernels = StepKernels.of(loop)
    transposes = jax.tree.map(
        lambda kernel: _transpose(kernel.astype(loop.options.dtype)),
        StepKernels(kernels.recurrent, kernels.projection),
    )

    def run_block(done: Array, carry: _Blocks) -> _Blocks:
        steps, d_gate_kernel, d_projection, d_x, sums = carry
        block = timeline.blocks - 1 - done
        tape, offset = saved.tape, block * plan.frames
        if saved.checkpoints is not None:
            state, tape, offset = get(saved.checkpoints, block), loop.empty_tape(plan.frames), 0
            *_, tape = forward_block(loop, step_kernels, block, state, tape, offset)
        assert tape is not None
        steps = _backward_block(loop, transposes, block, tape, offset, d_y, steps)

        # The outputs hold every state that a valid step read, except each sequence's first.
        old_h = timeline.read(saved.y, block, delay=1)
        old_h = jnp.where(timeline.valid(block, delay=1), old_h, first.h.T[None])
        inputs = rows(loop.gate_inputs(timeline.read(loop.x, block), old_h, axis=2))
        d_products, hidden, d_output = jax.tree.map(rows, steps.operands)
        d_gate_kernel += matmul(_transpose(inputs), d_products)
        if d_projection is not None:
            d_projection += matmul(_transpose(d_output), hidden)
        d_frames = matmul(d_products, kernels.input).reshape(plan.frames, plan.width, features)
        d_x = timeline.write(d_x, block, d_frames)

        valid = timeline.valid(block).ravel()
        sides = zip(sums, watches, (inputs, d_products, hidden, d_output), strict=False)
        sums = [
            jax.tree.map(jnp.add, old, fisher_sums(side, valid, each)) for old, each, side in sides
        ]
        return _Blocks(steps, d_gate_kernel, d_projection, d_x, sums)

    steps, d_gate_kernel, d_projection, d_x, sums = repeat(
        timeline.blocks, run_block, _first_carry(loop, d_state, watches)
    )
    d_kernels = Kernels(
        input=d_gate_kernel[:features].T,
        bias=None if kernels.bias is None else d_gate_kernel[-1],
        recurrent=d_gate_kernel[features : features + outputs].T,
        projection=d_projection,
        vectors=steps.d_vectors,
    )
    d_watch = watch_structure.unflatten([Watch._make((total, None, None)) for total in sums])
    return d_kernels, d_x, steps.d_state, d_watch


def _first_carry(loop: Loop, d_state: LSTMState, watches: list[Watch]) -> _Blocks:
    kernels, plan = loop.kernels, loop.timeline.plan
    gates, outputs = kernels.recurrent.shape
    zeros = jax.tree.map(lambda kernel: loop.zeros(*kernel.shape), kernels)
    widths = [gates] if kernels.projection is None else [gates, gates // 4, outputs]
    # Only the last block can be short. It runs first, so its unused slots are still zero.
    operands = _Operands(*(loop.zeros(plan.frames, plan.width, width) for width in widths))
    inputs = loop.x.shape[-1] + outputs + (kernels.bias is not None)
    steps = _Steps(d_state, zeros.vectors, operands)
    return _Blocks(
        steps,
        loop.zeros(inputs, gates),
        zeros.projection,
        loop.zeros(*loop.x.shape),
        [each.sink for each in watches],
    )


def _backward_block(
    loop: Loop,
    transposes: StepKernels,
    block: Array,
    tape: Tape,
    offset: Array | int,
    d_y: Float[Array, "batch time output"],
    carry: _Steps,
) -> _Steps:
    options, count = loop.options, loop.timeline.steps_in(block)
    d_outputs = loop.timeline.read(d_y, block)

    def step(done: Array, carry: _Steps) -> _Steps:
        slot = count - 1 - done
        d_state = carry.d_state._replace(h=carry.d_state.h + get(d_outputs, slot).T)
        # `settle` is linear, so any point serves to differentiate it.
        choose = partial(settle, frame=loop.frame(block, slot), options=options)
        d_old, d_new = jax.vjp(choose, d_state, d_state)[1](d_state)

        products, old_cell = get(tape, offset + slot)
        point = loop.kernels.vectors, jnp.split(products, 4), old_cell
        (hidden, _), pull_back = jax.vjp(partial(activate, options=options), *point)
        d_hidden, for_projection = d_new.h, ()
        if transposes.projection is not None:
            d_hidden = options.matmul(transposes.projection, d_new.h)
            for_projection = hidden.T, d_new.h.T
        d_vectors, d_gates, d_cell = pull_back((d_hidden, d_new.c))
        d_products = jnp.concatenate(d_gates)
        return _Steps(
            LSTMState(d_old.h + options.matmul(transposes.gates, d_products), d_old.c + d_cell),
            jax.tree.map(jnp.add, carry.d_vectors, d_vectors),
            put(carry.operands, slot, _Operands(d_products.T, *for_projection)),
        )

    return repeat(count, step, carry)


def _transpose(matrix: Array) -> Array:
    # Behind a barrier, or XLA folds it into the product, which then runs several times slower.
    return lax.optimization_barrier(matrix.T)
