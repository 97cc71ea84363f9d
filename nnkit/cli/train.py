"""The commands that train. What is slow to import waits until one of them runs."""

import importlib.util
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnkit._core.errors import InputError
from nnkit.cli.app import AllowCommands, app, report
from nnkit.cli.stopping import ending_at_once

if TYPE_CHECKING:
    from nnkit.training import Run

DEMO = "demo"


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help=f"A YAML config, or {DEMO} for the built-in one.")],
    out: Annotated[Path, typer.Option(help="The run's directory. Run again to resume.")],
    train_data: Annotated[
        Path | None, typer.Option("--data", help="A Kaldi data directory to train on.")
    ] = None,
    valid: Annotated[Path | None, typer.Option(help="One to score after each epoch.")] = None,
    initial: Annotated[
        Path | None, typer.Option("--init", help="A model file to start from.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", help="A setting, such as training.epochs=5.")
    ] = None,
    cache: Annotated[Path | None, typer.Option(help="A folder to keep the features in.")] = None,
    devices: Annotated[int, typer.Option(min=1, help="Split each batch over this many.")] = 1,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other processes of a cluster's job.")
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(help="Or those that meet at HOST:PORT.")
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="How many they are.")] = None,
    process: Annotated[int | None, typer.Option(min=0, help="Which this is, from 0.")] = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Train a CTC recogniser, a transducer or a hybrid model, as the config says."""
    from nnkit import training
    from nnkit.training.tasks import DEMO_CONFIG

    is_demo = str(config) == DEMO and not config.is_file()
    settings = training.read_config(DEMO_CONFIG if is_demo else config, overrides or ())
    train_data, valid = train_data or settings.data.train, valid or settings.data.valid
    synthesised = out / "corpus" if is_demo and train_data is None else None
    if synthesised:
        train_data, valid = synthesised / "train", valid or synthesised / "dev"
    if train_data is None:
        raise InputError(f"No training data: pass --data, or set data.train in {config}.")
    places = {"train": train_data, "valid": valid}
    settings = settings.model_copy(update={"data": settings.data.model_copy(update=places)})

    if distributed or coordinator or processes or process is not None:
        if devices > 1:
            raise InputError("--devices is for one process; several use all of theirs.")
        if process is not None and processes and process >= processes:
            raise InputError(f"--process is {process}, expected 0 to {processes - 1}.")
        with ending_at_once():
            team = training.Team.distributed(coordinator, processes, process)
    else:
        team = training.Team(devices)
    with training.Run(out, settings, team) as run:
        with team.sharing_errors():
            if synthesised and team.leads and not synthesised.exists():
                synthesise(synthesised)
        options = {"allow_commands": allow_commands, "cache": cache or run.features, "team": team}
        try:
            _train(run, settings, initial, options)
        except training.Interrupted as stop:
            _tell(run, f"nnkit: {stop}; run the same command to resume.")
            raise typer.Exit(128 + stop.number) from None
        _tell(run, f"{run.model} is already trained" if run.was_finished else f"wrote {run.model}")
        if team.leads and importlib.util.find_spec("matplotlib") and run.metrics.exists():
            from nnkit import plots

            plots.save(plots.curves(run.metrics), run.curves)


@app.command()
def synthesise(
    directory: Annotated[Path, typer.Argument(help="A new directory.")],
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same corpus.")] = 0,
) -> None:
    """Write a small synthetic corpus, with train, dev and test data directories."""
    from nnkit.data import synthesise_corpus

    synthesise_corpus(directory, seed)
    report(f"wrote a synthetic corpus to {directory}")


def _train(run: "Run", settings: Any, initial: Path | None, options: dict[str, Any]) -> None:
    from nnkit import training
    from nnkit.cli.progress import ProgressBar
    from nnkit.training.tasks import task_for

    with run.team.sharing_errors():
        config, corpus, valid, start = task_for(settings).prepare(settings, initial, **options)
    _tell(run, f"train: {corpus}" + ("" if valid is None else f"; valid: {valid}"))
    with ProgressBar(config.training.epochs) if run.team.leads else nullcontext() as bar:
        training.train(config, corpus, valid, bar, start, run=run)


def _tell(run: "Run", line: str) -> None:
    if run.team.leads:
        report(line)
