"""A network's output for each utterance."""

from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from nnkit.errors import InputError
from nnkit.functional.checks import check_size
from nnkit.graph import Network
from nnkit.graph.schedule import schedule_for
from nnkit.graph.topology import Topology, below, listed
from nnkit.inference.batches import Batches, Task
from nnkit.inference.pieces import Chunking, Frames, Piece, xvector_pieces
from nnkit.modules import copy_of
from nnkit.precision import set_compute_dtype

# Online i-vectors may stop this many frames before their features do.
MOST_MISSING_FRAMES = 50
WHOLE = Chunking()


class Utterance(NamedTuple):
    """`ivectors` is one vector, or online ones: a matrix with a row for each `ivector_period`."""

    key: str
    frames: Frames
    ivectors: np.ndarray | None = None
    ivector_period: int = 1


def compute(
    network: Network,
    utterances: Iterable[Utterance | tuple[str, Frames]],
    *,
    output: str | None = None,
    subsampling: int | None = None,
    chunking: Chunking = WHOLE,
    dtype: DTypeLike | None = None,
) -> Iterator[tuple[str, Frames]]:
    """Yields each key with its output, in order. It reads a bounded way ahead, to fill its batches.

    Args:
        network: It is run in inference mode.
        output: Any node; by default the main output.
        dtype: For the matrix products, but for the last layer's; by default the layers' own.

    Raises:
        InputError: Names an utterance that does not suit the network, or gives NaN.
    """
    run = _Run(network, output, subsampling, dtype)

    def job(utterance: Utterance) -> tuple[str, list[Task]]:
        pieces = (
            chunking.cut(utterance.frames, run.context, run.modulus)
            if len(utterance.frames)
            else ()
        )
        return utterance.key, [Task(piece, run.vector_for(utterance, piece)) for piece in pieces]

    def joined(key: str, tasks: list[Task]) -> tuple[str, Frames]:
        outputs = [task.output for task in tasks if task.output is not None]
        frames = outputs[0] if len(outputs) == 1 else np.concatenate([run.no_output, *outputs])
        return key, _finite(key, frames)

    return starmap(joined, run.batches.run(map(job, map(run.checked, utterances))))


def compute_xvectors(
    network: Network,
    utterances: Iterable[Utterance | tuple[str, Frames]],
    *,
    output: str | None = None,
    chunk_size: int | None = None,
    min_chunk_size: int = 100,
    dtype: DTypeLike | None = None,
) -> Iterator[tuple[str, Float[np.ndarray, " features"]]]:
    """As nnet3-xvector-compute: the output at time 0, averaged over an utterance's chunks."""
    check_size("chunk_size", 1 if chunk_size is None else chunk_size)
    run = _Run(network, output, 1, dtype)

    def job(utterance: Utterance) -> tuple[tuple, list[Task]]:
        if not len(utterance.frames):
            raise InputError(f"Utterance {utterance.key} has no frames.")
        cut = xvector_pieces(utterance.frames, run.context, chunk_size, min_chunk_size)
        pieces, weights = zip(*cut, strict=True)
        return (utterance.key, weights), [
            Task(each, run.vector_for(utterance, each)) for each in pieces
        ]

    def averaged(label: tuple, tasks: list[Task]) -> tuple[str, np.ndarray]:
        (key, weights), firsts = (
            label,
            [task.output[0] for task in tasks if task.output is not None],
        )
        return key, _finite(key, np.average(firsts, axis=0, weights=weights).astype(np.float32))

    return starmap(averaged, run.batches.run(map(job, map(run.checked, utterances))))


class _Run:
    def __init__(self, network: Network, output: str | None, subsampling: int | None, dtype: Any):
        if output is None and not network.topology.main_output:
            raise ValueError("The network has no output; name a node to compute.")
        output = network.node(output or network.topology.main_output[0]).name
        self.has_vector = bool(network.find(where=lambda n: getattr(n.op, "per_sequence", False)))
        self.network = network = _with_only(network, output)
        if dtype is not None:
            set_compute_dtype(network, dtype, for_good=True)
        self.subsampling = network.subsampling if subsampling is None else subsampling
        check_size("subsampling", self.subsampling)
        inputs = network.inputs_of(output)
        vectors = [name for name in inputs if getattr(network.node(name).op, "per_sequence", False)]
        frames = [name for name in inputs if name not in vectors]
        if len(frames) != 1 or len(vectors) > 1:
            raise ValueError(
                f"{output!r} needs the inputs {listed(inputs)}, expected features and at most an "
                "i-vector."
            )
        self.frames, self.vector = frames[0], next(iter(vectors), None)
        schedule = schedule_for(network.topology, (output,), frozenset(), self.subsampling, None)
        self.context, self.modulus = (schedule.left, schedule.right), schedule.modulus
        self.batches = Batches(network, schedule, self.frames, self.vector)
        self.no_output = np.zeros((0, network.width(output)), np.float32)

    def checked(self, given: Utterance | tuple[str, Frames]) -> Utterance:
        utterance = given if isinstance(given, Utterance) else Utterance(*given)
        key, frames, ivectors, _ = utterance
        width = self.network.width(self.frames)
        if frames.ndim != 2 or (len(frames) and frames.shape[1] != width):
            raise InputError(
                f"Utterance {key} has features of shape {frames.shape}, but the model takes "
                f"{width} for each frame."
            )
        if self.has_vector and not self.vector:
            # The model takes one, but not for this output.
            utterance, ivectors = utterance._replace(ivectors=None), None
        found = 0 if ivectors is None else ivectors.shape[-1]
        if found != (expected := self.network.width(self.vector) if self.vector else 0):
            raise InputError(
                f"Utterance {key} has {f'an i-vector of {found}' if found else 'no i-vector'}, "
                f"but the model takes {f'one of {expected}' if expected else 'none'}."
            )
        if not all(each is None or np.isfinite(each).all() for each in (frames, ivectors)):
            raise InputError(f"Utterance {key} has values that are NaN or infinite.")
        return utterance

    def vector_for(self, utterance: Utterance, piece: Piece) -> np.ndarray | None:
        """Of online i-vectors, the one for the middle of the piece."""
        key, _, ivectors, period = utterance
        if ivectors is None or ivectors.ndim == 1:
            return ivectors
        middle = piece.start + (piece.length - 1) // self.subsampling * self.subsampling // 2
        if (middle // period - len(ivectors) + 1) * period > MOST_MISSING_FRAMES:
            raise InputError(
                f"Utterance {key} has {len(ivectors)} online i-vectors, too few for frame "
                f"{middle} at a period of {period}."
            )
        return ivectors[min(middle // period, len(ivectors) - 1)]


def _with_only(network: Network, output: str) -> Network:
    """In inference mode, sharing the weights. Then the output alone decides the padding."""
    nodes = below(network.topology.nodes, [output])
    nodes = [
        n._replace(tags=n.tags - {"output"} | ({"output"} if n.name == output else set()))
        for n in nodes.values()
    ]
    used = {node.component: network.components[node.component] for node in nodes if node.component}
    topology = Topology(nodes, network.topology.widths)
    only = Network(
        topology,
        copy_of(used, buffers=False),
        subsampling=network.subsampling,
        rngs=copy_of(network.rngs),
    )
    only.eval()
    return only


def _finite(key: str, output: np.ndarray) -> np.ndarray:
    if not np.isfinite(output).all():
        raise InputError(f"The output for utterance {key} has values that are NaN or infinite.")
    return output
