"""Which nodes of a network take features and an i-vector, and which give its results."""

from collections.abc import Sequence
from typing import NamedTuple

from nnkit.graph.topology import Topology, listed


class Signature(NamedTuple):
    """The nodes through which a network is fed features and read. `Network.signature` finds it.

    Attributes:
        input: The input that takes frames of features.
        ivector: The input that takes one vector for each sequence, if the outputs need one.
        outputs: The nodes that are read.
    """

    input: str
    ivector: str | None
    outputs: tuple[str, ...]

    @property
    def output(self) -> str:
        """The first of the outputs."""
        return self.outputs[0]


def signature_of(topology: Topology, outputs: Sequence[str]) -> Signature:
    if not outputs:
        raise ValueError("The network has no output; name a node to compute.")
    inputs = topology.inputs_of(outputs)
    vectors = [name for name in inputs if topology.nodes[name].op.per_sequence]
    frames = [name for name in inputs if name not in vectors]
    if len(frames) != 1 or len(vectors) > 1:
        raise ValueError(
            f"{listed(outputs)} needs the inputs [{listed(inputs)}], expected one of frames and "
            "at most one i-vector."
        )
    return Signature(frames[0], next(iter(vectors), None), tuple(outputs))
