"""The model file of a CTC recogniser: architecture, features, tokens and weights."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnkit.ctc import CTCModel, ModelConfig, Recogniser
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.errors import InputError, raise_problems
from nnkit.formats.container import (
    CTC,
    Container,
    check_tensors,
    read_container,
    write_container,
)
from nnkit.formats.network_file import network_from, save_network
from nnkit.modules import modules_of_type
from nnkit.settings import Settings


class _Description(Settings):
    features: FeatureConfig
    vocabulary: Vocabulary
    model: ModelConfig


def save_recogniser(recogniser: Recogniser, path: str | Path) -> None:
    """Writes the file atomically. Every setting is stored, so later defaults cannot change it."""
    model = recogniser.model
    if not isinstance(model, CTCModel):
        save_network(recogniser.as_network(), Path(path))
        return
    description = _Description(
        features=recogniser.features, vocabulary=recogniser.vocabulary, model=model.config
    )
    tensors = {name: each.get_value() for name, each in _variables(model).items()}
    write_container(Path(path), CTC, description.model_dump(mode="json"), tensors)


def load_recogniser(path: str | Path) -> Recogniser:
    """Reads a model file, in inference mode.

    Raises:
        InputError: The file is missing, damaged, not a recogniser or from a newer nnkit.
    """
    container = read_container(Path(path))
    if container.kind == CTC:
        return recogniser_from(container)
    network = network_from(container, {})
    try:
        return Recogniser.from_network(network)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def recogniser_from(container: Container) -> Recogniser:
    path, _, header, tensors = container
    description = _Description.parse(header, path)
    sizes = description.features.dimension, description.vocabulary.size
    # Abstract, so that nothing is drawn or allocated on the word of a header alone.
    model = nnx.eval_shape(lambda: CTCModel(description.model, *sizes, rngs=nnx.Rngs(0)))
    variables = _variables(model)
    check_tensors(container, {name: each.shape for name, each in variables.items()})
    spoilt = [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]
    raise_problems([f"{path}: tensor {n!r} has values that are NaN or infinite." for n in spoilt])
    for name, variable in variables.items():
        variable.set_value(jnp.asarray(tensors[name], variable.dtype))
    if model.lstm.rngs is not None:
        model.lstm.rngs = nnx.Rngs(0).dropout.fork()
    model.eval()
    return Recogniser(description.features, description.vocabulary, model)


def _variables(model: nnx.Module) -> dict[str, Any]:
    found = modules_of_type(model, nnx.Variable)
    return {name: each for name, each in found.items() if not isinstance(each, nnx.RngState)}
