"""The model file of a transducer: its encoder as a network, and the rest by their settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
from flax import nnx

from nnkit._core.errors import errors_at
from nnkit._core.settings import Settings
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.formats.native.container import NETWORK, TRANSDUCER, Container, write_container
from nnkit.formats.native.network_file import network_from, stored_form
from nnkit.formats.native.weights import check_finite, fill_weights, weights_of
from nnkit.graph import Network
from nnkit.layers.structure import overrides
from nnkit.recognition import Recogniser
from nnkit.recognition.architecture import MAX_SYMBOLS_LIMIT, Architecture
from nnkit.recognition.encoder import encoder_width
from nnkit.transducer import Transducer

_ENCODER = "encoder/"


class _Description(Settings):
    features: FeatureConfig
    vocabulary: Vocabulary
    max_symbols: int = pydantic.Field(ge=1, le=MAX_SYMBOLS_LIMIT)
    architecture: Architecture
    encoder: dict[str, Any]


def save_transducer(recogniser: Recogniser, path: Path) -> None:
    model = recogniser.model
    if not isinstance(model.encoder, Network) or overrides(model.encoder, Network, "__call__"):
        raise ValueError(
            f"The encoder is a {type(model.encoder).__name__}, and a model file needs an "
            "nnkit.Network. Make it a node of one, or checkpoint the model with Orbax."
        )
    width = encoder_width(model.encoder, recogniser.features.dimension)
    if width != model.joint.encoder_features:
        raise ValueError(
            f"The encoder's output has width {width}, and the joint expects "
            f"{model.joint.encoder_features}."
        )
    encoder, tensors = stored_form(model.encoder)
    description = _Description(
        features=recogniser.features,
        vocabulary=recogniser.vocabulary,
        max_symbols=recogniser.max_symbols,
        architecture=Architecture.of(model),
        encoder={},
    )
    tensors = {_ENCODER + name: tensor for name, tensor in tensors.items()}
    header = description.model_dump(mode="json") | {"encoder": encoder}
    check_finite(rest := weights_of(_rest(model)))
    write_container(path, TRANSDUCER, header, tensors | rest)


def transducer_from(container: Container, custom: Mapping[str, Any] | None = None) -> Recogniser:
    """`custom` is for the encoder; see `network_from`."""
    path, _, header, tensors = container
    stored = _Description.parse(header, path)
    own = {n.removeprefix(_ENCODER): t for n, t in tensors.items() if n.startswith(_ENCODER)}
    encoder = network_from(Container(path, NETWORK, stored.encoder, own), custom)
    with errors_at(path):
        sizes = encoder_width(encoder, stored.features.dimension), stored.vocabulary.size
    # Abstract, so that nothing is drawn or allocated on the word of a header alone.
    model = nnx.eval_shape(lambda: stored.architecture.build(nnx.Module(), *sizes, nnx.Rngs(0)))
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith(_ENCODER)}
    fill_weights(_rest(model), container._replace(tensors=rest))
    model.encoder = encoder
    model.eval()
    return Recogniser(stored.features, stored.vocabulary, model, stored.max_symbols)


def _rest(model: Transducer) -> dict[str, Any]:
    return {"predictor": model.predictor, "joint": model.joint, "simple_joint": model.simple_joint}
