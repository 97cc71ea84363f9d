"""How often each pdf occurs, which a decoder divides the posteriors by.

Cross-entropy teaches a model the posteriors of its training data. A model that already gives a
decoder likelihoods, by its own priors or with none, would have to learn the new data's priors
first, and until then every rare pdf would score far too well. So the loss adds the difference of
the log priors to the outputs, and the likelihoods start as they were.
"""

from pathlib import Path

import numpy as np
from flax import nnx
from jaxtyping import Float

from nnkit._core.errors import InputError
from nnkit.graph import Network
from nnkit.tables import open_output
from nnkit.training.tasks.hybrid.corpus import AlignedCorpus
from nnkit.training.tasks.kaldi.output_layer import final_softmax, output_layer
from nnkit.training.tasks.kaldi.start import with_kaldi

# As in Kaldi's analyze-counts, so that a pdf that was never seen has a finite log prior.
ADDED_COUNT = 0.5

ByPdf = Float[np.ndarray, " pdfs"]


def prior_offsets(network: Network, corpus: AlignedCorpus) -> ByPdf:
    """What turns the network's outputs into logits under the priors of `corpus`."""
    counts = _counts(network, corpus)
    own = _own_priors(network, len(counts))
    offsets = np.zeros(len(counts)) if own is None else np.log(counts / counts.sum() / own)
    return offsets.astype(np.float32)


def with_priors(trained: Network, corpus: AlignedCorpus) -> Network:
    """With the priors of `corpus`, unless it has to have none, or has no bias to suit them."""
    counts = _counts(trained, corpus)
    if trained.kaldi.priors and (bias := _output_bias(trained)) is not None:
        bias.set_value((bias[...] + prior_offsets(trained, corpus)).astype(bias.dtype))
    elif _own_priors(trained, len(counts)) is not None:
        return trained
    return with_kaldi(trained, priors=counts / counts.sum())


def write_counts(network: Network, corpus: AlignedCorpus, path: Path) -> None:
    """Writes the text vector that nnet-forward takes as `--class-frame-counts`.

    Args:
        network: A trained network. If it is a chain model, all the counts are equal.
        corpus: What it was trained on.
        path: The file to write.
    """
    counts = _counts(network, corpus)
    own = _own_priors(network, len(counts))
    if own is not None and not np.allclose(own * counts.sum(), counts):
        counts = own * counts.sum()
    with open_output(path, binary=False) as writer:
        writer.vector(counts, double=True)


def _output_bias(network: Network) -> nnx.Param | None:
    try:
        return network.components[output_layer(network)].bias
    except InputError:
        return None


def _own_priors(network: Network, pdfs: int) -> ByPdf | None:
    stored = network.kaldi.priors
    # A decoder takes such outputs as they are, as it does a chain model's.
    if stored == [] and final_softmax(network) is None:
        return np.full(pdfs, 1 / pdfs)
    if not stored:
        return None
    if len(stored) != pdfs or not min(stored) > 0:
        raise InputError(
            f"The model has {len(stored)} priors, the least being {min(stored):g}, expected a "
            f"positive one for each of its {pdfs} outputs. Set model.replace_output."
        )
    return np.array(stored) / sum(stored)


def _counts(network: Network, corpus: AlignedCorpus) -> ByPdf:
    counts = np.full(network.width(network.signature().output), ADDED_COUNT)
    for example in corpus.examples:
        np.add.at(counts, example.labels, 1)
    return counts
