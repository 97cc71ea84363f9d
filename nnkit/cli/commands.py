"""The subcommands. Results go to stdout, and everything else to stderr."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from nnkit import __version__, data, formats, training
from nnkit.cli.progress import ProgressBar
from nnkit.ctc.search import MAX_BEAM
from nnkit.errors import InputError
from nnkit.formats.models import load_to_describe

MODEL_FILE = "model.safetensors"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def main(arguments: list[str] | None = None) -> None:
    logging.basicConfig(format="nnkit: %(message)s")
    try:
        app(arguments, prog_name="nnkit")
    except (InputError, OSError) as error:
        for line in str(error).splitlines():
            _report(f"nnkit: error: {line}")
        sys.exit(1)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nnkit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and run speech recognisers in JAX."""


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A YAML config.")],
    out: Annotated[Path, typer.Option(help=f"The directory to write {MODEL_FILE} to.")],
    train_data: Annotated[
        Path | None, typer.Option("--data", help="A Kaldi data directory to train on.")
    ] = None,
    valid: Annotated[Path | None, typer.Option(help="One to score after each epoch.")] = None,
    initial: Annotated[
        Path | None, typer.Option("--init", help="A model file to start from.")
    ] = None,
) -> None:
    """Train a recogniser with CTC: a new LSTM, or any network."""
    settings = training.read_config(config)
    train_data = train_data or settings.data.train
    if train_data is None:
        raise InputError(f"No training data: pass --data, or set data.train in {config}.")
    model_path = out / MODEL_FILE
    if model_path.exists():
        raise InputError(f"{model_path}: already exists; remove it, or choose another --out.")
    start = vocabulary = None
    if initial is not None:
        start = formats.load(initial)
        with _naming(initial):
            settings, vocabulary = training.config_for(settings, start)
    valid = valid or settings.data.valid
    corpus, validation = training.load_corpora(settings, train_data, valid, vocabulary)
    _make_writable_directory(out)
    _report(f"train: {corpus}" + ("" if validation is None else f"; valid: {validation}"))
    with ProgressBar(settings.training.epochs) as progress:
        recogniser = training.train(settings, corpus, validation, progress, start)
    formats.save_recogniser(recogniser, model_path)
    _report(f"wrote {model_path}")


@app.command()
def decode(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    directory: Annotated[Path, typer.Option("--data", help="A Kaldi data directory.")],
    beam: Annotated[
        int | None, typer.Option(min=1, max=MAX_BEAM, help="Use prefix search, not greedy.")
    ] = None,
) -> None:
    """Print "key words" lines, and the word error rate if there are transcripts."""
    recogniser = formats.load_recogniser(model)
    utterances = data.read_data_directory(directory)
    hypotheses = recogniser.transcribe(data.load_features(utterances, recogniser.features), beam)
    scored = []
    for utterance, words in zip(utterances, hypotheses, strict=True):
        print(utterance.key, *words)
        if utterance.words is not None:
            scored.append((utterance.words, words))
    sys.stdout.flush()
    if any(reference for reference, _ in scored):
        unscored = len(utterances) - len(scored)
        note = f" ({unscored} without a transcript not scored)" if unscored else ""
        _report(f"{training.word_errors(*zip(*scored, strict=True))}{note}")


@app.command()
def synthesise(
    directory: Annotated[Path, typer.Argument(help="A new directory.")],
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same corpus.")] = 0,
) -> None:
    """Write a small synthetic corpus, with train, dev and test data directories."""
    data.synthesise_corpus(directory, seed)
    _report(f"wrote a synthetic corpus to {directory}")


@app.command()
def init(
    config: Annotated[Path, typer.Argument(help="A network's YAML config.")],
    model: Annotated[Path, typer.Argument(help="A new model file.")],
    seed: Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="Of the weights.")] = None,
) -> None:
    """Build a network with random weights."""
    _check_new(model)
    network = formats.read_network_config(config, seed=seed)
    formats.save(network, model)
    _report(f"wrote {model}: {network.summary().caption}")


@app.command()
def info(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    nodes: Annotated[
        str | None, typer.Option(help="Dump the nodes that match; * stands for any text.")
    ] = None,
    values: Annotated[bool, typer.Option("--values", help="Dump every weight too.")] = False,
) -> None:
    """Print a model's nodes."""
    network = load_to_describe(model)
    with _naming(model):
        print(network.dump(nodes or "*", values=values) if nodes or values else network.summary())


@app.command()
def plot(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    out: Annotated[Path, typer.Argument(help="A picture: .svg, .png, .pdf or .dot.")],
) -> None:
    """Draw a model's graph."""
    load_to_describe(model).draw().save(out)


@app.command()
def factorise(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    out: Annotated[Path, typer.Argument(help="A new model file.")],
    nodes: Annotated[str, typer.Option(help="Those to split; * stands for any text.")] = "*",
    energy: Annotated[float | None, typer.Option(help="The share of each matrix to keep.")] = None,
    rank: Annotated[int | None, typer.Option(help="Or else the rank to keep.")] = None,
    align: Annotated[int, typer.Option(help="Round each rank up to a multiple of this.")] = 1,
) -> None:
    """Split weight matrices in two by SVD, and print what that saves."""
    _check_new(out)
    network = formats.load(model)
    with _naming(model):
        network, report = network.factorise(nodes, energy=energy, rank=rank, align=align)
    formats.save(network, out)
    print(report)


@contextmanager
def _naming(model: Path) -> Iterator[None]:
    """Here a call's arguments are a user's input."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{model}: {error}") from error


def _check_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path}: already exists; remove it, or choose another name.")


def _make_writable_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"{directory}: cannot hold the model: {error.strerror}.") from error


def _report(line: str) -> None:
    print(line, file=sys.stderr)
