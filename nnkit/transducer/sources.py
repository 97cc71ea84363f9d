"""What a lattice's edges come from: logits, or a joint's weights and its two inputs."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from nnkit.functional.sequences import Lengths
from nnkit.functional.transcripts import checked_blank
from nnkit.transducer.edges import edges_of
from nnkit.transducer.fused import fused_edges
from nnkit.transducer.joint_weights import JointWeights
from nnkit.transducer.lattice import Edges
from nnkit.transducer.pruned import banded_edges, within_band
from nnkit.transducer.transcripts import Targets, checked_targets

Labels = Int[ArrayLike, "batch labels"]
Encoded = Float[Array, "batch time features"]
Predicted = Float[Array, "batch labels+1 features"]


class Logits(NamedTuple):
    """Every node's logits, already formed."""

    logits: Float[Array, "batch time positions tokens"]
    targets: Targets

    @classmethod
    def checked(
        cls,
        logits: ArrayLike,
        labels: Labels,
        frame_lengths: Lengths | None,
        label_lengths: Lengths | None,
        blank: int,
    ) -> Self:
        logits = jnp.asarray(logits)
        if logits.ndim != 4 or 0 in logits.shape[2:]:
            raise ValueError(
                f"logits has shape {logits.shape}, expected (batch, time, labels + 1, tokens)."
            )
        blank = checked_blank(blank, logits.shape[3])
        targets = checked_targets(labels, frame_lengths, label_lengths, logits.shape, blank)
        return cls(logits, targets)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape

    @property
    def batched(self) -> Array:
        return self.logits

    def edges(self, blank: int) -> Edges:
        return edges_of(self.logits, self.targets.labels[:, None], blank)

    def banded_edges(self, blank: int, starts: Int[Array, "batch time"], width: int) -> Edges:
        return within_band(self.edges(blank), self.targets, starts, width)


class JointInputs(NamedTuple):
    """Stands for `joint(encoded[:, :, None], predicted[:, None])`, which is never formed."""

    joint: JointWeights
    encoded: Encoded
    predicted: Predicted
    targets: Targets

    @classmethod
    def checked(
        cls,
        joint: JointWeights,
        encoded: Encoded,
        predicted: Predicted,
        labels: Labels,
        frame_lengths: Lengths | None,
        label_lengths: Lengths | None,
        blank: int,
    ) -> Self:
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
        blank = checked_blank(blank, joint.tokens)
        shape = (*encoded.shape[:2], predicted.shape[1], joint.tokens)
        targets = checked_targets(labels, frame_lengths, label_lengths, shape, blank)
        return cls(joint, encoded, predicted, targets)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.encoded.shape[:2], self.predicted.shape[1], self.joint.tokens

    @property
    def batched(self) -> Array:
        return self.encoded

    def edges(self, blank: int) -> Edges:
        return fused_edges(*self, blank)

    def banded_edges(self, blank: int, starts: Int[Array, "batch time"], width: int) -> Edges:
        return banded_edges(*self, blank, starts, width)


Source = Logits | JointInputs
