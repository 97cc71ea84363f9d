"""Reading a model, with the changes that nnet-forward's options make to it."""

import logging
from pathlib import Path

from nnkit._core.errors import errors_at
from nnkit.formats import nnet1
from nnkit.formats.models import read_model
from nnkit.graph import Network

logger = logging.getLogger(__name__)


def load_model(
    model: str | Path,
    *,
    feature_transform: str | Path | None = None,
    no_softmax: bool = False,
    output: str | None = None,
    allow_commands: bool = False,
) -> Network:
    """Reads an nnkit, nnet3 or nnet1 model, as `nnkit compute` does.

    Args:
        model: The model's file. For Kaldi's formats, a string may be anything that
            `tables.open_input` takes.
        feature_transform: Another model, such as nnet1's `final.feature_transform`, that is put
            in front of it.
        no_softmax: Leaves out a final softmax or log-softmax. If there is none, it logs a warning.
        output: The node whose softmax is left out; by default the main output.
        allow_commands: Whether either name may be a shell command.

    Returns:
        The network, in inference mode.

    Raises:
        InputError: A file cannot be read, the transform's width is not the model's, or the model
            has no node `output`.
    """
    network = read_model(model, {}, allow_commands=allow_commands)
    if feature_transform:
        transform = read_model(feature_transform, {}, allow_commands=allow_commands)
        network = nnet1.with_transform(network, transform)
    if not no_softmax:
        return network
    with errors_at(model):
        edited = nnet1.without_softmax(network, output)
    if edited is network:
        logger.warning(f"{model}: does not end in a softmax, so --no-softmax changes nothing.")
    return edited
