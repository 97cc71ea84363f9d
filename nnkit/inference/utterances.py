"""The input of inference: utterances' features and i-vectors, from memory or from tables."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nnkit import tables
from nnkit._core.errors import InputError
from nnkit.data import CmvnConfig
from nnkit.data.cmvn import CmvnTable
from nnkit.data.stored import read_cmvn
from nnkit.tables.specifiers import parse_specifier

Frames = Float[np.ndarray, "frames features"]
_CMVN_ADVICE = (
    "The model was trained on features normalised with CMVN. Pass --cmvn=DIRECTORY for their data "
    "directory, --cmvn=scp:cmvn.scp with --utt2spk=ark:utt2spk, or --cmvn=applied if they are "
    "normalised already."
)


class Utterance(NamedTuple):
    """An utterance's features in memory, with its i-vectors if the network takes them.

    It is what a network is run on. `nnkit.data.Utterance` is another thing: an entry of a data
    directory, which says where the audio is and holds no features.

    Attributes:
        key: Its name, in the results and in errors.
        frames: Its features, `[frames, features]`.
        ivectors: One vector for the whole utterance, or a matrix of online i-vectors.
        ivector_period: The number of frames that each row of that matrix stands for.
    """

    key: str
    frames: Frames
    ivectors: np.ndarray | None = None
    ivector_period: int = 1


Utterances = Iterable[Utterance | tuple[str, Frames]]


@dataclass
class TableUtterances:
    """Utterances that know their tables, and so can find the statistics that `cmvn` names."""

    utterances: Iterator[Utterance]
    find_cmvn: Callable[[CmvnConfig, str | Path | None], CmvnTable]

    def __iter__(self) -> Iterator[Utterance]:
        return self.utterances


@contextmanager
def open_utterances(
    rspecifier: str,
    *,
    ivectors: str | None = None,
    ivector_period: int | None = None,
    utt2spk: str | None = None,
    allow_commands: bool = False,
) -> Iterator[Iterable[Utterance]]:
    """Opens a table of features, and looks up each utterance's i-vectors as it is read.

    Given these utterances, `compute` can also take CMVN statistics from a table, or find them
    beside a `feats.scp`.

    Args:
        rspecifier: The features, such as `scp:data/test/feats.scp`.
        ivectors: A table with a vector for each utterance, or for each speaker if there is an
            `utt2spk`. With `ivector_period`, it has a matrix for each utterance instead.
        ivector_period: The number of frames for each row of online i-vectors.
        utt2spk: A table of each utterance's speaker, such as `ark:data/test/utt2spk`.
        allow_commands: Whether these tables, and those of the statistics, may be shell commands.

    Yields:
        The utterances, in the order of the features. They can be iterated over once, inside the
        `with` block.

    Raises:
        InputError: A table cannot be read, or lacks an utterance's i-vector or speaker.
        ValueError: The utterances are read after the block has ended.
    """
    with ExitStack() as stack:

        def lookup(name: str, kind: tables.Kind) -> tables.Lookup:
            table = tables.open_lookup(name, kind, allow_commands=allow_commands)
            return stack.enter_context(table)

        online, period = ivector_period is not None, 1 if ivector_period is None else ivector_period
        vectors = lookup(ivectors, "matrix" if online else "vector") if ivectors else None
        speakers = lookup(utt2spk, "token") if utt2spk else None
        features = tables.read_table(rspecifier, allow_commands=allow_commands)
        stack.enter_context(closing(features))

        def utterances() -> Iterator[Utterance]:
            for key, frames in features:
                found = vectors and vectors[speakers[key] if speakers and not online else key]
                yield Utterance(key, frames, found, period)
            # A closed table would otherwise look like one that has ended.
            if closed:
                raise ValueError(
                    f"{rspecifier} is closed. Take the results inside the `with` block of "
                    "open_utterances, since they are computed as they are asked for."
                )

        def find_cmvn(config: CmvnConfig, cmvn: str | Path | None) -> CmvnTable:
            if isinstance(cmvn, str) and not Path(cmvn).is_dir():
                statistics = lookup(cmvn, "matrix")
                return CmvnTable(config, statistics, cmvn, speakers, utt2spk or "--utt2spk")
            if cmvn is not None:
                return read_cmvn(Path(cmvn), config, allow_commands)
            if (script := Path(parse_specifier(rspecifier).script or "")).name != "feats.scp":
                raise ValueError(_CMVN_ADVICE)
            try:
                return read_cmvn(script.parent, config, allow_commands)
            except InputError as error:
                raise ValueError(f"{_CMVN_ADVICE}\n{error}") from error

        closed = False
        try:
            yield TableUtterances(utterances(), find_cmvn)
        finally:
            closed = True
