"""The nodes of a network that frame-level training feeds and scores."""

from typing import NamedTuple, Self

from nnkit._core.errors import InputError
from nnkit.graph import Network, ops
from nnkit.graph.topology import listed


class Ports(NamedTuple):
    features: str
    ivector: str | None
    output: str

    @classmethod
    def of(cls, network: Network) -> Self:
        outputs = network.tagged("output")
        if len(outputs) != 1 and "output" not in outputs:
            raise InputError(
                f"The model's outputs are [{listed(outputs)}], expected one, or one named 'output'."
            )
        output = outputs[0] if len(outputs) == 1 else "output"
        inputs = network.inputs_of(output)
        vectors = [name for name in inputs if _is_per_sequence(network.node(name).op)]
        frames = [name for name in inputs if name not in vectors]
        if len(frames) != 1 or len(vectors) > 1:
            raise InputError(
                f"The model's inputs are [{listed(inputs)}], expected one of frames and at most "
                "one i-vector."
            )
        return cls(frames[0], vectors[0] if vectors else None, output)


def _is_per_sequence(op: ops.Op) -> bool:
    return isinstance(op, ops.Input) and op.per_sequence
