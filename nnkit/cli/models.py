"""The commands that make, show and change model files."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nnkit._core.errors import InputError
from nnkit.cli.app import AllowCommands, app, naming, report

Model = Annotated[str, typer.Argument(help="An nnkit, nnet3 or nnet1 model.")]


class Format(StrEnum):
    KALDI, KALDI_TEXT, NNKIT = "kaldi", "kaldi-text", "nnkit"


@app.command()
def init(
    config: Annotated[Path, typer.Argument(help="A YAML or nnet3 config, or a prototype.")],
    model: Annotated[Path, typer.Argument(help="A new model file.")],
    seed: Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="Of the weights.")] = None,
) -> None:
    """Build a network with random weights."""
    from nnkit.formats import models, read_definition

    _check_new(model)
    network = read_definition(config, seed)
    models.write_model(network, model)
    report(f"wrote {model}: {network.summary().caption}")


@app.command()
def convert(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The file to write.")],
    to: Annotated[Format, typer.Option(help="The format to write.")],
    raw: Annotated[bool, typer.Option("--raw", help="Leave out a transition model.")] = False,
    feature_transform: Annotated[Path | None, typer.Option(help="One to put in front.")] = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Write a model in another format."""
    from nnkit.formats import models, nnet1

    network = models.read_model(model, {}, allow_commands=allow_commands)
    if feature_transform is not None:
        network = nnet1.with_transform(network, models.load(feature_transform))
    models.write_model(network, out, to, raw=raw)


@app.command()
def info(
    model: Model,
    nodes: Annotated[
        str | None, typer.Option(help="Dump the nodes that match; * stands for any text.")
    ] = None,
    values: Annotated[bool, typer.Option("--values", help="Dump every weight too.")] = False,
    allow_commands: AllowCommands = False,
) -> None:
    """Print a model's nodes."""
    from nnkit.formats import models

    outline = models.read_outline(model, allow_commands=allow_commands)
    with naming(model):
        print(outline.network.dump(nodes or "*", values=values) if nodes or values else outline)


@app.command()
def plot(
    source: Annotated[str, typer.Argument(help="A model, or a run's folder or metrics.jsonl.")],
    out: Annotated[Path, typer.Argument(help="An .svg, .png or .pdf file; or a model's .dot.")],
    allow_commands: AllowCommands = False,
) -> None:
    """Draw a model's graph, or a run's training curves."""
    if Path(source).is_dir() or source.endswith(".jsonl"):
        from nnkit import plots

        plots.save(plots.curves(source), out)
    else:
        from nnkit.formats import models

        models.read_outline(source, allow_commands=allow_commands).network.draw().save(out)


@app.command()
def factorise(
    model: Model,
    out: Annotated[Path, typer.Argument(help="A new model file.")],
    nodes: Annotated[str, typer.Option(help="Those to split; * stands for any text.")] = "*",
    energy: Annotated[float | None, typer.Option(help="The share of each matrix to keep.")] = None,
    rank: Annotated[int | None, typer.Option(help="Or else the rank to keep.")] = None,
    align: Annotated[int, typer.Option(help="Round each rank up to a multiple of this.")] = 1,
    allow_commands: AllowCommands = False,
) -> None:
    """Split weight matrices in two by SVD, and print what that saves."""
    from nnkit.formats import models

    _check_new(out)
    network = models.read_model(model, {}, allow_commands=allow_commands)
    with naming(model):
        network, savings = network.factorise(nodes, energy=energy, rank=rank, align=align)
    models.write_model(network, out)
    print(savings, file=sys.stderr if str(out) == "-" else sys.stdout)


def _check_new(path: Path) -> None:
    if path.is_file() or path.is_dir():
        raise InputError(f"{path}: already exists; remove it, or choose another name.")
