"""One output of a network, made ready to run: it checks utterances, and cuts them into chunks."""

import math
from collections.abc import Iterator

import numpy as np
from jax.typing import DTypeLike

from nnkit._core.checks import check_range, check_size
from nnkit._core.errors import InputError
from nnkit._core.modules import inference_copy
from nnkit._core.sizes import ceil_div
from nnkit.graph import Network, Topology, ops, set_compute_dtype
from nnkit.graph.schedule.loops import edges
from nnkit.graph.schedule.schedule import MAX_MODULUS, schedule_for
from nnkit.graph.topology import below
from nnkit.inference.batches import BatchQueue
from nnkit.inference.chunks import WHOLE, Chunk, Chunking, Timing, cut_chunks
from nnkit.inference.normalisation import Cmvn, normaliser
from nnkit.inference.scores import Scores
from nnkit.inference.streaming import streamed
from nnkit.inference.utterances import Frames, Utterance, Utterances

# A longer utterance has a batch to itself, so running it as a stream loses little.
LONGEST_UNSTREAMED = 10_000


class Runner:
    """What `compute` and `compute_xvectors` share. Its constructor checks their options.

    Attributes:
        width: That of the output.
        timing: What cutting has to know of the network.
        batches: Computes the chunks.
    """

    def __init__(
        self,
        network: Network,
        utterances: Utterances,
        output: str | None,
        subsampling: int | None,
        scores: Scores,
        cmvn: Cmvn | None,
        dtype: DTypeLike | None,
    ):
        name, ivector, (output,) = network.signature([output] if output else None)
        self.width, self._input_width = network.width(output), network.width(name)
        self._ivector_width = network.width(ivector) if ivector else 0
        # The model may take one, but not for this output.
        vector_inputs = network.find(where=lambda node: node.op.per_sequence)
        self._drops_ivectors = bool(vector_inputs) and not ivector
        self._normalise = normaliser(network, cmvn, utterances)
        if scores.log_priors is not None and len(scores.log_priors) != self.width:
            raise ValueError(
                f"There are {len(scores.log_priors)} priors, but {self.width} outputs."
            )
        step = network.subsampling if subsampling is None else subsampling
        check_size("subsampling", step)
        modulus = math.lcm(step, _modulus(network))
        check_range("subsampling", step, 1, MAX_MODULUS)
        check_range("The common multiple of subsampling and the modulus", modulus, 1, MAX_MODULUS)
        self._network = network = inference_copy(_with_only(network, output))
        if dtype is not None:
            set_compute_dtype(network, dtype, cast_weights=True)
        schedule = schedule_for(network.topology, (output,), frozenset(), step, None)
        inside = any(edge.read.inside for node in schedule.nodes.values() for edge in edges(node))
        look_ahead = network.look_ahead(subsampling=step)
        self.timing = Timing((schedule.left, schedule.right), look_ahead, step, modulus, inside)
        self.batches = BatchQueue(network, schedule)

    def chunks(self, utterance: Utterance, chunking: Chunking) -> Iterator[Chunk]:
        """At least one. Those that need no batch come with their output."""
        (_, frames, ivectors, _), step = utterance, self.timing.subsampling
        if not len(frames):
            yield Chunk(frames, 0, None, output=[np.zeros((0, self.width), np.float32)])
            return
        if chunking == WHOLE and (ivectors is None or ivectors.ndim == 1):
            chunks = [Chunk(frames, len(frames), ivectors)]
        else:
            chunks = cut_chunks(utterance, chunking, self.timing)
        for chunk in chunks:
            if self._streams(chunk, len(frames)):
                chunk.output = streamed(self._network, frames, chunk.ivector, step)
            yield chunk

    def prepared(self, given: Utterance | tuple[str, Frames]) -> Utterance:
        """Checked, and normalised."""
        key, frames, ivectors, period = given if isinstance(given, Utterance) else Utterance(*given)
        check_size("ivector_period", period)
        if frames.ndim != 2 or (len(frames) and frames.shape[1] != self._input_width):
            raise InputError(
                f"Utterance {key} has features of shape {frames.shape}, but the model takes "
                f"{self._input_width} for each frame."
            )
        ivectors = None if self._drops_ivectors else ivectors
        found, expected = 0 if ivectors is None else ivectors.shape[-1], self._ivector_width
        if found != expected:
            raise InputError(
                f"Utterance {key} has {f'an i-vector of {found}' if found else 'no i-vector'}, "
                f"but the model takes {f'one of {expected}' if expected else 'none'}."
            )
        if not all(each is None or np.isfinite(each).all() for each in (frames, ivectors)):
            raise InputError(f"Utterance {key} has values that are NaN or infinite.")
        frames = self._normalise(key, frames) if len(frames) else frames
        return Utterance(key, frames, ivectors, period)

    def _streams(self, chunk: Chunk, length: int) -> bool:
        """The chunk is a long utterance, whole and with no extra context."""
        return (
            self.timing.look_ahead is not None
            and chunk.length == length > LONGEST_UNSTREAMED
            and chunk.context in (None, self.timing.context)
            and chunk.used.start in (None, 0)
            and chunk.used.stop in (None, ceil_div(length, self.timing.subsampling))
        )


def _modulus(network: Network) -> int:
    """Kaldi's, which is that of all descriptors, even those that the output does not need."""
    nodes = network.topology.nodes.values()
    return math.lcm(
        *(node.op.period for node in nodes if isinstance(node.op, ops.Round)),
        *(len(node.inputs) for node in nodes if isinstance(node.op, ops.Switch)),
    )


def _with_only(network: Network, output: str) -> Network:
    """So that this output alone decides the padding. The components are shared, not copied."""
    nodes = [
        n._replace(tags=n.tags - {"output"} | ({"output"} if n.name == output else set()))
        for n in below(network.topology.nodes, [output]).values()
    ]
    used = {node.component: network.components[node.component] for node in nodes if node.component}
    topology = Topology(nodes, network.topology.widths)
    return Network(topology, used, subsampling=network.subsampling, rngs=network.rngs)
