"""Checks a call's arguments against its schedule."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from nnkit._core.checks import is_traced
from nnkit._core.lengths import checked_lengths
from nnkit.graph.run.call import Feed, Plan
from nnkit.graph.run.streams import NetworkState, purpose_of
from nnkit.graph.schedule.lags import lags_for, unbounded_node
from nnkit.graph.schedule.schedule import Schedule
from nnkit.graph.topology import listed


def checked_arguments(
    schedule: Schedule,
    given: Mapping[str, ArrayLike],
    lengths: Any,
    state: NetworkState | None,
    final: Any,
    custom_vjp: bool,
) -> tuple[Plan, Feed]:
    if missing := [name for name in schedule.inputs if name not in given]:
        raise ValueError(f"Computing {listed(schedule.outputs)} needs the input {listed(missing)}.")
    if waiting := schedule.unprecomputed:
        raise ValueError(f"{listed(waiting)} must be precomputed first; see Network.precompute.")
    packed = np.ndim(lengths) == 2 if not isinstance(lengths, list | tuple) else _nested(lengths)
    inputs = {name: _checked_input(schedule, name, given[name], packed) for name in schedule.inputs}
    batch, time = _shape(schedule, inputs, given)
    lengths = (
        _checked_packing(lengths, batch, time) if packed else checked_lengths(lengths, batch, time)
    )
    for name in schedule.inputs:
        _check_ids(schedule, name, given[name], lengths)
        if schedule.nodes[name].op.per_sequence:
            expected = (batch, lengths.shape[1]) if packed and lengths is not None else (batch,)
            if inputs[name].shape[:-1] != expected:
                raise ValueError(
                    f"Input {name!r} has vectors for {inputs[name].shape[:-1]} sequences, "
                    f"expected {expected}."
                )
        elif not time:
            inputs[name] = jnp.pad(inputs[name], ((0, 0), (0, 1), (0, 0)))
    if not time and lengths is None:
        lengths = jnp.zeros(batch, jnp.int32)
    streaming = state is not None or final is not None
    if schedule.supplied and (streaming or packed):
        raise ValueError("context is for whole sequences, one to a row.")
    if streaming:
        _check_stream(schedule, state, batch, packed)
    starting = streaming and lags_for(schedule).start < 0 and _may_start(state)
    plan = Plan(schedule, batch, time, streaming, starting, custom_vjp)
    return plan, Feed(inputs, lengths, state, _checked_final(final, batch), None)


def _nested(lengths: Any) -> bool:
    return bool(lengths) and (isinstance(lengths[0], list | tuple) or jnp.ndim(lengths[0]) > 0)


def _checked_input(schedule: Schedule, name: str, given: ArrayLike, packed: bool) -> Array:
    # Each needless conversion would take as long as a small network's step.
    array = given if isinstance(given, jax.Array) else jnp.asarray(given)
    width = schedule.topology.widths[name]
    axes = ["batch", "time"]
    if schedule.nodes[name].op.per_sequence:
        axes = ["batch", "sequences"] if packed else ["batch"]
    if array.ndim == len(axes) and jnp.issubdtype(array.dtype, jnp.integer):
        return array[..., None]
    if array.shape[len(axes) :] != (width,):
        raise ValueError(
            f"Input {name!r} has shape {array.shape}, expected ({', '.join(axes)}, {width}), or "
            f"integer ids of shape ({', '.join(axes)})."
        )
    return array if array.dtype == np.float32 else array.astype(jnp.result_type(float, array))


def _shape(
    schedule: Schedule, inputs: Mapping[str, Array], given: Mapping[str, ArrayLike]
) -> tuple[int, int]:
    shapes = {n: x.shape[:2] for n, x in inputs.items() if not schedule.nodes[n].op.per_sequence}
    if not shapes:
        # The outputs read no frames, so any others that were given say how many there are.
        framed = (name for name in given if not schedule.topology.nodes[name].op.per_sequence)
        shapes = {name: jnp.shape(given[name])[:2] for name in framed}
    if schedule.supplied:
        for name, (batch, time) in shapes.items():
            labels = "label" in schedule.topology.nodes[name].tags
            shapes[name] = batch, time - (0 if labels else schedule.left + schedule.right)
            if shapes[name][1] < 1:
                raise ValueError(f"Input {name!r} has {time} frames, no more than its context.")
    if len(set(shapes.values())) != 1:
        raise ValueError(f"The inputs must have one (batch, time) between them, and have {shapes}.")
    batch, time = next(iter(shapes.values()))
    if not batch:
        raise ValueError("The batch has no rows.")
    return batch, time


def _checked_packing(lengths: Any, batch: int, time: int) -> Int[Array, "batch sequences"]:
    traced = is_traced(lengths)
    values = jnp.asarray(lengths) if traced else np.asarray(lengths)
    if len(values) != batch or not values.size or not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(
            f"lengths is {values.dtype} of shape {values.shape}, expected integers of shape "
            f"({batch}, sequences)."
        )
    if not traced and (bad := np.flatnonzero((values < 0).any(1) | (values.sum(1) > time))).size:
        raise ValueError(
            f"lengths[{bad[0]}] is {values[bad[0]].tolist()}, expected counts that add up to at "
            f"most {time}, the size of the time axis."
        )
    ends = jnp.minimum(jnp.cumsum(jnp.maximum(values, 0), axis=1), time).astype(jnp.int32)
    return jnp.diff(ends, axis=1, prepend=0).astype(jnp.int32)


def _check_ids(schedule: Schedule, name: str, given: Any, lengths: Array | None) -> None:
    if is_traced(given, lengths) or jnp.ndim(given) != 2 or schedule.nodes[name].op.per_sequence:
        return
    ids, classes = np.asarray(given), schedule.topology.widths[name]
    bad = (ids < 0) | (ids >= classes)
    if lengths is not None:
        used = np.asarray(lengths).reshape(len(ids), -1).sum(axis=1, keepdims=True)
        bad &= np.arange(ids.shape[1]) < used
    if bad.any():
        row, frame = np.argwhere(bad)[0]
        raise ValueError(
            f"Input {name!r} has id {ids[row, frame]} at [{row}, {frame}], expected 0 to "
            f"{classes - 1}."
        )


def _check_stream(schedule: Schedule, state: Any, batch: int, packed: bool) -> None:
    if name := unbounded_node(schedule):
        raise ValueError(f"Node {name!r} needs whole sequences, so it cannot run on a stream.")
    if packed:
        raise ValueError("Packed sequences cannot be streamed; end each with final instead.")
    if state is None:
        return
    if not isinstance(state, NetworkState):
        raise ValueError(f"state is a {type(state).__name__}, expected an earlier result's state.")
    if state.frames is None:
        raise ValueError(f"The call that state came from cannot be continued: {state.purpose}.")
    if (state.purpose, len(state.frames)) != (purpose_of(schedule), batch):
        raise ValueError(
            f"state is for {len(state.frames)} streams with (outputs, inputs, subsampling) "
            f"{state.purpose}, and this call for {batch} with {purpose_of(schedule)}."
        )


def _may_start(state: NetworkState | None) -> bool:
    return state is None or is_traced(state.frames) or not np.asarray(state.frames).all()


def _checked_final(final: Any, batch: int) -> Array | None:
    if final is None or final is False:
        return None
    final = jnp.asarray(final)
    if final.dtype != bool or final.shape not in ((), (batch,)):
        raise ValueError(
            f"final is {final.dtype} of shape {final.shape}, expected a bool, or one per stream."
        )
    return jnp.broadcast_to(final, batch)
