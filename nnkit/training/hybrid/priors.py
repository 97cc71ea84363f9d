"""How often each pdf occurs, which a decoder divides the posteriors by."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from nnkit.graph import Network
from nnkit.tables import open_output
from nnkit.training.hybrid.corpus import AlignedCorpus
from nnkit.training.hybrid.ports import Ports

# As in Kaldi's analyze-counts, so that a pdf that was never seen has a finite log prior.
ADDED_COUNT = 0.5


def with_priors(network: Network, corpus: AlignedCorpus) -> Network:
    counts = _counts(network, corpus)
    return with_kaldi_metadata(network, priors=counts / counts.sum())


def write_counts(network: Network, corpus: AlignedCorpus, path: Path) -> None:
    """Writes the text vector that nnet-forward takes as `--class-frame-counts`."""
    with open_output(path, binary=False) as writer:
        writer.vector(_counts(network, corpus), double=True)


def with_kaldi_metadata(network: Network, **values: Any) -> Network:
    return network.with_metadata(kaldi=network.metadata.get("kaldi", {}) | values)


def _counts(network: Network, corpus: AlignedCorpus) -> Float[np.ndarray, " pdfs"]:
    counts = np.full(network.width(Ports.of(network).output), ADDED_COUNT)
    for example in corpus.examples:
        np.add.at(counts, example.labels, 1)
    return counts
