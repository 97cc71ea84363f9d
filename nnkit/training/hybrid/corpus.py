"""Features with their alignments, all checked against the network before training starts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nnkit.data import CmvnConfig, FeatureStore, cache_feature_table, read_alignments
from nnkit.errors import InputError, raise_problems
from nnkit.graph import Network
from nnkit.tables import read_table
from nnkit.training.hybrid.ports import Ports
from nnkit.training.sampling import fingerprint_of

logger = logging.getLogger(__name__)

IVECTOR_TABLES = "ivector.scp", "ivectors.scp", "ivector.ark", "ivectors.ark"


class Example(NamedTuple):
    """An utterance, with a label for each output frame. The i-vector may have no elements."""

    key: str
    labels: Int[np.ndarray, " outputs"]
    ivector: Float[np.ndarray, " dimension"]


@dataclass(frozen=True)
class AlignedCorpus:
    """A data directory, or a part of one. Each example's features are read as they are needed."""

    directory: Path
    examples: list[Example]
    features: FeatureStore

    def __str__(self) -> str:
        return f"{len(self.examples):,} utterances, {self.features.lengths.sum():,} frames"

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.features, (part for each in self.examples for part in each[1:]))

    @property
    def largest_id(self) -> int:
        return max(int(each.labels.max()) for each in self.examples)

    def check_ids(self, pdfs: int) -> None:
        raise_problems(
            [
                f"{self.directory}: {each.key} has pdf id {each.labels.max()}, expected 0 to "
                f"{pdfs - 1}. Kaldi's ali-to-pdf converts transition ids."
                for each in self.examples
                if each.labels.max() >= pdfs
            ]
        )

    def split(self, share: float) -> tuple["AlignedCorpus", "AlignedCorpus"]:
        """The rest, and a random `share`, which no seed changes so that runs can be compared."""
        if len(self.examples) < 2:
            raise InputError(f"{self.directory}: has one utterance, so none can be held out.")
        order = np.random.default_rng(0).permutation(len(self.examples))
        held, rest = (
            AlignedCorpus(
                self.directory, [self.examples[i] for i in part], self.features.select(part)
            )
            for part in map(np.sort, np.split(order, [max(round(share * len(order)), 1)]))
        )
        return rest, held


def load_corpus(
    directory: Path, network: Network, cmvn: CmvnConfig, options: Mapping[str, Any]
) -> AlignedCorpus:
    """Like Kaldi, it leaves out the utterances that the aligner failed on.

    Args:
        options: Of `cache_feature_table`.
    """
    ports, step = Ports.of(network), network.subsampling
    allow_commands = options["allow_commands"]
    listed, store = cache_feature_table(directory, cmvn, **options)
    lengths = dict(zip(listed, store.lengths.tolist(), strict=True))
    alignments = read_alignments(directory, allow_commands=allow_commands)
    kept = [index for index, key in enumerate(listed) if key in alignments and lengths[key]]
    keys = [listed[index] for index in kept]
    if not keys:
        raise InputError(f"{directory}: no utterance has both features and an alignment.")
    if unused := sorted(lengths.keys() - keys):
        logger.warning(
            f"{directory}: left out {len(unused)} utterances that have no alignment or no frames, "
            f"such as {unused[0]}."
        )
    width, expected = store.dimension, network.width(ports.features)
    if width != expected:
        raise InputError(
            f"{directory}: {keys[0]} has {width} features; the model takes {expected}."
        )
    ivectors = dict.fromkeys(keys, np.zeros(0, np.float32))
    if ports.ivector:
        ivectors = _read_ivectors(directory, keys, network.width(ports.ivector), allow_commands)

    examples, problems = [], []
    for key in keys:
        frames, labels = lengths[key], alignments[key]
        if len(labels) == frames:
            labels = labels[::step]
        elif len(labels) != len(range(0, frames, step)):
            problems.append(f"{directory}: {key} has {frames} frames but {len(labels)} labels.")
        examples.append(Example(key, labels, ivectors[key]))
    raise_problems(problems)
    return AlignedCorpus(directory, examples, store.select(kept))


def _read_ivectors(
    directory: Path, keys: list[str], dimension: int, allow_commands: bool
) -> dict[str, np.ndarray]:
    path = next((directory / name for name in IVECTOR_TABLES if (directory / name).exists()), None)
    if path is None:
        raise InputError(
            f"{directory}: the model takes i-vectors, but there is none of "
            f"{', '.join(IVECTOR_TABLES)}."
        )
    specifier, search = f"{path.suffix[1:]}:{path}", [*path.absolute().parents]
    table = dict(read_table(specifier, "vector", allow_commands=allow_commands, search=search))
    raise_problems(
        [
            f"{path}: {key} needs an i-vector of {dimension} finite values."
            for key in keys
            if key not in table or len(table[key]) != dimension or not np.isfinite(table[key]).all()
        ]
    )
    return {key: table[key].astype(np.float32) for key in keys}
