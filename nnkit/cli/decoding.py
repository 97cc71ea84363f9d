"""The command that transcribes. Its imports are inside it, so that `nnkit --help` is quick."""

import io
import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnkit._core.errors import InputError, errors_at
from nnkit._core.files import open_atomically, writing
from nnkit._core.sizes import MAX_BEAM
from nnkit.cli.app import AllowCommands, app, report

if TYPE_CHECKING:
    from nnkit.data import Utterance, Vocabulary
    from nnkit.decoding import Transcript


@app.command()
def decode(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    audio: Annotated[
        list[Path] | None, typer.Argument(help="Audio files, instead of --data.")
    ] = None,
    directory: Annotated[
        Path | None, typer.Option("--data", help="A Kaldi data directory.")
    ] = None,
    beam: Annotated[
        int | None, typer.Option(min=1, max=MAX_BEAM, help="Use beam search, not greedy.")
    ] = None,
    mbr: Annotated[bool, typer.Option("--mbr", help="Choose by expected word error.")] = False,
    length_normalise: Annotated[
        bool, typer.Option("--length-normalise", help="Rank by score per token.")
    ] = False,
    nbest: Annotated[
        Path | None, typer.Option(help="Write the n-best lists here, as JSON lines.")
    ] = None,
    channel: Annotated[
        int | None, typer.Option(min=0, help="Take this channel of each recording; 0 is the left.")
    ] = None,
    resample: Annotated[
        bool, typer.Option("--resample", help="Convert audio to the model's sample rate.")
    ] = False,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Name each recording that is unusable, and go on.")
    ] = False,
    allow_commands: AllowCommands = False,
) -> None:
    """Print "key words" lines, and the word error rate if there are transcripts."""
    if bool(audio) == (directory is not None):
        raise InputError(
            "give either audio files or --data DIR" + (", not both." if audio else ".")
        )
    if audio and len(audio) == 1 and audio[0].is_dir():
        raise InputError(f"{audio[0]}: is a directory; pass a data directory with --data.")
    if beam is None and (mbr or length_normalise):
        raise InputError("--mbr and --length-normalise choose from an n-best list; pass --beam.")
    if nbest and nbest.is_file() and not _holds_lists(nbest):
        raise InputError(
            f"{nbest}: exists and holds no n-best lists; --nbest names a file to write."
        )

    from nnkit import data, decoding, formats

    recogniser = formats.load_recogniser(model)
    step_seconds = recogniser.step_seconds if nbest else 0.0
    recordings = audio or []
    if directory is not None:
        stored = recogniser.features.kind == "table"
        recordings = data.read_data_directory(
            directory, stored_features=stored, allow_commands=allow_commands
        )
    # The lines are a Kaldi table, and tables are UTF-8 in any locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    tally = _Tally(recogniser.vocabulary)
    with errors_at(model), open_atomically(nbest) if nbest else nullcontext() as lists:
        for transcript in decoding.decode(
            recogniser,
            recordings,
            beam,
            length_normalise=length_normalise,
            minimum_risk=mbr,
            channel=channel,
            resample=resample,
            allow_commands=allow_commands,
            on_error=tally.skip if skip_bad else None,
        ):
            utterance, words, _ = transcript
            print(utterance.key, *words, flush=True)
            if lists:
                with writing(nbest):
                    lists.write(_nbest_line(transcript, recogniser.vocabulary, step_seconds))
            tally.score(utterance, words)
        if tally.skipped == len(recordings):
            raise InputError("no recording could be decoded.")
    tally.report()


class _Tally:
    """The word errors so far. A skipped recording's words count as deleted."""

    def __init__(self, vocabulary: "Vocabulary"):
        from nnkit._core.scoring import WordErrors

        self.vocabulary, self.errors = vocabulary, WordErrors(0, 0, 0, 0)
        self.scored = self.unscored = self.skipped = 0

    def score(self, utterance: "Utterance", words: Sequence[str]) -> None:
        from nnkit._core.scoring import word_errors

        if utterance.words is None:
            self.unscored += 1
            return
        found = word_errors([self.vocabulary.words(utterance.words)], [words])
        self.errors = found._make(map(sum, zip(self.errors, found, strict=True)))
        self.scored += 1

    def skip(self, utterance: "Utterance", error: InputError) -> None:
        report(f"nnkit: skipped: {error}")
        self.skipped += 1
        self.score(utterance, ())

    def report(self) -> None:
        if self.skipped:
            effect = "; their words count as deleted" if self.scored else ""
            total = self.scored + self.unscored
            report(f"nnkit: skipped {self.skipped} of {total} recordings{effect}.")
        if self.scored:
            note = f" ({self.unscored} without a transcript not scored)" if self.unscored else ""
            report(f"{self.errors}{note}")


def _holds_lists(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6) in (b"", b'{"key"')


def _nbest_line(transcript: "Transcript", vocabulary: "Vocabulary", step_seconds: float) -> bytes:
    hypotheses = [
        {
            "words": vocabulary.decode(each.tokens),
            "score": each.score,
            "posterior": each.posterior,
            "tokens": [vocabulary.tokens[token - 1] for token in each.tokens],
            "seconds": [round(frame * step_seconds, 4) for frame in each.frames],
        }
        for each in transcript.hypotheses
    ]
    entry = {"key": transcript.utterance.key, "hypotheses": hypotheses}
    # A file's name may not be UTF-8; its stray bytes become JSON escapes.
    return (json.dumps(entry, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
