"""Finds, by trying a user's module, whether it mixes frames, sequences or padding into a frame."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array

from nnkit._core.modules import Snapshot, modules_of_type
from nnkit.functional import frame_mask
from nnkit.graph import ops
from nnkit.graph.build.probing import NUDGE, StandIn, differs, probed
from nnkit.graph.user_code import call_on_sequences
from nnkit.layers import LSTM, Composite
from nnkit.layers.component import Place, masked
from nnkit.layers.dropout import RandomComponent

# A sequence is longer by twice the module's widest window, and so ends up with this many frames.
MIN_FRAMES, MAX_FRAMES = 13, 4099
_WINDOW_PARAMETERS = "padding", "padding_config", "rhs_dilation", "window_dimensions"
_DROPOUTS = nnx.Dropout, nnx.MultiHeadAttention, RandomComponent, LSTM

PADDING_ADVICE = (
    "It has to take `lengths`, or a boolean [batch, time] `mask`, keep padding out of attention, "
    "recurrences and statistics, and set it to zero before each convolution. Pass mask[..., None] "
    "to nnx.BatchNorm and mask[:, None, None, :] to nnx.MultiHeadAttention, or give each such "
    "layer a node of its own. With sequence=True, any second parameter gets the lengths."
)
_MIXES = "mixes frames, or depends on their positions"


class _Verdict(NamedTuple):
    op: ops.ComponentOp
    fault: str | None = None


def is_users_own(module: Any) -> bool:
    parts = module.components if isinstance(module, Composite) else [module]
    return not all(type(part).__module__.startswith("nnkit.layers.") for part in parts)


def verified_op(
    op: ops.ComponentOp, module: Any, widths: Sequence[int], in_loop: bool
) -> ops.ComponentOp:
    """`op`, or one that gives the module whole sequences if it is no map of single frames.

    Raises:
        ValueError: No op would give a result that is the same in every batch.
    """
    verdict = probed(_judge, module, replace(op, component=""), tuple(widths), in_loop)
    if verdict.fault:
        raise ValueError(verdict.fault)
    return replace(verdict.op, component=op.component)


def is_training(module: Any) -> bool:
    """Whether any part of it may be using the statistics of its batch."""
    parts = (each for _, each in nnx.iter_modules(module) if not isinstance(each, _DROPOUTS))
    modes = "use_running_average", "deterministic"
    flags = [getattr(part, name) for part in parts for name in modes if hasattr(part, name)]
    return not (flags and all(flags))


def _judge(
    stand_in: StandIn, op: ops.ComponentOp, widths: tuple[int, ...], in_loop: bool
) -> _Verdict:
    probe = _NodeProbe(stand_in, op, widths)
    try:
        window = probe.widest_window()
    except Exception:  # It cannot run here, as when it has closed over a traced value or a mesh.
        return _Verdict(op)
    # A module may have a longest sequence.
    failures = []
    for time in (min(MIN_FRAMES + 2 * window, MAX_FRAMES), probe.time):
        try:
            verdict = _verdict(probe._replace(time=time), in_loop)
        except Exception as error:
            failures.append(f"{type(error).__name__}: {error}")
            continue
        # A made-up table of indices may be the only cause of a fault.
        return verdict if stand_in.faithful or not verdict.fault else _Verdict(op)
    return _Verdict(op, f"runs only on some shapes of batch ({failures[0]}). {PADDING_ADVICE}")


def _verdict(probe: "_NodeProbe", in_loop: bool) -> _Verdict:
    op, module = probe.op, probe.stand_in.module()
    # In a loop these see one frame of each sequence, and take it for the whole.
    alone = in_loop and isinstance(module, nnx.GroupNorm)
    # One that goes by a flag of its own may be training even after `eval()`.
    training = probe.gathers_statistics()
    if not (isinstance(op, ops.Recurrent) or training or alone) and probe.mixes_frames(in_loop):
        if in_loop:
            return _Verdict(op, f"{_MIXES}, but its loop has one frame at a time. Move it out.")
        if isinstance(module, Composite):
            return _Verdict(op, f"has a part that {_MIXES}. Give that a node of its own.")
        if len(probe.widths) > 1:
            return _Verdict(op, f"{_MIXES}, so it can only have one input. Append them.")
        op = ops.Recurrent(op.component, by_name=True)
        probe = probe._replace(op=op)
    if isinstance(op, ops.Recurrent) and not training:
        if probe.mixes_sequences():
            fault = "mixes the sequences of a batch. Only statistics in training mode may do that."
            return _Verdict(op, fault)
        if probe.sees_padding():
            return _Verdict(op, f"mixes frames, and padding changes its output. {PADDING_ADVICE}")
    trained = probe._replace(training=True)
    has_modes = nnx.graphdef(trained.module()) != nnx.graphdef(probe.module())
    leaks = (training or has_modes) and trained.sees_padding()
    return _Verdict(replace(op, pools_padding=leaks))


class _NodeProbe(NamedTuple):
    """Runs a node on made-up sequences of up to `time` frames, with dropout off."""

    stand_in: StandIn
    op: ops.ComponentOp
    widths: tuple[int, ...]
    time: int = 3
    training: bool = False

    def module(self, seed: int = 0) -> Any:
        module = self.stand_in.module(seed)
        (module.train if self.training else module.eval)()
        for part in modules_of_type(module, _DROPOUTS).values():
            part.deterministic = True
        return module

    def widest_window(self) -> int:
        """A dilated convolution would find nothing but zeros around a short sequence."""
        # On the shape that gave the node its width, so it fails only if it cannot be tried at all.
        arguments = self._arguments([x[:2] for x in self._draw(0)])
        np.asarray(_run(*arguments)[0])
        return max(_window_sizes(_run.trace(*arguments).jaxpr.jaxpr), default=0)

    def gathers_statistics(self) -> bool:
        return bool(_run.eval_shape(*self._arguments(self._draw(0)))[1])

    def mixes_frames(self, in_loop: bool) -> bool:
        """Whether some frames give other values among other frames, or at other times."""
        rows, times = np.array([[2, 0, 1], [0, 2, 1]]), np.array([[-1, 1, 0], [-1, 0, 2]])
        rows, times = (rows.ravel(), times.ravel()) if in_loop else (rows, times)
        for seed in (0, 1):
            inputs, others = self._draw(seed), self._draw(seed + 2)
            for x, other in zip(inputs, others, strict=True):
                other[rows, times] = x[rows, times]
            expected, nudged, redrawn = (y[rows, times] for y in self._references(inputs))
            if differs(self._outputs(others)[rows, times], expected, nudged):
                return True
            if differs(self._outputs([x[rows, times] for x in inputs]), expected, redrawn):
                return True
        return False

    def mixes_sequences(self) -> bool:
        inputs, others = self._draw(1), self._draw(3)
        others[0][1] = inputs[0][1]
        expected, nudged, _ = (y[1] for y in self._references(inputs, self.lengths))
        return differs(self._outputs(others, self.lengths)[1], expected, nudged)

    def sees_padding(self) -> bool:
        """Whether a longer time axis changes the valid frames."""
        lengths, longest = self.lengths, self.lengths.max()
        for inputs in map(self._draw, (0, 1)):
            expected, _, redrawn = (y[:, :longest] for y in self._references(inputs, lengths))
            if differs(self._outputs([x[:, :longest] for x in inputs], lengths), expected, redrawn):
                return True
        return False

    @property
    def lengths(self) -> np.ndarray:
        """The longest is even and `time` is odd, which moves the windows of a strided layer."""
        return np.array([8, 5, 2] if self.time > 8 else [2, 1, 2], np.int32)

    def _draw(self, seed: int) -> list[np.ndarray]:
        """Even seeds give positive values, which suit logarithms and can be cast to indices."""
        rng, shapes = np.random.default_rng(seed), [(3, self.time, n) for n in self.widths]
        draw = rng.standard_normal if seed % 2 else functools.partial(rng.uniform, 0.1, 4)
        return [draw(shape).astype(np.float32) for shape in shapes]

    def _references(self, inputs: list[np.ndarray], lengths: Any = None) -> list[np.ndarray]:
        """The outputs, those of nudged inputs, and those with other random numbers too."""
        nudged = [x * np.float32(NUDGE) for x in inputs]
        runs = (inputs, 0), (nudged, 0), (nudged, 1)
        return [self._outputs(frames, lengths, seed) for frames, seed in runs]

    def _outputs(self, inputs: list[np.ndarray], lengths: Any = None, seed: int = 0) -> np.ndarray:
        return np.asarray(_run(*self._arguments(inputs, lengths, seed))[0])

    def _arguments(self, inputs: list[np.ndarray], lengths: Any = None, seed: int = 0) -> tuple:
        return self.op, *nnx.split(self.module(seed)), inputs, lengths


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    op: ops.Op, graph: nnx.GraphDef, state: nnx.State, inputs: list[Array], lengths: Array | None
) -> tuple[Array, nnx.State]:
    """The node's frames, zero on padding, and any batch statistics that it has changed."""
    module, rows = nnx.merge(graph, state, copy=True), inputs[0].shape[:-1]
    before = Snapshot(module, nnx.BatchStat)
    mask = jnp.ones(rows, bool) if lengths is None else frame_mask(lengths, rows[1])
    if isinstance(op, ops.Recurrent):
        y = call_on_sequences(module, masked(inputs[0], mask), mask.sum(axis=1), op.by_name)
    else:
        place = Place(*np.zeros((2, *rows), np.int32))
        y = op.apply(inputs, ops.Site(-1, mask, (), place, module, None))
    return masked(y, mask), before.changes()


def _window_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield from jax.tree.leaves([equation.params.get(name) for name in _WINDOW_PARAMETERS])
        for inner in jaxprs_in_params(equation.params):
            yield from _window_sizes(inner)
