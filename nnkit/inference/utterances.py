"""The input of inference: utterances' features and i-vectors, from memory or from tables."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from nnkit import tables
from nnkit.tables.specifiers import parse_specifier

Frames = Float[np.ndarray, "frames features"]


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
    """Utterances that know their tables, so that their CMVN statistics can be found too.

    Attributes:
        directory: The data directory, if the features are its feats.scp.
        open_lookup: Opens another table, for as long as the utterances are open.
    """

    utterances: Iterator[Utterance]
    directory: Path | None
    speakers: tables.Lookup | None
    open_lookup: Callable[[str, tables.Kind], tables.Lookup]
    allow_commands: bool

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
    """
    with ExitStack() as stack:

        def lookup(name: str, kind: tables.Kind) -> tables.Lookup:
            table = tables.open_lookup(name, kind, allow_commands=allow_commands)
            return stack.enter_context(table)

        online, period = ivector_period is not None, 1 if ivector_period is None else ivector_period
        vectors = lookup(ivectors, "matrix" if online else "vector") if ivectors else None
        speakers = lookup(utt2spk, "token") if utt2spk else None

        def ivectors_of(key: str) -> Any:
            return vectors and vectors[speakers[key] if speakers and not online else key]

        utterances = (
            Utterance(key, frames, ivectors_of(key), period)
            for key, frames in tables.read_table(rspecifier, allow_commands=allow_commands)
        )
        script = Path(parse_specifier(rspecifier).script or "")
        directory = script.parent if script.name == "feats.scp" else None
        yield TableUtterances(utterances, directory, speakers, lookup, allow_commands)
