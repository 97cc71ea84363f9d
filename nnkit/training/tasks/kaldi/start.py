"""The network that a Kaldi task starts from, with what its folder and the config say of it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from nnkit import formats, layers
from nnkit._core.budget import check_values
from nnkit._core.errors import InputError, errors_at
from nnkit.data import CmvnConfig
from nnkit.data.cmvn import NO_CMVN
from nnkit.formats import nnet1, recipe_files
from nnkit.formats.file_kinds import is_container
from nnkit.graph import Network
from nnkit.graph.topology import listed
from nnkit.layers.affine import starting_at_zero
from nnkit.layers.arguments import construct
from nnkit.training.dataset import Dataset
from nnkit.training.tasks.kaldi.config import KaldiConfig
from nnkit.training.tasks.kaldi.output_layer import final_softmax, output_layer


def read_network(config: KaldiConfig, initial: str | Path | None) -> Network:
    """Reads the model file `initial`, or else draws the config's definition anew."""
    settings = config.model
    if initial is not None:
        network = _checked(formats.load(initial))
        if not is_container(Path(initial)):
            network = _with_files_beside(network, config, Path(initial))
        # A chain model's raw file has no place to say that it has no priors.
        kaldi = network.kaldi
        if kaldi.format == "nnet3" and kaldi.priors is None and not final_softmax(network):
            network = with_kaldi(network, priors=[])
    elif settings.definition is not None:
        network = _checked(formats.read_definition(settings.definition, config.seed))
    else:
        raise InputError("No model: set model.definition or model.init, or pass --init.")
    if settings.feature_transform:
        network = nnet1.with_transform(network, formats.load(settings.feature_transform))
    if "cmvn" in config.data.model_fields_set:
        network = _with_cmvn(network, config.data.cmvn)
    network.subsampling = settings.subsampling or network.subsampling
    return network


def fitted_to_data(
    network: Network,
    config: KaldiConfig,
    initial: str | Path | None,
    pdfs: int,
    corpus: Dataset,
    batches: Iterable[tuple[Any, Any]],
    outputs: Sequence[str] | None = None,
) -> Network:
    """Gives the network any new output layer, and the statistics that it takes from the data.

    `batches` are of inputs and lengths, and are read only if a precomputed node lacks its value.
    `outputs` are those that score the pdfs, and so are replaced; by default the main one.
    """
    try:
        for output in network.signature(outputs).outputs if config.model.replace_output else ():
            network = _with_new_output(network, output, pdfs)
        if config.model.normalise and initial is None:
            network = _normalising(network, corpus)
        return network.precompute(batches, again=False)
    except ValueError as error:
        raise InputError(f"{initial or config.model.definition}: {error}") from error


def with_kaldi(network: Network, **values: Any) -> Network:
    """A copy with these fields of `network.kaldi` changed."""
    return network.with_metadata(**replace(network.kaldi, **values).into(network.metadata))


def _checked(network: Network) -> Network:
    """A run is too long to spend on a guess at which output is meant."""
    outputs = network.tagged("output")
    if len(outputs) != 1 and "output" not in outputs:
        raise InputError(
            f"The model's outputs are [{listed(outputs)}], expected one, or one named 'output'."
        )
    with errors_at("The model"):
        network.signature()
    return network


def _with_files_beside(network: Network, config: KaldiConfig, path: Path) -> Network:
    transform = path.with_name(recipe_files.TRANSFORM_FILE)
    if transform.exists() and "feature_transform" not in config.model.model_fields_set:
        raise InputError(
            f"{transform}: Kaldi's scripts put it in front of this folder's models. Name it as "
            "model.feature_transform; or, if the model or the features have it, set that to none."
        )
    if "cmvn" not in config.data.model_fields_set:
        try:
            network = _with_cmvn(network, recipe_files.cmvn_beside(path) or NO_CMVN)
        except InputError as error:
            raise InputError(f"{error} Set data.cmvn to say how to normalise.") from error
    network.subsampling = recipe_files.subsampling_beside(path) or 1
    return network if config.model.replace_output else _with_priors_beside(network, path)


def _with_priors_beside(network: Network, model: Path) -> Network:
    """An nnet1 or a raw model gives posteriors, but its file has no place for their priors."""
    if network.kaldi.priors is not None or final_softmax(network) is None:
        return network
    counts = recipe_files.counts_beside(model)
    # Counts of another length are those of another model in the folder.
    if counts is None or len(counts) != network.width(network.signature().output):
        return network
    # A count of zero rules a pdf out, and the nearest to that is a large prior.
    counts = np.where(counts > 0, counts, counts.max())
    return with_kaldi(network, priors=counts / counts.sum())


def _with_cmvn(network: Network, cmvn: CmvnConfig) -> Network:
    metadata = {key: value for key, value in network.metadata.items() if key != "cmvn"}
    metadata |= {"cmvn": cmvn.model_dump()} if cmvn.means else {}
    if metadata == network.metadata:
        return network
    return network.finished(network.draft(), metadata=metadata)


def _with_new_output(network: Network, output: str, pdfs: int) -> Network:
    """The layer starts at zero, as in Kaldi's recipes, and keeps its training settings."""
    draft, name = network.draft(), output_layer(network, output)
    old = network.components[name]
    check_values(old.in_features * pdfs)
    update = replace(old.update, learning_rate_factor=old.update.learning_rate_factor or 1.0)
    arguments = (
        old.constructor_arguments()
        | starting_at_zero(old.has_bias)
        | {"out_features": pdfs, "update": update}
    )
    draft.components[name] = construct(type(old), arguments, nnx.Rngs(0))
    if (softmax := final_softmax(network, output)) and softmax.component:
        draft.components[softmax.component] = type(network.layer(softmax.name))(pdfs)
    network, kaldi = network.finished(draft), network.kaldi
    if pdfs != old.out_features and kaldi.transition_model is not None:
        network = with_kaldi(network, transition_model=None)
    # They were the old layer's. An empty list says that the decoder expects none.
    return with_kaldi(network, priors=None) if kaldi.priors else network


def _normalising(network: Network, corpus: Dataset) -> Network:
    """With fixed layers, rather than precomputed nodes, since both of Kaldi's formats have them."""
    seen = corpus.statistics
    shift, scale = layers.FixedBias(-seen.mean), layers.FixedScale(seen.inverse_deviation)
    centred = network.insert(network.signature().input, "normalise.shift", shift)
    return centred.insert("normalise.shift", "normalise.scale", scale)
