"""The tuned loop for one direction: blocks of frames, with weight gradients outside the steps.

Autodiff through a scan adds a weight-sized update at every step. Here a step yields only the
gates' derivatives, and each weight's gradient is one product per block. The elementwise
derivatives still come from `jax.vjp` of the cell, so its equations are not written twice.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.functional.lstm.cell import (
    CellVectors,
    Frame,
    LSTMOptions,
    LSTMState,
    LSTMWeights,
    activate,
    advance,
    draw_zoneout,
    settle,
    transposed,
)
from nnkit.functional.lstm.plan import Plan, plan_loop
from nnkit.functional.lstm.timeline import Timeline


def run_tuned(
    weights: LSTMWeights,
    x: Float[Array, "batch time features"],
    lengths: Int[Array, " batch"] | None,
    state: LSTMState,
    key: PRNGKeyArray | None,
    reverse: bool,
    options: LSTMOptions,
) -> tuple[Float[Array, "batch time output"], LSTMState]:
    """Runs one direction over a non-empty batch. Arrays are in `options.sum_dtype`."""
    batch, time, _ = x.shape
    plan = plan_loop(batch, time, options.remat)
    weights = jax.tree.map(lambda weight: weight.astype(options.sum_dtype), weights)
    vectors = CellVectors.of(weights, plan.width, options)
    bias = None
    if weights.norm_scales is None:
        # As one more column of the kernel, the bias and its gradient come with the products.
        bias, vectors = weights.total_bias, vectors._replace(bias=None)
    kernels = _Kernels(
        weights.input_kernel, bias, weights.recurrent_kernel, weights.projection, vectors
    )
    state = jax.tree.map(lambda part: jnp.pad(part.T, ((0, 0), (0, plan.width - batch))), state)
    y, state = _run(plan, reverse, options, kernels, x, lengths, state, key)
    return y, jax.tree.map(lambda part: part[:batch], transposed(state))


class _Kernels(NamedTuple):
    input: Float[Array, "gates features"]
    bias: Float[Array, " gates"] | None
    recurrent: Float[Array, "gates output"]
    projection: Float[Array, "output hidden"] | None
    vectors: CellVectors


class _Tape(NamedTuple):
    """What the backward pass needs from each step. The rest is cheaper to recompute."""

    products: Float[Array, "steps gates width"]
    old_cell: Float[Array, "steps hidden width"]


class _BlockDerivatives(NamedTuple):
    """A block's share of the operands of the weight gradients."""

    d_products: Float[Array, "frames width gates"]
    hidden: Float[Array, "frames width hidden"] | None
    d_output: Float[Array, "frames width output"] | None


@dataclass(frozen=True)
class _Loop:
    """One call's constants, shared by its forward and backward passes."""

    kernels: _Kernels
    x: Float[Array, "batch time features"]
    key: PRNGKeyArray | None
    timeline: Timeline
    options: LSTMOptions
    zero: Float[Array, ""]

    def forward(self, state: LSTMState, saving: bool) -> tuple[Array, LSTMState, Any]:
        """Returns the outputs, the final state and, if `saving`, the tape or the checkpoints."""
        plan, remat = self.timeline.plan, self.options.remat
        gate_kernel = self._gate_kernel()

        def run_block(block: Array, carry: tuple) -> tuple:
            y, state, tape, checkpoints = carry
            if checkpoints is not None:
                checkpoints = _put(checkpoints, block, state)
            state, outputs, tape = self._forward_block(
                gate_kernel, block, state, tape, block * plan.frames
            )
            return self.timeline.write(y, block, outputs), state, tape, checkpoints

        y = self._zeros(*self.x.shape[:2], len(state.h))
        tape = self._empty_tape(plan.blocks * plan.frames) if saving and not remat else None
        checkpoints = None
        if saving and remat:
            checkpoints = jax.tree.map(lambda part: self._zeros(plan.blocks, *part.shape), state)
        y, state, tape, checkpoints = _repeat(
            self.timeline.blocks, run_block, (y, state, tape, checkpoints)
        )
        return y, state, checkpoints if remat else tape

    def backward(
        self, first: LSTMState, y: Array, saved: Any, d_y: Array, d_state: LSTMState
    ) -> tuple[_Kernels, Array, LSTMState]:
        """Returns the gradients of the kernels, the input and the initial state."""
        kernels, timeline, matmul = self.kernels, self.timeline, self.options.matmul
        plan = timeline.plan
        gates, outputs = kernels.recurrent.shape
        features = self.x.shape[-1]
        gate_kernel = self._gate_kernel() if self.options.remat else None
        # Transposed once, behind a barrier: XLA's product with a transposed left side is slow.
        transposes = lax.optimization_barrier(
            jax.tree.map(
                lambda kernel: kernel.T.astype(self.options.dtype),
                (kernels.recurrent, kernels.projection),
            )
        )

        def run_block(done: Array, carry: tuple) -> tuple:
            d_state, d_vectors, derivatives, d_gate_kernel, d_projection, d_x = carry
            block = timeline.blocks - 1 - done
            tape, offset = saved, block * plan.frames
            if gate_kernel is not None:
                tape, offset = self._empty_tape(plan.frames), 0
                *_, tape = self._forward_block(gate_kernel, block, _get(saved, block), tape, offset)
            d_state, d_vectors, derivatives = self._backward_block(
                transposes, block, tape, offset, d_y, (d_state, d_vectors, derivatives)
            )

            previous = jnp.where(
                timeline.valid(block, delay=1), timeline.read(y, block, delay=1), first.h.T[None]
            )
            inputs = self._gate_inputs(timeline.read(self.x, block), previous, axis=2)
            d_products = _rows(derivatives.d_products)
            d_gate_kernel += matmul(_columns(inputs), d_products)
            if derivatives.hidden is not None and derivatives.d_output is not None:
                d_projection += matmul(_columns(derivatives.d_output), _rows(derivatives.hidden))
            d_frames = matmul(d_products, kernels.input).reshape(plan.frames, plan.width, features)
            d_x = timeline.write(d_x, block, d_frames)
            return d_state, d_vectors, derivatives, d_gate_kernel, d_projection, d_x

        # Only the last block can be short. It runs first, so its unused slots are still zero.
        block_zeros = partial(self._zeros, plan.frames, plan.width)
        derivatives = _BlockDerivatives(block_zeros(gates), None, None)
        if kernels.projection is not None:
            derivatives = derivatives._replace(
                hidden=block_zeros(gates // 4), d_output=block_zeros(outputs)
            )
        zeros = jax.tree.map(lambda kernel: self._zeros(*kernel.shape), kernels)
        d_gate_kernel = self._zeros(features + outputs + (kernels.bias is not None), gates)
        d_state, d_vectors, _, d_gate_kernel, d_projection, d_x = _repeat(
            timeline.blocks,
            run_block,
            (
                d_state,
                zeros.vectors,
                derivatives,
                d_gate_kernel,
                zeros.projection,
                self._zeros(*self.x.shape),
            ),
        )
        d_kernels = _Kernels(
            input=d_gate_kernel[:features].T,
            bias=None if kernels.bias is None else d_gate_kernel[-1],
            recurrent=d_gate_kernel[features : features + outputs].T,
            projection=d_projection,
            vectors=d_vectors,
        )
        return d_kernels, d_x, d_state

    def _forward_block(
        self, gate_kernel: Array, block: Array, state: LSTMState, tape: Any, offset: Array | int
    ) -> tuple[LSTMState, Float[Array, "frames width output"], Any]:
        kernels, plan, matmul = self.kernels, self.timeline.plan, self.options.matmul
        frames = self.timeline.read(self.x, block)
        if plan.hoist:
            frames = matmul(_rows(frames), kernels.input.T).reshape(plan.frames, plan.width, -1)
            if kernels.bias is not None:
                frames += kernels.bias[None, None]
        projection = (
            None if kernels.projection is None else kernels.projection.astype(self.options.dtype)
        )

        def step(slot: Array, carry: tuple) -> tuple:
            state, outputs, tape = carry
            frame = _get(frames, slot).T
            if plan.hoist:
                products = frame + matmul(gate_kernel, state.h)
            else:
                products = matmul(gate_kernel, self._gate_inputs(frame, state.h, axis=0))
            if tape is not None:
                tape = _put(tape, offset + slot, _Tape(products, state.c))
            state = advance(
                kernels.vectors, projection, products, state, self._frame(block, slot), self.options
            )
            return state, _put(outputs, slot, state.h.T), tape

        outputs = self._zeros(plan.frames, plan.width, len(state.h))
        return _repeat(self.timeline.steps_in(block), step, (state, outputs, tape))

    def _backward_block(
        self,
        transposes: tuple[Array, Array | None],
        block: Array,
        tape: _Tape,
        offset: Array | int,
        d_y: Array,
        carry: tuple[LSTMState, CellVectors, _BlockDerivatives],
    ) -> tuple[LSTMState, CellVectors, _BlockDerivatives]:
        recurrent, projection = transposes
        options, steps = self.options, self.timeline.steps_in(block)
        d_outputs = self.timeline.read(d_y, block)

        def step(done: Array, carry: tuple) -> tuple:
            d_state, d_vectors, derivatives = carry
            slot = steps - 1 - done
            d_state = d_state._replace(h=d_state.h + _get(d_outputs, slot).T)
            # `settle` is linear, so any point serves to differentiate it.
            choose = partial(settle, frame=self._frame(block, slot), options=options)
            d_old, d_new = jax.vjp(choose, d_state, d_state)[1](d_state)

            products, old_cell = _get(tape, offset + slot)
            (hidden, _), pull_back = jax.vjp(
                partial(activate, options=options),
                self.kernels.vectors,
                jnp.split(products, 4),
                old_cell,
            )
            d_hidden = d_new.h if projection is None else options.matmul(projection, d_new.h)
            d_step_vectors, d_gates, d_cell = pull_back((d_hidden, d_new.c))
            d_products = jnp.concatenate(d_gates)
            d_state = LSTMState(d_old.h + options.matmul(recurrent, d_products), d_old.c + d_cell)

            latest = _BlockDerivatives(d_products.T, None, None)
            if projection is not None:
                latest = latest._replace(hidden=hidden.T, d_output=d_new.h.T)
            d_vectors = jax.tree.map(jnp.add, d_vectors, d_step_vectors)
            return d_state, d_vectors, _put(derivatives, slot, latest)

        return _repeat(steps, step, carry)

    def _gate_kernel(self) -> Array:
        """The left side of each step's product."""
        kernels = self.kernels
        if self.timeline.plan.hoist:
            return kernels.recurrent.astype(self.options.dtype)
        bias = [] if kernels.bias is None else [kernels.bias[:, None]]
        return jnp.hstack([kernels.input, kernels.recurrent, *bias]).astype(self.options.dtype)

    def _gate_inputs(self, x: Array, h: Array, axis: int) -> Array:
        """`[x; h; 1]` along `axis`, the 1 being the bias's input."""
        ones = jnp.ones_like(lax.slice_in_dim(h, 0, 1, axis=axis))
        return jnp.concatenate([x, h] if self.kernels.bias is None else [x, h, ones], axis)

    def _frame(self, block: Array, slot: Array) -> Frame:
        timeline = self.timeline
        time = timeline.time_of(block, slot)
        gates, outputs = self.kernels.recurrent.shape
        zoned_out = draw_zoneout(self.key, time, outputs + gates // 4, timeline.batch, self.options)
        if zoned_out is not None:
            zoned_out = jnp.pad(zoned_out, ((0, 0), (0, timeline.plan.width - timeline.batch)))
        return Frame(time < timeline.lengths if timeline.padded else None, zoned_out)

    def _empty_tape(self, steps: int) -> _Tape:
        gates, width = len(self.kernels.recurrent), self.timeline.plan.width
        return _Tape(self._zeros(steps, gates, width), self._zeros(steps, gates // 4, width))

    def _zeros(self, *shape: int) -> Array:
        return jnp.broadcast_to(self.zero, shape)


def _loop(
    plan: Plan,
    reverse: bool,
    options: LSTMOptions,
    kernels: _Kernels,
    x: Array,
    lengths: Array | None,
    key: PRNGKeyArray | None,
    first_input: Array,
) -> _Loop:
    timeline = Timeline.of(plan, x.shape[0], x.shape[1], lengths, reverse)
    # Given constant zeros, XLA would fill every loop's buffers at the start of the program, and by
    # copying one another. A zero that it has to compute from this loop's inputs prevents both.
    anchor = jnp.abs(first_input[0, 0, 0] + kernels.recurrent[0, 0])
    return _Loop(kernels, x, key, timeline, options, zero=(anchor < -anchor).astype(x.dtype))


def _run_forward(
    plan: Plan,
    reverse: bool,
    options: LSTMOptions,
    kernels: _Kernels,
    x: Array,
    lengths: Array | None,
    state: LSTMState,
    key: PRNGKeyArray | None,
    saving: bool = True,
) -> tuple[tuple[Array, LSTMState], tuple]:
    y, last, saved = _loop(plan, reverse, options, kernels, x, lengths, key, x).forward(
        state, saving
    )
    return (y, last), ((kernels, x, lengths, key), state, y, saved)


def _run_backward(
    plan: Plan, reverse: bool, options: LSTMOptions, residuals: tuple, cotangents: tuple
) -> tuple:
    inputs, *results = residuals
    loop = _loop(plan, reverse, options, *inputs, cotangents[0])
    d_kernels, d_x, d_state = loop.backward(*results, *cotangents)
    return d_kernels, d_x, None, d_state, None


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _run(*arguments: Any) -> tuple[Array, LSTMState]:
    return _run_forward(*arguments, saving=False)[0]


_run.defvjp(_run_forward, _run_backward)


def _repeat(count: Array, body: Any, carry: Any) -> Any:
    return lax.fori_loop(jnp.int32(0), count, body, carry)


def _get(stacks: Any, index: Array) -> Any:
    read = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda stack: read(stack, index), stacks)


def _put(stacks: Any, index: Array, values: Any) -> Any:
    write = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    return jax.tree.map(lambda stack, value: write(stack, value, index), stacks, values)


def _rows(block: Float[Array, "frames width features"]) -> Float[Array, "rows features"]:
    return block.reshape(-1, block.shape[-1])


def _columns(block: Float[Array, "frames width features"]) -> Float[Array, "features rows"]:
    return lax.optimization_barrier(_rows(block).T)
