"""The settings from which configs and model files build a transducer around an encoder."""

from typing import Any, Literal, Self

import jax
import pydantic
from flax import nnx

from nnkit._core.settings import Settings
from nnkit.layers import LSTM
from nnkit.layers.structure import first_difference
from nnkit.transducer import Joint, LSTMPredictor, SimpleJoint, StatelessPredictor, Transducer
from nnkit.transducer.joint_weights import Activation

MAX_SYMBOLS_LIMIT = 100
_WIDEST = 1 << 14
_ONLY_FOR = {"context": "stateless", "embedding_features": "lstm", "layers": "lstm"}


class PredictorConfig(Settings):
    """`features` is the width of the LSTM's cell, or of the stateless predictor's embedding."""

    kind: Literal["lstm", "stateless"] = "lstm"
    features: int = pydantic.Field(default=256, ge=1, le=_WIDEST)
    dropout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    embedding_features: int | None = pydantic.Field(default=None, ge=1, le=_WIDEST)
    layers: int = pydantic.Field(default=1, ge=1, le=64)
    context: int = pydantic.Field(default=2, ge=1, le=64)

    @pydantic.model_validator(mode="after")
    def _check_kind(self) -> Self:
        for name in self.model_dump(exclude_defaults=True):
            if _ONLY_FOR.get(name, self.kind) != self.kind:
                raise ValueError(f"{name} cannot be set when kind is {self.kind}.")
        return self

    def build(self, tokens: int, rngs: nnx.Rngs) -> LSTMPredictor | StatelessPredictor:
        settings = self.own_settings()
        kind = LSTMPredictor if settings.pop("kind") == "lstm" else StatelessPredictor
        return kind(tokens, settings.pop("features"), **settings, rngs=rngs)

    def own_settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={n for n, kind in _ONLY_FOR.items() if kind != self.kind})

    @classmethod
    def of(cls, predictor: Any) -> Self:
        if isinstance(predictor, StatelessPredictor):
            sizes = {"features": predictor.out_features, "context": predictor.context}
            return cls(kind="stateless", dropout=predictor.dropout.rate, **sizes)
        if not isinstance(predictor, LSTMPredictor) or not isinstance(predictor.lstm, LSTM):
            raise _not_storable(f"its predictor is a {type(predictor).__name__} of its own design")
        spec = predictor.lstm.spec
        return cls(
            features=spec.hidden_features,
            dropout=predictor.dropout.rate,
            embedding_features=spec.in_features,
            layers=spec.layers,
        )


class JointConfig(Settings):
    """See `Joint`. Both of its inputs are projected to `features`."""

    features: int = pydantic.Field(default=256, ge=1, le=_WIDEST)
    activation: Activation = "tanh"
    rank: int | None = pydantic.Field(default=None, ge=1, le=_WIDEST)


class Architecture(Settings):
    """All but the encoder. The blank is 0."""

    predictor: PredictorConfig
    joint: JointConfig
    simple_joint: bool

    def __str__(self) -> str:
        parts = {"predictor": self.predictor.own_settings(), "joint": self.joint.model_dump()}
        return "\n".join(
            f"{name}: " + ", ".join(f"{key} {value}" for key, value in settings.items() if value)
            for name, settings in parts.items()
        )

    def build(self, encoder: nnx.Module, width: int, tokens: int, rngs: nnx.Rngs) -> Transducer:
        predictor = self.predictor.build(tokens, rngs)
        settings = self.joint.model_dump()
        settings |= {"encoder_features": width, "predictor_features": predictor.out_features}
        joint = Joint(tokens=tokens, **settings, rngs=rngs)
        simple_joint = SimpleJoint(joint, rngs=rngs) if self.simple_joint else None
        return Transducer(encoder, predictor, joint, simple_joint=simple_joint)

    @classmethod
    def of(cls, model: Transducer) -> Self:
        """Raises a `ValueError` if these settings would build another model."""
        joint = model.joint
        if not isinstance(joint, Joint):
            raise _not_storable(f"its joint is a {type(joint).__name__}, not a Joint")
        architecture = cls(
            predictor=PredictorConfig.of(model.predictor),
            joint=JointConfig(
                features=joint.features, activation=joint.activation, rank=joint.rank
            ),
            simple_joint=model.simple_joint is not None,
        )
        sizes = joint.encoder_features, joint.tokens
        rebuilt = nnx.eval_shape(lambda: architecture.build(nnx.Module(), *sizes, nnx.Rngs(0)))
        if difference := first_difference(model, rebuilt, ignored="encoder"):
            raise _not_storable(difference)
        if model.blank:
            raise _not_storable(f"its blank is {model.blank}, not 0")
        if _dtypes(rebuilt) != _dtypes(model):
            raise _not_storable("its predictor or joint has a dtype other than the default")
        return architecture


def _not_storable(difference: str) -> ValueError:
    return ValueError(
        f"A model file holds only what a config can build, and this transducer differs: "
        f"{difference}. Checkpoint it with Orbax instead."
    )


def _dtypes(model: Transducer) -> tuple:
    lstm = getattr(model.predictor, "lstm", None)
    arrays = nnx.state((model.predictor, model.joint), nnx.Not(nnx.RngState))
    weights = [leaf.dtype for leaf in jax.tree.leaves(arrays)]
    return weights, model.joint.dtype, lstm and lstm.options.dtype
