"""Kaldi's dropout and CNTK's, which differ in when they rescale."""

from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from nnkit.functional import activations
from nnkit.functional.checks import check_range
from nnkit.layers.component import Component, masked


class RandomComponent(Component):
    """Random until `eval()`. It draws on the `dropout` stream of `rngs`, or on a call's `key`."""

    def __init__(self, features: int, rngs: nnx.Rngs | None):
        super().__init__(features)
        self.deterministic = False
        self.rngs = None if rngs is None else rngs.dropout.fork()

    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, key: PRNGKeyArray | None = None
    ) -> Array:
        x, mask = self.checked(x, mask)
        if self.deterministic:
            key = None
        elif key is None and self.rngs is None:
            raise ValueError(f"{type(self).__name__} is training, but has no rngs and got no key.")
        elif key is None and self.rngs is not None:
            key = self.rngs()
        return self.drop(masked(x, mask), key)

    def drop(self, x: Array, key: PRNGKeyArray | None) -> Array:
        raise NotImplementedError

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode.

        Args:
            deterministic: Turns off the random masks.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class Dropout(RandomComponent):
    """Kaldi's: zeroes elements or whole frames, and at inference scales by `1 - proportion`."""

    def __init__(
        self,
        features: int,
        proportion: float,
        *,
        per_frame: bool = False,
        rngs: nnx.Rngs | None = None,
    ):
        super().__init__(features, rngs)
        check_range("proportion", proportion, 0, 1)
        self.proportion, self.per_frame = proportion, per_frame

    def drop(self, x: Array, key: PRNGKeyArray | None) -> Array:
        return activations.dropout(x, self.proportion, key, per_frame=self.per_frame)


class InvertedDropout(RandomComponent):
    """CNTK's: zeroes elements and scales the rest by `1 / (1 - rate)`, in training only."""

    def __init__(self, features: int, rate: float, *, rngs: nnx.Rngs | None = None):
        super().__init__(features, rngs)
        check_range("rate", rate, 0, 1, below=True)
        self.rate = rate

    def drop(self, x: Array, key: PRNGKeyArray | None) -> Array:
        return activations.inverted_dropout(x, self.rate, key)
