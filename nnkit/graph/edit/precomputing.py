"""The mean and deviation of nodes over a data set, in one pass and constant memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from nnkit.graph import ops
from nnkit.graph.build.draft import Draft
from nnkit.graph.topology import Topology, listed

# Keeps a feature that never varied from being amplified without bound.
MIN_DEVIATION = 1e-3


class RunningMoments:
    """Sums about the first frame seen, in float64, so that a large mean costs no precision."""

    def __init__(self) -> None:
        self.count, self._origin, self._sum, self._squares = 0, np.zeros(1), 0.0, 0.0

    @classmethod
    def of(cls, matrices: Iterable[Float[np.ndarray, "frames features"]]) -> "RunningMoments":
        seen = cls()
        for frames in matrices:
            seen.add(np.asarray(frames))
        return seen

    def add(self, frames: Float[np.ndarray, "frames features"]) -> None:
        if not self.count and len(frames):
            self._origin = frames[0].astype(np.float64)
        centred = frames.astype(np.float64) - self._origin
        self.count += len(frames)
        self._sum += centred.sum(axis=0)
        self._squares += np.square(centred).sum(axis=0)

    @property
    def mean(self) -> Float[np.ndarray, " features"]:
        return self._origin + self._sum / self.count

    @property
    def inverse_deviation(self) -> Float[np.ndarray, " features"]:
        variance = self._squares / self.count - np.square(self._sum / self.count)
        return 1 / np.sqrt(np.maximum(variance, MIN_DEVIATION**2))


def passes(topology: Topology, batches: Iterable, again: bool) -> Iterator[dict[str, str]]:
    """For each pass over the data, the nodes that it can set, and the input of each."""
    waiting = {
        name: node.inputs[0]
        for name, node in topology.nodes.items()
        if isinstance(node.op, ops.Precomputed) and (again or not node.op.ready)
    }
    while waiting:
        now = {n: x for n, x in waiting.items() if not waiting.keys() & topology.below(x, run=True)}
        if not now:
            raise ValueError(f"{listed(waiting)} cannot be precomputed: each needs another.")
        if len(now) < len(waiting) and isinstance(batches, Iterator):
            raise ValueError(f"{listed(waiting)} take several passes; give a list of batches.")
        yield now
        waiting = {name: source for name, source in waiting.items() if name not in now}


def estimate(draft: Draft, sources: dict[str, str], network: Callable, batches: Iterable) -> None:
    """Makes one of the `passes`, in which `network` computes the nodes' inputs."""
    sums = {source: RunningMoments() for source in sources.values()}
    for inputs, lengths in batches:
        outputs, counts, _ = network(inputs, lengths, sums, subsampling=1)
        used = np.asarray(counts).reshape(len(counts), -1).sum(axis=1, keepdims=True)
        for source, frames in outputs.items():
            sums[source].add(np.asarray(frames)[np.arange(frames.shape[1]) < used])
    for name, source in sources.items():
        node, seen = draft.nodes[name], sums[source]
        if not seen.count or not np.isfinite(seen.mean).all():
            cause = "values that are NaN or infinite" if seen.count else "no frames"
            raise ValueError(f"Node {name!r} cannot be precomputed: {source!r} has {cause}.")
        values = seen.mean if isinstance(node.op, ops.Mean) else seen.inverse_deviation
        vector = draft.components[node.component or ""].values
        vector.set_value(jnp.asarray(values, vector.dtype))
        draft.change(name, op=replace(node.op, ready=True))
