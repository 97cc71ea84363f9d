"""The two forms in which a loss takes the joint's logits: one array, or fused and not stored."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from nnkit.transducer.edges import edges_of
from nnkit.transducer.fused import fused_edges
from nnkit.transducer.joint_weights import JointWeights
from nnkit.transducer.lattice import Edges, Targets
from nnkit.transducer.pruned import banded_edges, within_band

Encoded = Float[Array, "batch time features"]
Predicted = Float[Array, "batch labels+1 features"]


class FullLogits(NamedTuple):
    """Every node's logits, as one array."""

    logits: Float[Array, "batch time positions tokens"]
    targets: Targets

    @classmethod
    def of(cls, logits: ArrayLike, *transcripts: Any) -> Self:
        """Checks a caller's arguments. `transcripts` are the last four of `Targets.of`."""
        logits = jnp.asarray(logits)
        if logits.ndim != 4 or 0 in logits.shape[2:]:
            raise ValueError(
                f"logits has shape {logits.shape}, expected (batch, time, labels + 1, tokens)."
            )
        return cls(logits, Targets.of(logits.shape, *transcripts))

    def edges(self) -> Edges:
        return edges_of(self.logits, self.targets.labels[:, None], self.targets.blank)

    def banded_edges(self, starts: Int[Array, "batch time"], width: int) -> Edges:
        return within_band(self.edges(), self.targets, starts, width)


class FusedLogits(NamedTuple):
    """Stands for `joint(encoded[:, :, None], predicted[:, None])`, which is never formed."""

    joint: JointWeights
    encoded: Encoded
    predicted: Predicted
    targets: Targets

    @classmethod
    def of(cls, joint: JointWeights, encoded: Array, predicted: Array, *transcripts: Any) -> Self:
        """Checks a caller's arguments. `transcripts` are the last four of `Targets.of`."""
        if not isinstance(joint, JointWeights):
            raise ValueError(
                f"joint is a {type(joint).__name__}, expected JointWeights, such as a Joint's "
                "weights."
            )
        encoded, predicted = jnp.asarray(encoded), jnp.asarray(predicted)
        inputs = ("encoded", encoded, "time"), ("predicted", predicted, "labels + 1")
        for name, array, axis in inputs:
            if array.ndim != 3 or array.shape[::2] != (len(encoded), joint.features):
                raise ValueError(
                    f"{name} has shape {array.shape}, expected (batch, {axis}, {joint.features})."
                )
        shape = (*encoded.shape[:2], predicted.shape[1], joint.tokens)
        return cls(joint, encoded, predicted, Targets.of(shape, *transcripts))

    def edges(self) -> Edges:
        return fused_edges(*self)

    def banded_edges(self, starts: Int[Array, "batch time"], width: int) -> Edges:
        return banded_edges(*self, starts, width)


LatticeLogits = FullLogits | FusedLogits
