"""The joint network as a Flax NNX module."""

from typing import Self

import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nnkit._core.checks import check_size
from nnkit._core.modules import copy_of
from nnkit.graph.edit.factorising import check_truncation, svd_factors
from nnkit.layers.module import Module
from nnkit.layers.structure import overrides
from nnkit.transducer.joint_weights import Activation, JointWeights


class Joint(Module):
    """A transducer's joint network: the sum of its two inputs, an activation and an output layer.

    A subclass may have its own `__call__`, whose logits for a frame and a prediction depend on
    those two alone. The losses then hold the logits of every node at once.

    Args:
        features: The width of the sum.
        tokens: The number of ids, the blank included.
        encoder_features: If given, frames have this width, and are first projected.
        predictor_features: If given, the predictor's outputs have this width, and are first
            projected.
        activation: `"tanh"` or `"relu"`.
        rank: Makes the output layer two factors with this width between them.
        dtype: The type of matrix products' operands. The logits are at least float32.
        param_dtype: The type of the weights.
        precision: The precision of matrix products, as in `jax.lax.dot`.
        rngs: Seeds the weights.
    """

    def __init__(
        self,
        features: int,
        tokens: int,
        *,
        encoder_features: int | None = None,
        predictor_features: int | None = None,
        activation: Activation = "tanh",
        rank: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ):
        sizes = {
            "features": features,
            "tokens": tokens,
            "encoder_features": encoder_features,
            "predictor_features": predictor_features,
            "rank": rank,
        }
        for name, size in sizes.items():
            check_size(name, 1 if size is None else size)

        def projection(width: int | None) -> nnx.Linear | None:
            if width is None:
                return None
            return nnx.Linear(
                width,
                features,
                dtype=dtype,
                param_dtype=param_dtype,
                precision=precision,
                rngs=rngs,
            )

        def matrix(*shape: int) -> nnx.Param:
            return nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), shape, param_dtype))

        self.features, self.tokens = features, tokens
        self.encoder_features = encoder_features or features
        self.predictor_features = predictor_features or features
        self.activation: Activation = activation
        self.dtype, self.precision = dtype, precision
        self.encoder_projection = projection(encoder_features)
        self.predictor_projection = projection(predictor_features)
        self.bottleneck = nnx.data(None if rank is None else matrix(features, rank))
        self.kernel = matrix(rank or features, tokens)
        self.bias = nnx.Param(jnp.zeros(tokens, param_dtype))
        self.weights  # noqa: B018 (checks the activation)

    @property
    def rank(self) -> int | None:
        """The width between the output layer's two factors, or `None` if it is one matrix."""
        return None if self.bottleneck is None else self.bottleneck.shape[1]

    @property
    def weights(self) -> JointWeights:
        """All that follows the projections, as the loss functions take it."""
        bottleneck = None if self.bottleneck is None else self.bottleneck[...]
        options = self.activation, self.dtype, self.precision
        return JointWeights(self.kernel[...], self.bias[...], bottleneck, *options)

    def project_encoded(self, encoded: Float[Array, "*rows width"]) -> Float[Array, "*rows sum"]:
        """Projects the encoder's output to the width of the sum.

        Args:
            encoded: Frames, `[..., encoder_features]`.

        Returns:
            The projected frames, `[..., features]`, or `encoded` itself if there is no projection.
        """
        return _projected("encoder", self.encoder_projection, self.encoder_features, encoded)

    def project_predicted(
        self, predicted: Float[Array, "*rows width"]
    ) -> Float[Array, "*rows sum"]:
        """Projects the predictor's output to the width of the sum.

        Args:
            predicted: Its output, `[..., predictor_features]`.

        Returns:
            The projected output, `[..., features]`, or `predicted` itself if there is no
            projection.
        """
        return _projected(
            "predictor", self.predictor_projection, self.predictor_features, predicted
        )

    def __call__(
        self,
        encoded: Float[Array, "batch time encoder_features"],
        predicted: Float[Array, "batch positions predictor_features"],
    ) -> Float[Array, "batch time positions tokens"]:
        """Computes the logits of every frame with every label position.

        Args:
            encoded: The encoder's output, `[batch, time, encoder_features]`.
            predicted: The predictor's output, `[batch, labels + 1, predictor_features]`.

        Returns:
            Logits, `[batch, time, labels + 1, tokens]`, as `rnnt_loss` takes them.
        """
        encoded, predicted = self.project_encoded(encoded), self.project_predicted(predicted)
        return self.weights(encoded[:, :, None], predicted[:, None])

    def factorise(
        self, *, energy: float | None = None, rank: int | None = None, align: int = 1
    ) -> Self:
        """Splits the output layer into two low-rank factors, by SVD.

        Args:
            energy: The share of the squared singular values to keep.
            rank: Or else how many of them.
            align: The rank is rounded up to a multiple of this, but never beyond the full rank.

        Returns:
            A new joint. This one is unchanged.

        Raises:
            ValueError: Both or neither of `energy` and `rank` are given.
        """
        check_truncation(energy, rank, align)
        kernel = self.kernel[...]
        if self.bottleneck is not None:
            kernel = jnp.matmul(self.bottleneck[...], kernel, precision=lax.Precision.HIGHEST)
        *factors, _ = svd_factors("The joint", kernel, energy, rank, align)
        joint = copy_of(self)
        joint.bottleneck, joint.kernel = (nnx.Param(jnp.asarray(f, kernel.dtype)) for f in factors)
        return joint


def has_own_call(joint: Joint) -> bool:
    """If so, its weights and projections do not say what it computes."""
    return overrides(joint, Joint, "__call__")


def checked_logits(joint: Joint, encoded: Array, predicted: Array) -> Array:
    logits = joint(encoded, predicted)
    expected = (*encoded.shape[:2], predicted.shape[1], joint.tokens)
    if jnp.shape(logits) != expected:
        raise ValueError(
            f"The joint, a {type(joint).__name__}, gave shape {jnp.shape(logits)}, expected "
            f"{expected}: (batch, time, labels + 1, tokens)."
        )
    return logits


def logits_of_pairs(
    joint: Joint, encoded: Float[Array, "*#rows width"], predicted: Float[Array, "*#rows width"]
) -> Float[Array, "*rows tokens"]:
    """Calls the joint on frames and predictions that broadcast against each other."""
    rows = jnp.broadcast_shapes(encoded.shape[:-1], predicted.shape[:-1])
    encoded, predicted = (
        jnp.broadcast_to(each, (*rows, each.shape[-1])).reshape(-1, 1, each.shape[-1])
        for each in (encoded, predicted)
    )
    return checked_logits(joint, encoded, predicted).reshape(*rows, joint.tokens)


def _projected(source: str, projection: nnx.Linear | None, width: int, rows: Array) -> Array:
    if rows.shape[-1] != width:
        raise ValueError(
            f"The {source}'s output has width {rows.shape[-1]}, and the joint expects {width}. "
            f"Build it with {source}_features={rows.shape[-1]}."
        )
    return rows if projection is None else projection(rows)
