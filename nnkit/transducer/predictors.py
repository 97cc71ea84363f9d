"""Prediction networks: from the labels so far to what the joint expects next."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit._core.checks import check_size
from nnkit.functional import LSTMState
from nnkit.functional.lstm.stack import check_dropout
from nnkit.layers import LSTM


class Stepper(Protocol):
    """An NNX module that a search can advance by one token: a predictor, or a language model.

    Every array of its state has the batch first. The first token that it gets is the blank.
    """

    def initial_state(self, batch: int) -> Any: ...

    def step(
        self, tokens: Int[Array, " batch"], state: Any
    ) -> tuple[Float[Array, "batch output"], Any]: ...


class Predictor(Stepper, Protocol):
    """A call gives, for whole transcripts, what `step` would give one token at a time."""

    def __call__(
        self,
        tokens: Int[Array, "batch positions"],
        lengths: Int[Array, " batch"],
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch positions output"]: ...


class LSTMPredictor(nnx.Module):
    """A prediction network that runs an LSTM over the embeddings of the labels so far.

    Args:
        tokens: The number of token ids, the blank included.
        hidden_features: The width of the LSTM's cell.
        embedding_features: The width of an embedding; by default `hidden_features`.
        dropout: The chance of dropping each input of every layer.
        param_dtype: The type of the weights.
        rngs: Seeds the weights and dropout.
        **options: For `nnkit.LSTM`, such as `layers` and `projection`.

    Raises:
        ValueError: `options` asks for a bidirectional LSTM.
    """

    def __init__(
        self,
        tokens: int,
        hidden_features: int,
        *,
        embedding_features: int | None = None,
        dropout: float = 0.0,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
        **options: Any,
    ):
        if options.get("bidirectional"):
            raise ValueError("A predictor cannot be bidirectional: it would see the next label.")
        width = hidden_features if embedding_features is None else embedding_features
        self.lstm = LSTM(
            width, hidden_features, dropout=dropout, param_dtype=param_dtype, rngs=rngs, **options
        )
        self.embedding = _embedding(tokens, width, param_dtype, rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.out_features = self.lstm.out_features

    def __call__(
        self,
        tokens: Int[Array, "batch positions"],
        lengths: Int[Array, " batch"],
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch positions output"]:
        """Runs the predictor on whole transcripts.

        Args:
            tokens: Each transcript's ids after a blank, `[batch, labels + 1]`.
            lengths: The number of valid ids in each, `[batch]`.
            key: Seeds dropout; by default it draws from `rngs`.

        Returns:
            The output after each id, `[batch, labels + 1, out_features]`.
        """
        first, second = split_key(key)
        return self.lstm(self.dropout(self.embedding(tokens), rngs=first), lengths, key=second)[0]

    def initial_state(self, batch: int) -> LSTMState:
        """Makes the state before the first token.

        Args:
            batch: The number of hypotheses.

        Returns:
            Zeros, each part `[batch, layers, width]`: a search needs the batch first.
        """
        return _swapped(self.lstm.initial_state(batch))

    def step(
        self, tokens: Int[Array, " batch"], state: LSTMState
    ) -> tuple[Float[Array, "batch output"], LSTMState]:
        """Advances the predictor by one token, as a search does.

        Args:
            tokens: The next id of each hypothesis, `[batch]`. The first is the blank.
            state: From `initial_state`, or the last step.

        Returns:
            The output, `[batch, out_features]`, and the new state.
        """
        y, state = self.lstm.step(self.dropout(self.embedding(tokens)), _swapped(state))
        return y, _swapped(state)


class StatelessPredictor(nnx.Module):
    """A prediction network that sees only the last few labels (Ghodsi et al., 2020).

    Its output is the ReLU of a sum of their embeddings, with learnt weights for each place.

    Args:
        tokens: The number of token ids, the blank included.
        features: The width of an embedding, and of the output.
        context: How many labels it sees.
        dropout: The chance of dropping each output.
        param_dtype: The type of the weights.
        rngs: Seeds the weights and dropout.
    """

    def __init__(
        self,
        tokens: int,
        features: int,
        *,
        context: int = 2,
        dropout: float = 0.0,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ):
        check_size("context", context)
        check_dropout(dropout)
        self.embedding = _embedding(tokens, features, param_dtype, rngs)
        weights = jax.random.normal(rngs.params(), (context, features), param_dtype)
        self.weights = nnx.Param(weights * context**-0.5)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.context, self.out_features = context, features

    def __call__(
        self,
        tokens: Int[Array, "batch positions"],
        lengths: Int[Array, " batch"],
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch positions output"]:
        """Runs the predictor on whole transcripts.

        Args:
            tokens: Each transcript's ids after a blank, `[batch, labels + 1]`.
            lengths: Not used, since no output depends on a later id.
            key: Seeds dropout; by default it draws from `rngs`.

        Returns:
            The output after each id, `[batch, labels + 1, out_features]`.
        """
        return self._mix(jnp.hstack([self.initial_state(len(tokens)), tokens]), key)

    def initial_state(self, batch: int) -> Int[Array, "batch earlier"]:
        """Makes the state before the first token.

        Args:
            batch: The number of hypotheses.

        Returns:
            The earlier ids, `[batch, context - 1]`, which are all -1 for none.
        """
        return jnp.full((batch, self.context - 1), -1, jnp.int32)

    def step(
        self, tokens: Int[Array, " batch"], state: Int[Array, "batch earlier"]
    ) -> tuple[Float[Array, "batch output"], Int[Array, "batch earlier"]]:
        """Advances the predictor by one token, as a search does.

        Args:
            tokens: The next id of each hypothesis, `[batch]`. The first is the blank.
            state: From `initial_state`, or the last step.

        Returns:
            The output, `[batch, out_features]`, and the new state.
        """
        window = jnp.hstack([state, tokens[:, None].astype(state.dtype)])
        return self._mix(window, None)[:, 0], window[:, 1:]

    def _mix(self, tokens: Array, key: PRNGKeyArray | None) -> Array:
        embedded = jnp.where(tokens[..., None] >= 0, self.embedding(tokens), 0)
        count = tokens.shape[1] - self.context + 1
        terms = [
            embedded[:, age : age + count] * self.weights[age][None, None]
            for age in range(self.context)
        ]
        return self.dropout(jax.nn.relu(sum(terms[1:], terms[0])), rngs=key)


def split_key(key: PRNGKeyArray | None) -> tuple[PRNGKeyArray | None, PRNGKeyArray | None]:
    if key is None:
        return None, None
    first, second = jax.random.split(key)
    return first, second


def _embedding(tokens: int, features: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Embed:
    check_size("tokens", tokens)
    check_size("features", features)
    initialiser = nnx.initializers.normal(1.0)
    return nnx.Embed(tokens, features, embedding_init=initialiser, param_dtype=dtype, rngs=rngs)


def _swapped(state: LSTMState) -> LSTMState:
    return LSTMState(state.h.swapaxes(0, 1), state.c.swapaxes(0, 1))
