"""Features with their alignments, all checked against the network before training starts."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nnkit._core.errors import InputError, raise_problems
from nnkit._core.sizes import ceil_div
from nnkit.data import FeatureStore, cache_feature_table, read_alignments
from nnkit.data.cmvn import NO_CMVN, cmvn_of
from nnkit.data.stored import aligner_archives, read_originals
from nnkit.formats.recipe_files import MAX_SUBSAMPLING
from nnkit.graph import Network
from nnkit.tables import read_table
from nnkit.training.dataset import Dataset

logger = logging.getLogger(__name__)

IVECTOR_TABLES = "ivector.scp", "ivectors.scp", "ivector.ark", "ivectors.ark"


class Example(NamedTuple):
    """An utterance, with a label for each output frame. The i-vector may have no elements."""

    key: str
    labels: Int[np.ndarray, " outputs"]
    ivector: Float[np.ndarray, " dimension"]


@dataclass(frozen=True)
class AlignedCorpus(Dataset):
    """A data directory with alignments, or a part of one. Features are read as they are needed.

    Attributes:
        directory: Where it was read from.
        examples: Each utterance's `key`, `labels` (an id for each output frame) and `ivector`.
        features: Each utterance's matrix, `[frames, features]`, after any CMVN.
        from_aligner: Whether the ids are from the ali.*.gz files of Kaldi's aligners.
    """

    directory: Path
    examples: list[Example]
    features: FeatureStore
    from_aligner: bool = False

    def __str__(self) -> str:
        return f"{len(self.examples):,} utterances, {self.features.lengths.sum():,} frames"

    @property
    def keys(self) -> list[str]:
        return [each.key for each in self.examples]

    def _targets(self) -> Iterable[np.ndarray]:
        return (part for each in self.examples for part in (each.labels, each.ivector))

    @property
    def largest_id(self) -> int:
        """The largest id in any alignment."""
        return max(int(each.labels.max()) for each in self.examples)

    def relabelled(self, labels: Iterable[np.ndarray]) -> "AlignedCorpus":
        """Replaces the alignments.

        Args:
            labels: Each utterance's new ids, in the order of `examples`.

        Returns:
            A corpus with those labels and the same features.
        """
        pairs = zip(self.examples, labels, strict=True)
        return replace(self, examples=[each._replace(labels=new) for each, new in pairs])

    def label_step(self) -> int | None:
        """Finds the subsampling factor of the alignments.

        Returns:
            How many frames there are for each label, or None unless exactly one number fits every
            utterance.
        """
        labels = np.array([len(each.labels) for each in self.examples])
        steps = range(1, MAX_SUBSAMPLING + 1)
        fitting = [n for n in steps if (ceil_div(self.features.lengths, n) == labels).all()]
        return fitting[0] if len(fitting) == 1 else None

    def subsampled(self, step: int) -> "AlignedCorpus":
        """Brings the alignments to the frame rate of a network's output.

        Args:
            step: Input frames for each output frame.

        Returns:
            A corpus with a label for every `step`th frame.

        Raises:
            InputError: An alignment is neither at that rate nor at the features'.
        """
        pairs = [*zip(self.examples, self.features.lengths.tolist(), strict=True)]
        raise_problems(
            [
                f"{self.directory}: {key} has {frames} frames but {len(labels)} labels, and "
                f"model.subsampling is {step}."
                for (key, labels, _), frames in pairs
                if len(labels) not in (frames, ceil_div(frames, step))
            ]
        )
        return self.relabelled(
            each.labels[::step] if len(each.labels) == frames else each.labels
            for each, frames in pairs
        )

    def split(self, share: float) -> tuple["AlignedCorpus", "AlignedCorpus"]:
        """Holds out random utterances, which no seed changes so that runs can be compared.

        The perturbed copies of an utterance, which utt2uniq lists, stay together.

        Args:
            share: The part to hold out, between 0 and 1. At least one utterance is.

        Returns:
            The rest, and the part that is held out.

        Raises:
            InputError: There is only one utterance.
        """
        originals, numbers = read_originals(self.directory), dict[str, int]()
        groups = [
            numbers.setdefault(originals.get(each.key, each.key), len(numbers))
            for each in self.examples
        ]
        if len(numbers) < 2:
            raise InputError(f"{self.directory}: has one utterance, so none can be held out.")
        order = np.random.default_rng(0).permutation(len(numbers))
        is_held = np.isin(groups, order[: max(round(share * len(order)), 1)])
        rest, held = (
            replace(
                self, examples=[self.examples[i] for i in part], features=self.features.select(part)
            )
            for part in map(np.flatnonzero, (~is_held, is_held))
        )
        return rest, held


def load_corpus(directory: Path, network: Network, options: Mapping[str, Any]) -> AlignedCorpus:
    """Like Kaldi, it leaves out the utterances that the aligner failed on.

    The labels are still the ids that the alignments have, at their frame rate.

    Args:
        options: Of `cache_feature_table`.
    """
    signature, allow_commands = network.signature(), options["allow_commands"]
    listed, store = cache_feature_table(directory, cmvn_of(network.metadata) or NO_CMVN, **options)
    lengths = dict(zip(listed, store.lengths.tolist(), strict=True))
    alignments = read_alignments(directory, allow_commands=allow_commands)
    kept = [
        index for index, key in enumerate(listed) if len(alignments.get(key, ())) and lengths[key]
    ]
    keys = [listed[index] for index in kept]
    if not keys:
        raise InputError(f"{directory}: no utterance has both features and an alignment.")
    if unused := sorted(lengths.keys() - keys):
        logger.warning(
            f"{directory}: left out {len(unused)} utterances that have no alignment or no frames, "
            f"such as {unused[0]}."
        )
    width, expected = store.dimension, network.width(signature.input)
    if width != expected:
        raise InputError(
            f"{directory}: {keys[0]} has {width} features; the model takes {expected}."
        )
    ivectors = dict.fromkeys(keys, np.zeros(0, np.float32))
    if signature.ivector:
        ivectors = _read_ivectors(directory, keys, network.width(signature.ivector), allow_commands)

    examples = [Example(key, alignments[key], ivectors[key]) for key in keys]
    return AlignedCorpus(directory, examples, store.select(kept), bool(aligner_archives(directory)))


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
