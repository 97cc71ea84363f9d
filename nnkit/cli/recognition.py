"""The commands that train."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from nnkit import data, formats, training
from nnkit.cli.app import AllowCommands, app, naming, report
from nnkit.cli.progress import ProgressBar
from nnkit.errors import InputError
from nnkit.formats.models import read_trainable
from nnkit.training import hybrid

MODEL_FILE = "model.safetensors"
COUNTS_FILE = "pdf.counts"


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
    allow_commands: AllowCommands = False,
) -> None:
    """Train a CTC recogniser, a transducer or a hybrid model, as the config says."""
    settings = training.read_config(config)
    train_data = train_data or settings.data.train
    if train_data is None:
        raise InputError(f"No training data: pass --data, or set data.train in {config}.")
    model_path = out / MODEL_FILE
    if model_path.exists():
        raise InputError(f"{model_path}: already exists; remove it, or choose another --out.")
    valid = valid or settings.data.valid
    if isinstance(settings, hybrid.HybridConfig):
        _train_hybrid(settings, train_data, valid, initial, out, allow_commands)
    else:
        _train_recogniser(settings, train_data, valid, initial, out, allow_commands)
    report(f"wrote {model_path}")


@app.command()
def synthesise(
    directory: Annotated[Path, typer.Argument(help="A new directory.")],
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same corpus.")] = 0,
) -> None:
    """Write a small synthetic corpus, with train, dev and test data directories."""
    data.synthesise_corpus(directory, seed)
    report(f"wrote a synthetic corpus to {directory}")


def _train_recogniser(
    settings: training.Config | training.TransducerConfig,
    train_data: Path,
    valid: Path | None,
    initial: Path | None,
    out: Path,
    allow_commands: bool,
) -> None:
    start = vocabulary = None
    if initial is not None:
        start = read_trainable(initial)
        with naming(initial):
            settings, vocabulary = training.config_for(settings, start)
    corpus, validation = training.load_corpora(
        settings, train_data, valid, vocabulary, allow_commands=allow_commands
    )
    _make_writable_directory(out)
    _report_corpora(corpus, validation)
    with ProgressBar(settings.training.epochs) as progress:
        recogniser = training.train(settings, corpus, validation, progress, start)
    formats.save_recogniser(recogniser, out / MODEL_FILE)


def _train_hybrid(
    settings: hybrid.HybridConfig,
    train_data: Path,
    valid: Path | None,
    initial: Path | None,
    out: Path,
    allow_commands: bool,
) -> None:
    network, corpus, validation = hybrid.prepare(
        settings, train_data, valid, initial, allow_commands=allow_commands
    )
    _make_writable_directory(out)
    _report_corpora(corpus, validation)
    with ProgressBar(settings.training.epochs) as progress:
        network = hybrid.train(settings, network, corpus, validation, progress)
    hybrid.write_counts(network, corpus, out / COUNTS_FILE)
    formats.save(network, out / MODEL_FILE)


def _report_corpora(corpus: object, validation: object | None) -> None:
    report(f"train: {corpus}" + ("" if validation is None else f"; valid: {validation}"))


def _make_writable_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"{directory}: cannot hold the model: {error.strerror}.") from error
