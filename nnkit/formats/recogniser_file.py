"""The model file of a CTC recogniser: architecture, features, tokens and weights."""

from pathlib import Path

from flax import nnx

from nnkit.ctc import CTCModel, ModelConfig, Recogniser
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.formats.container import fill, read_container, write_container
from nnkit.settings import Settings

KIND = "ctc"


class _Description(Settings):
    features: FeatureConfig
    vocabulary: Vocabulary
    model: ModelConfig


def save_recogniser(recogniser: Recogniser, path: str | Path) -> None:
    """Writes the file atomically. Every setting is stored, so later defaults cannot change it."""
    description = _Description(
        features=recogniser.features,
        vocabulary=recogniser.vocabulary,
        model=recogniser.model.config,
    )
    write_container(Path(path), KIND, description.model_dump(mode="json"), recogniser.model)


def load_recogniser(path: str | Path) -> Recogniser:
    """Reads a model file, in inference mode.

    Raises:
        InputError: The file is missing, damaged, not a recogniser or from a newer nnkit.
    """
    path = Path(path)
    header, tensors = read_container(path, KIND)
    description = _Description.parse(header, path)
    sizes = description.features.dimension, description.vocabulary.size
    # Abstract, so that nothing is drawn or allocated on the word of a header alone.
    model = nnx.eval_shape(lambda: CTCModel(description.model, *sizes, rngs=nnx.Rngs(0)))
    fill(model, tensors, path)
    if model.lstm.rngs is not None:
        model.lstm.rngs = nnx.Rngs(0).dropout.fork()
    model.eval()
    return Recogniser(description.features, description.vocabulary, model)
