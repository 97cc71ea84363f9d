"""The model file of a CTC recogniser: architecture, features, tokens and weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from nnkit._core.errors import InputError
from nnkit._core.settings import Settings
from nnkit.ctc import CTCModel, ModelConfig, Recogniser
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.formats.container import (
    CTC,
    TRANSDUCER,
    Container,
    read_container,
    write_container,
)
from nnkit.formats.file_kinds import KALDI_MODEL, kind_of, refuse_other_kinds
from nnkit.formats.network_file import network_from, save_network
from nnkit.formats.transducer_file import save_transducer, transducer_from
from nnkit.formats.weights import check_finite, fill_weights, weights_of
from nnkit.transducer.recogniser import TransducerRecogniser


class _Description(Settings):
    features: FeatureConfig
    vocabulary: Vocabulary
    model: ModelConfig


def save_recogniser(recogniser: Recogniser | TransducerRecogniser, path: str | Path) -> None:
    """Writes the file atomically. Every setting is stored, so later defaults cannot change it.

    A network's components of your own keep their weights, but not their code: pass them to
    `load_recogniser` as `custom`.

    Raises:
        ValueError: Names a part of the model that a file cannot hold. Nothing is written.
    """
    if not isinstance(recogniser, Recogniser | TransducerRecogniser):
        raise ValueError(
            f"recogniser is a {type(recogniser).__name__}, expected a Recogniser or a "
            "TransducerRecogniser, which has features and tokens too. nnkit.save saves a Network."
        )
    if isinstance(recogniser, TransducerRecogniser):
        save_transducer(recogniser, Path(path))
        return
    model = recogniser.model
    if not isinstance(model, CTCModel):
        save_network(recogniser.as_network(), Path(path))
        return
    recogniser.check_standard()
    check_finite(tensors := weights_of(model))
    description = _Description(
        features=recogniser.features, vocabulary=recogniser.vocabulary, model=model.config
    )
    write_container(Path(path), CTC, description.model_dump(mode="json"), tensors)


def load_recogniser(
    path: str | Path, *, custom: Mapping[str, Any] | None = None
) -> Recogniser | TransducerRecogniser:
    """Reads a model file, in inference mode.

    Args:
        custom: A function or module for each component of a user's own, as in `nnkit.load`.

    Raises:
        InputError: The file is missing, damaged, not a recogniser or from a newer nnkit.
    """
    if kind_of(Path(path)) == KALDI_MODEL:
        raise InputError(
            f"{path}: is a Kaldi model, which gives scores and has no features or tokens to "
            "transcribe with. `nnkit compute` writes its scores, for Kaldi's decoders."
        )
    refuse_other_kinds(Path(path))
    container = read_container(Path(path))
    if container.kind == CTC:
        return recogniser_from(container)
    if container.kind == TRANSDUCER:
        return transducer_from(container, custom or {})
    network = network_from(container, custom or {})
    try:
        return Recogniser.from_network(network)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def recogniser_from(container: Container) -> Recogniser:
    path, _, header, _ = container
    description = _Description.parse(header, path)
    sizes = description.features.dimension, description.vocabulary.size
    # Abstract, so that nothing is drawn or allocated on the word of a header alone.
    model = nnx.eval_shape(lambda: CTCModel(description.model, *sizes, rngs=nnx.Rngs(0)))
    fill_weights(model, container)
    model.eval()
    return Recogniser(description.features, description.vocabulary, model)
