"""One output of a network, made ready to run: it checks utterances, and makes their tasks."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nnkit._core.checks import check_range, check_size
from nnkit._core.errors import InputError
from nnkit._core.modules import copy_of
from nnkit._core.sizes import ceil_div
from nnkit.graph import Network, ops
from nnkit.graph.edit.precision import set_compute_dtype
from nnkit.graph.schedule.loops import edges
from nnkit.graph.schedule.schedule import MAX_MODULUS, schedule_for
from nnkit.graph.topology import Topology, below, listed
from nnkit.inference.batches import Batches, Task
from nnkit.inference.normalisation import Cmvn, normaliser
from nnkit.inference.pieces import Chunking, Frames, Piece, Timing, chunks
from nnkit.inference.scores import Scores
from nnkit.inference.streaming import streamed

# Online i-vectors may stop this many frames before their features do.
MOST_MISSING_FRAMES = 50
# A longer utterance has a batch to itself, so running it as a stream loses little.
LONGEST_UNSTREAMED = 10_000


class Utterance(NamedTuple):
    """An utterance's features, with its i-vectors if the network takes them.

    Attributes:
        key: Its name, in the results and in errors.
        frames: Its features, a row for each frame.
        ivectors: One vector, or a matrix of online i-vectors.
        ivector_period: The frames for each row of that matrix.
    """

    key: str
    frames: Frames
    ivectors: np.ndarray | None = None
    ivector_period: int = 1


class Runner:
    def __init__(
        self,
        network: Network,
        output: str | None,
        subsampling: int | None,
        dtype: Any,
        cmvn: Cmvn | None,
        scores: Scores,
    ):
        if output is None and not network.topology.main_output:
            raise ValueError("The network has no output; name a node to compute.")
        output = network.node(output or network.topology.main_output[0]).name
        self.width, self.normalise = network.width(output), normaliser(network, cmvn)
        if scores.log_priors is not None and len(scores.log_priors) != self.width:
            raise ValueError(
                f"There are {len(scores.log_priors)} priors, but {self.width} outputs."
            )
        self.scores = scores
        step = network.subsampling if subsampling is None else subsampling
        check_size("subsampling", step)
        modulus = math.lcm(step, _modulus(network))
        check_range("subsampling", step, 1, MAX_MODULUS)
        check_range("The common multiple of subsampling and the modulus", modulus, 1, MAX_MODULUS)
        self.has_vector = bool(network.find(where=lambda n: getattr(n.op, "per_sequence", False)))
        self.network = network = _with_only(network, output)
        if dtype is not None:
            set_compute_dtype(network, dtype, cast_weights=True)
        inputs = network.inputs_of(output)
        vectors = [name for name in inputs if getattr(network.node(name).op, "per_sequence", False)]
        frames = [name for name in inputs if name not in vectors]
        if len(frames) != 1 or len(vectors) > 1:
            raise ValueError(
                f"{output!r} needs the inputs {listed(inputs)}, expected features and at most an "
                "i-vector."
            )
        self.frames, self.vector = frames[0], next(iter(vectors), None)
        schedule = schedule_for(network.topology, (output,), frozenset(), step, None)
        inside = any(edge.read.inside for node in schedule.nodes.values() for edge in edges(node))
        look_ahead = network.look_ahead(subsampling=step)
        self.timing = Timing((schedule.left, schedule.right), look_ahead, step, modulus, inside)
        self.batches = Batches(network, schedule, self.frames, self.vector)

    def prepared(self, given: Utterance | tuple[str, Frames]) -> Utterance:
        """Checked, and normalised."""
        utterance = given if isinstance(given, Utterance) else Utterance(*given)
        key, frames, ivectors, period = utterance
        check_size("ivector_period", period)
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
        return utterance._replace(frames=self.normalise(key, frames)) if len(frames) else utterance

    def tasks(self, utterance: Utterance, chunking: Chunking) -> Iterator[Task]:
        """At least one, each labelled with the key and the utterance's number of output frames."""
        key, frames, ivectors, _ = utterance
        label = key, ceil_div(len(frames), self.timing.subsampling)
        if not len(frames):
            yield Task(label, Piece(frames, 0), None, [np.zeros((0, self.width), np.float32)])
            return
        whole = chunking == Chunking() and (ivectors is None or ivectors.ndim == 1)
        for piece in (
            [Piece(frames, len(frames))] if whole else chunks(frames, chunking, self.timing)
        ):
            task = Task(label, piece, self.vector_for(utterance, piece))
            if self._streams(piece, len(frames)):
                vectors = {self.vector: task.vector} if self.vector else {}
                task.output = streamed(
                    self.network, self.frames, frames, vectors, self.timing.subsampling
                )
            yield task

    def vector_for(self, utterance: Utterance, piece: Piece) -> Any:
        key, _, ivectors, period = utterance
        if ivectors is None or ivectors.ndim == 1:
            return ivectors
        row = piece.middle // period
        if not len(ivectors) or (row - len(ivectors) + 1) * period > MOST_MISSING_FRAMES:
            raise InputError(
                f"Utterance {key} has {len(ivectors)} online i-vectors, too few for frame "
                f"{piece.middle} at a period of {period}."
            )
        return ivectors[min(row, len(ivectors) - 1)]

    def _streams(self, piece: Piece, length: int) -> bool:
        """The piece is a long utterance, whole and with no extra context."""
        return (
            self.timing.look_ahead is not None
            and piece.length == length > LONGEST_UNSTREAMED
            and piece.context in (None, self.timing.context)
            and piece.used.start in (None, 0)
            and piece.used.stop in (None, ceil_div(length, self.timing.subsampling))
        )


def _modulus(network: Network) -> int:
    """Kaldi's, which is that of all descriptors, even those that the output does not need."""
    nodes = network.topology.nodes.values()
    return math.lcm(
        *(node.op.period for node in nodes if isinstance(node.op, ops.Round)),
        *(len(node.inputs) for node in nodes if isinstance(node.op, ops.Switch)),
    )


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
