"""Saving and loading a recogniser. A CTC one is a network with its features and tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnkit._core.errors import InputError, errors_at
from nnkit._core.modules import modules_of_type
from nnkit._core.settings import Settings
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.formats.file_kinds import KALDI_MODEL, refuse_other_kinds
from nnkit.formats.native.container import CTC, TRANSDUCER, Container, read_container
from nnkit.formats.native.network_file import network_from, save_network
from nnkit.formats.native.transducer_file import save_transducer, transducer_from
from nnkit.formats.native.weights import check_finite, fill_weights
from nnkit.layers import Fixed
from nnkit.recognition import CTCModel, ModelConfig, Recogniser
from nnkit.recognition.encoder import encoder_network, new_lstm, set_normalisation
from nnkit.transducer import Transducer


class _Description(Settings):
    features: FeatureConfig
    vocabulary: Vocabulary
    model: ModelConfig


def save_recogniser(recogniser: Recogniser, path: str | Path) -> None:
    """Writes a recogniser's model file, atomically.

    Every setting is stored, so later defaults cannot change the model. A network's components of
    your own keep their weights, but not their code: pass them to `load_recogniser` as `custom`.

    Args:
        recogniser: The model, with its features and tokens.
        path: The file to write.

    Raises:
        ValueError: Names a part of the model that a file cannot hold. Nothing is written.
    """
    if not isinstance(recogniser, Recogniser):
        raise ValueError(
            f"recogniser is a {type(recogniser).__name__}, expected a Recogniser, which has "
            "features and tokens too. nnkit.save saves a Network."
        )
    if isinstance(recogniser.model, Transducer):
        save_transducer(recogniser, Path(path))
        return
    network = recogniser.as_network()
    weights = modules_of_type(network.components, nnx.Param | Fixed)
    # A bias of minus infinity only rules a token out.
    check_finite({name: np.maximum(np.asarray(each[...]), 0) for name, each in weights.items()})
    save_network(network, Path(path))


def load_recogniser(path: str | Path, *, custom: Mapping[str, Any] | None = None) -> Recogniser:
    """Reads the model file of a CTC or transducer recogniser. No code in the file is run.

    Args:
        path: The file, as training or `save_recogniser` wrote it.
        custom: A function or module for each component of a user's own, as in `nnkit.load`.

    Returns:
        The recogniser, with its model in inference mode.

    Raises:
        InputError: The file is missing, damaged, not a recogniser or from a newer nnkit.
    """
    if refuse_other_kinds(Path(path)) == KALDI_MODEL:
        raise InputError(
            f"{path}: is a Kaldi model, which gives scores and has no features or tokens to "
            "transcribe with. `nnkit compute` writes its scores, for Kaldi's decoders."
        )
    container = read_container(Path(path))
    if container.kind == CTC:
        return recogniser_from(container)
    if container.kind == TRANSDUCER:
        return transducer_from(container, custom or {})
    network = network_from(container, custom or {})
    with errors_at(path):
        return Recogniser.from_network(network)


def recogniser_from(container: Container) -> Recogniser:
    """Migrates a file of the `ctc` kind, which holds the built-in model's config and weights."""
    stored = _Description.parse(container.description, container.path)
    width, tokens = stored.features.dimension, stored.vocabulary.size

    def stored_parts() -> dict[str, Any]:
        lstm = new_lstm(stored.model, width, rngs := nnx.Rngs(0))
        parts = {name: nnx.Variable(jnp.zeros(width)) for name in ("feature_mean", "feature_scale")}
        return parts | {"lstm": lstm, "output": nnx.Linear(lstm.out_features, tokens, rngs=rngs)}

    # Abstract, so that nothing is drawn or allocated on the word of a header alone.
    fill_weights(parts := nnx.eval_shape(stored_parts), container)
    network = encoder_network(parts["lstm"], stored.model.stack_frames, parts["output"])
    set_normalisation(network, parts["feature_mean"][...], parts["feature_scale"][...])
    network.eval()
    return Recogniser(stored.features, stored.vocabulary, CTCModel(network, width, tokens))
