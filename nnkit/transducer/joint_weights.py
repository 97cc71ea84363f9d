"""The joint network as a pure function: sum, activation and output layer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nnkit.functional.intercept import along_rows, mixed_matmul, sum_dtype

Activation = Literal["tanh", "relu"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu}
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class JointWeights:
    """`activation(encoded + predicted) @ bottleneck @ kernel + bias`, as a callable pytree.

    Attributes:
        bottleneck: The first of two factors of the output layer, if it has two.
        dtype: The type of the products' operands; by default that of the inputs and weights.
            Sums and the logits are at least float32.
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
        return (self.kernel if self.bottleneck is None else self.bottleneck).shape[0]

    @property
    def tokens(self) -> int:
        return self.kernel.shape[1]

    def operand_dtype(self, *inputs: Array) -> DTypeLike:
        return jnp.result_type(*inputs, self.kernel) if self.dtype is None else self.dtype

    def widened(self, encoded: Array, predicted: Array) -> tuple["JointWeights", Array, Array]:
        """The same function and inputs in at least float32, for gradients that are long sums."""
        joint = replace(self, dtype=self.operand_dtype(encoded, predicted))
        dtype = sum_dtype(jnp.result_type(encoded, predicted, self.kernel))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), (joint, encoded, predicted))

    def __call__(
        self, encoded: Float[Array, "*#nodes features"], predicted: Float[Array, "*#nodes features"]
    ) -> Float[Array, "*nodes tokens"]:
        """The logits of frames and predictions that broadcast against each other."""
        dtype = self.operand_dtype(encoded, predicted)
        hidden = ACTIVATIONS[self.activation](jnp.asarray(encoded, sum_dtype(dtype)) + predicted)
        rows = hidden.reshape(-1, self.features)
        for matrix in (self.bottleneck, self.kernel):
            if matrix is not None:
                rows = mixed_matmul(rows, matrix, dtype, self.precision, sum_dtype(dtype))
        if self.bias is not None:
            rows += along_rows(self.bias, rows)
        return rows.reshape(*hidden.shape[:-1], self.tokens)
