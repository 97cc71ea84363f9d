"""The lattice's edges straight from the encoder's and predictor's outputs, a tile at a time.

Only one step's logits exist at once, and the backward pass forms them again. It visits only the
tiles that have a gradient, and the forward pass only those that are not padding.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nnkit._core.sharding import per_shard, vary_like
from nnkit._core.sizes import ceil_div
from nnkit._core.xla import on_accelerator
from nnkit.functional.sequences import zero_padding
from nnkit.transducer.edges import edges_and_normalisers, edges_of
from nnkit.transducer.joint_weights import JointWeights
from nnkit.transducer.lattice import Edges, Targets
from nnkit.transducer.sparse import visit

TILE_FRAMES, TILE_POSITIONS = 16, 16
# Logits in a step: few enough for a CPU's cache, or enough to keep an accelerator busy.
CPU_STEP_SIZE, ACCELERATOR_STEP_SIZE = 1 << 20, 1 << 25


class _Tiling(NamedTuple):
    """Each utterance has `rows` by `columns` tiles of `frames` by `positions` nodes."""

    batch: int
    rows: int
    frames: int
    columns: int
    positions: int
    per_step: int

    @classmethod
    def of(cls, batch: int, time: int, positions: int, width: int) -> "_Tiling":
        rows, columns = ceil_div(time, TILE_FRAMES), ceil_div(positions, TILE_POSITIONS)
        tile = ceil_div(time, rows), ceil_div(positions, columns)
        size = ACCELERATOR_STEP_SIZE if on_accelerator() else CPU_STEP_SIZE
        tiles = batch * rows * columns
        steps = ceil_div(tiles, max(size // (tile[0] * tile[1] * width), 1))
        return cls(batch, rows, tile[0], columns, tile[1], ceil_div(tiles, steps))

    @property
    def tiles(self) -> int:
        return self.batch * self.rows * self.columns

    def cut(self, nodes: Array) -> Array:
        """From `[batch, time, positions]` to `[tiles, frames, positions]`."""
        batch, rows, frames, columns, positions, _ = self
        extra = (0, rows * frames - nodes.shape[1]), (0, columns * positions - nodes.shape[2])
        nodes = jnp.pad(nodes, ((0, 0), *extra)).reshape(batch, rows, frames, columns, positions)
        return nodes.swapaxes(2, 3).reshape(-1, frames, positions)

    def join(self, tiles: Array) -> Array:
        batch, rows, frames, columns, positions, _ = self
        nodes = tiles.reshape(batch, rows, columns, frames, positions).swapaxes(2, 3)
        return nodes.reshape(batch, rows * frames, columns * positions)

    def strips_of(self, tiles: Int[Array, " step"]) -> tuple[Array, Array]:
        """Which strip of frames, and which of positions, each tile lies in."""
        utterance = tiles // (self.rows * self.columns)
        return tiles // self.columns, utterance * self.columns + tiles % self.columns


class _Operands(NamedTuple):
    joint: JointWeights
    encoded: Float[Array, "strips frames features"]
    predicted: Float[Array, "strips positions features"]

    def of_tiles(self, rows: Array, columns: Array) -> "_Operands":
        return _Operands(self.joint, _take(self.encoded, rows), _take(self.predicted, columns))

    def logits(self) -> Float[Array, "step frames positions tokens"]:
        return self.joint(self.encoded[:, :, None], self.predicted[:, None])


def fused_edges(
    joint: JointWeights,
    encoded: Float[Array, "batch time features"],
    predicted: Float[Array, "batch positions features"],
    targets: Targets,
) -> Edges:
    """Equal to `edges_of` the joint's logits, on all nodes that are not padding."""
    return per_shard(_fused_edges, joint, encoded, predicted, targets)


def _fused_edges(joint: JointWeights, encoded: Array, predicted: Array, targets: Targets) -> Edges:
    (batch, time, _), positions = encoded.shape, predicted.shape[1]
    joint, encoded, predicted = joint.widened(encoded, predicted)
    if not batch * time:
        return Edges(*jnp.zeros((2, batch, time, positions), encoded.dtype))
    tiling = _Tiling.of(batch, time, positions, max(joint.tokens, joint.features))
    encoded = zero_padding(encoded, targets.frame_lengths)
    predicted = zero_padding(predicted, targets.label_lengths + 1)
    operands = _Operands(
        joint,
        _strips(encoded, tiling.rows, tiling.frames),
        _strips(predicted, tiling.columns, tiling.positions),
    )
    operands = vary_like(encoded, operands)
    labels = _strips(targets.labels, tiling.columns, tiling.positions)
    wanted = tiling.cut(targets.nodes()).any(axis=(1, 2))
    tiles: Any = _tiled_edges(tiling, targets.blank, operands, labels, wanted)
    return Edges(*(tiling.join(each)[:, :time, :positions] for each in tiles))


def _strips(sequences: Array, count: int, length: int) -> Array:
    _, size, *features = sequences.shape
    padding = [(0, 0), (0, count * length - size)] + [(0, 0)] * len(features)
    return jnp.pad(sequences, padding).reshape(-1, length, *features)


def _take(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0)


def _forward(
    tiling: _Tiling, blank: int, operands: _Operands, labels: Array, wanted: Array
) -> tuple[Edges, tuple]:
    def step(tiles: Array, results: Any) -> Any:
        rows, columns = tiling.strips_of(tiles)
        logits = operands.of_tiles(rows, columns).logits()
        parts = edges_and_normalisers(logits, _take(labels, columns)[:, None], blank)
        return jax.tree.map(
            lambda whole, part: whole.at[tiles].set(part, mode="drop"), results, parts
        )

    empty = jnp.zeros_like(operands.encoded, shape=(tiling.tiles, tiling.frames, tiling.positions))
    edges, normalisers = visit(wanted, tiling.per_step, step, (Edges(empty, empty), empty))
    return edges, (operands, labels, normalisers)


def _backward(
    tiling: _Tiling, blank: int, saved: tuple, d_edges: Edges
) -> tuple[_Operands, None, None]:
    operands, labels, normalisers = saved

    def step(tiles: Array, totals: _Operands) -> _Operands:
        rows, columns = tiling.strips_of(tiles)

        def edges(operands: _Operands) -> Edges:
            ids, known = _take(labels, columns)[:, None], _take(normalisers, tiles)
            return edges_of(operands.logits(), ids, blank, known)

        _, pull_back = jax.vjp(edges, operands.of_tiles(rows, columns))
        (part,) = pull_back(Edges(*(_take(each, tiles) for each in d_edges)))
        return _Operands(
            jax.tree.map(jnp.add, totals.joint, part.joint),
            totals.encoded.at[rows].add(part.encoded, mode="drop"),
            totals.predicted.at[columns].add(part.predicted, mode="drop"),
        )

    totals = jax.tree.map(jnp.zeros_like, operands)
    return visit(_significant(tiling, d_edges), tiling.per_step, step, totals), None, None


def _significant(tiling: _Tiling, d_edges: Edges) -> Bool[Array, " tiles"]:
    """Leaves out tiles so unlikely that, together, they are below the rounding of any sum.

    Every frame and every label has a total occupancy of at least one.
    """
    weight = (jnp.abs(d_edges.blank) + jnp.abs(d_edges.label)).max(axis=(1, 2))
    weight = weight.reshape(tiling.batch, -1)
    terms = max(tiling.rows * tiling.frames, tiling.columns * tiling.positions)
    negligible = weight.max(axis=1, keepdims=True) * (jnp.finfo(weight.dtype).eps / terms)
    return (~(weight <= negligible) | jnp.isinf(weight)).ravel()


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled_edges(
    tiling: _Tiling, blank: int, operands: _Operands, labels: Array, wanted: Array
) -> Edges:
    return _forward(tiling, blank, operands, labels, wanted)[0]


_tiled_edges.defvjp(_forward, _backward)
