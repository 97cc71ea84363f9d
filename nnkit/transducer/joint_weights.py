"""The joint network as a pure function: sum, activation and output layer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nnkit.functional.rows import along_rows, mixed_matmul, sum_dtype

Activation = Literal["tanh", "relu"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu}
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class JointWeights:
    """A joint network without its projections, as a pytree that can be called.

    It computes `activation(encoded + predicted) @ bottleneck @ kernel + bias`.

    Attributes:
        kernel: The output layer, `[features, tokens]`, or its second factor, `[rank, tokens]`.
        bias: `[tokens]`, or `None` for no bias.
        bottleneck: The first of two factors of the output layer, `[features, rank]`, if it has two.
        activation: `"tanh"` or `"relu"`.
        dtype: The type of the products' operands; by default that of the inputs and weights. Sums
            and the logits are at least float32.
        precision: The precision of matrix products, as in `jax.lax.dot`.
    """

    kernel: Float[Array, "rank tokens"]
    bias: Float[Array, " tokens"] | None = None
    bottleneck: Float[Array, "features rank"] | None = None
    activation: Activation = field(default="tanh", metadata=_STATIC)
    dtype: DTypeLike | None = field(default=None, metadata=_STATIC)
    precision: lax.PrecisionLike = field(default=None, metadata=_STATIC)

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation is {self.activation!r}, expected 'tanh' or 'relu'.")

    @property
    def features(self) -> int:
        """The width of each of the two inputs."""
        return (self.kernel if self.bottleneck is None else self.bottleneck).shape[0]

    @property
    def tokens(self) -> int:
        """The number of token ids, the blank included."""
        return self.kernel.shape[1]

    def operand_dtype(self, *inputs: Array) -> DTypeLike:
        """Chooses the type of the matrix products' operands.

        Args:
            *inputs: The arrays that the joint is to be called with.

        Returns:
            `dtype` if that is set, or else the common type of the inputs and the kernel.
        """
        return jnp.result_type(*inputs, self.kernel) if self.dtype is None else self.dtype

    def widened(self, encoded: Array, predicted: Array) -> tuple["JointWeights", Array, Array]:
        """Casts the weights and inputs to at least float32, since their gradients are long sums.

        Args:
            encoded: The encoder's projected output, `[..., features]`.
            predicted: The predictor's projected output, `[..., features]`.

        Returns:
            The cast joint, `encoded` and `predicted`. The products' operands keep the type they
            had.
        """
        joint = replace(self, dtype=self.operand_dtype(encoded, predicted))
        dtype = sum_dtype(jnp.result_type(encoded, predicted, self.kernel))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), (joint, encoded, predicted))

    def __call__(
        self, encoded: Float[Array, "*#nodes features"], predicted: Float[Array, "*#nodes features"]
    ) -> Float[Array, "*nodes tokens"]:
        """Computes the logits of frames and predictions that broadcast against each other.

        Args:
            encoded: The encoder's projected output, `[..., features]`.
            predicted: The predictor's projected output, `[..., features]`.

        Returns:
            Logits, `[..., tokens]`, in at least float32.
        """
        dtype = self.operand_dtype(encoded, predicted)
        hidden = ACTIVATIONS[self.activation](jnp.asarray(encoded, sum_dtype(dtype)) + predicted)
        rows = hidden.reshape(-1, self.features)
        for matrix in (self.bottleneck, self.kernel):
            if matrix is not None:
                rows = mixed_matmul(rows, matrix, dtype, self.precision, sum_dtype(dtype))
        if self.bias is not None:
            rows += along_rows(self.bias, rows)
        return rows.reshape(*hidden.shape[:-1], self.tokens)
