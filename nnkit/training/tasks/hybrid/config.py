"""The YAML config of hybrid training."""

from typing import ClassVar, Literal

from nnkit.training.tasks.kaldi.config import KaldiConfig, KaldiDataConfig


class HybridDataConfig(KaldiDataConfig):
    """Data directories with features and alignments.

    Attributes:
        alignments: Whether they hold pdf ids or transition ids, if their files do not show it.
    """

    alignments: Literal["pdfs", "transitions"] | None = None


class HybridConfig(KaldiConfig):
    """The settings of hybrid training, which fits a network to a pdf id for each frame.

    Attributes:
        task: Always `hybrid`.
        data: The data directories, their normalisation and their kind of alignments.
    """

    may_change: ClassVar[frozenset[str]] = KaldiConfig.may_change | {"data.alignments"}

    task: Literal["hybrid"] = "hybrid"
    data: HybridDataConfig = HybridDataConfig()  # pyright: ignore[reportIncompatibleVariableOverride]
