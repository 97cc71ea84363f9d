"""The command that transcribes."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nnkit import data, formats
from nnkit.cli.app import AllowCommands, app, naming, report
from nnkit.ctc.search import MAX_BEAM
from nnkit.errors import InputError
from nnkit.files import open_atomically
from nnkit.scoring import word_errors
from nnkit.transducer import Hypothesis
from nnkit.transducer.recogniser import TransducerRecogniser


@app.command()
def decode(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    directory: Annotated[Path, typer.Option("--data", help="A Kaldi data directory.")],
    beam: Annotated[
        int | None, typer.Option(min=1, max=MAX_BEAM, help="Use beam search, not greedy.")
    ] = None,
    mbr: Annotated[
        bool, typer.Option("--mbr", help="Choose by expected word error. For a transducer.")
    ] = False,
    length_normalise: Annotated[
        bool, typer.Option("--length-normalise", help="Rank by score per token. For a transducer.")
    ] = False,
    nbest: Annotated[
        Path | None, typer.Option(help="Write a transducer's n-best lists here, as JSON lines.")
    ] = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Print "key words" lines, and the word error rate if there are transcripts."""
    if beam is None and (mbr or length_normalise):
        raise InputError("--mbr and --length-normalise choose from an n-best list; pass --beam.")
    recogniser = formats.load_recogniser(model)
    if (mbr or length_normalise or nbest) and not isinstance(recogniser, TransducerRecogniser):
        raise InputError(f"{model}: --mbr, --length-normalise and --nbest need a transducer.")
    utterances = data.read_data_directory(
        directory,
        stored_features=recogniser.features.kind == "table",
        allow_commands=allow_commands,
    )
    features = data.load_features(utterances, recogniser.features, allow_commands=allow_commands)
    lists = []
    with naming(model):
        if isinstance(recogniser, TransducerRecogniser):
            lists = recogniser.search(features, beam, length_normalise=length_normalise)
            hypotheses = [recogniser.choose(entries, mbr) for entries in lists]
        else:
            hypotheses = recogniser.transcribe(features, beam)
    scored = []
    for utterance, words in zip(utterances, hypotheses, strict=True):
        print(utterance.key, *words)
        if utterance.words is not None:
            scored.append((recogniser.vocabulary.words(utterance.words), words))
    sys.stdout.flush()
    if nbest and isinstance(recogniser, TransducerRecogniser):
        with open_atomically(nbest) as file:
            for utterance, entries in zip(utterances, lists, strict=True):
                file.write(_nbest_line(recogniser, utterance.key, entries).encode())
    if any(reference for reference, _ in scored):
        unscored = len(utterances) - len(scored)
        note = f" ({unscored} without a transcript not scored)" if unscored else ""
        report(f"{word_errors(*zip(*scored, strict=True))}{note}")


def _nbest_line(recogniser: TransducerRecogniser, key: str, entries: Sequence[Hypothesis]) -> str:
    vocabulary = recogniser.vocabulary
    hypotheses = [
        {
            "words": vocabulary.decode(each.tokens),
            "score": each.score,
            "posterior": each.posterior,
            "tokens": [vocabulary.tokens[token - 1] for token in each.tokens],
            "seconds": [round(frame * recogniser.step_seconds, 4) for frame in each.frames],
        }
        for each in entries
    ]
    return json.dumps({"key": key, "hypotheses": hypotheses}, ensure_ascii=False) + "\n"
