"""The commands that make, show and change model files."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nnkit import formats
from nnkit.cli.app import app, naming, report
from nnkit.cli.recognition import AllowCommands
from nnkit.errors import InputError
from nnkit.formats import nnet1
from nnkit.formats.models import read_model


@app.command()
def init(
    config: Annotated[Path, typer.Argument(help="A YAML or nnet3 config, or a prototype.")],
    model: Annotated[Path, typer.Argument(help="A new model file.")],
    seed: Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="Of the weights.")] = None,
) -> None:
    """Build a network with random weights."""
    _check_new(model)
    network = formats.read_definition(config, seed)
    with naming(config):
        (formats.save_kaldi if model.suffix in (".raw", ".nnet") else formats.save)(network, model)
    report(f"wrote {model}: {network.summary().caption}")


class Format(StrEnum):
    KALDI, KALDI_TEXT, NNKIT = "kaldi", "kaldi-text", "nnkit"


@app.command()
def convert(
    model: Annotated[str, typer.Argument(help="An nnkit, nnet3 or nnet1 model.")],
    out: Annotated[Path, typer.Argument(help="The file to write.")],
    to: Annotated[Format, typer.Option(help="The format to write.")],
    raw: Annotated[bool, typer.Option("--raw", help="Leave out a transition model.")] = False,
    feature_transform: Annotated[Path | None, typer.Option(help="One to put in front.")] = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Write a model in another format."""
    if out.is_file() and Path(model).is_file() and out.samefile(model):
        raise InputError(f"{out}: is the model itself; choose another name.")
    network = read_model(model, {}, allow_commands=allow_commands)
    if feature_transform is not None:
        network = nnet1.with_transform(network, formats.load(feature_transform))
    if to == Format.NNKIT:
        formats.save(network, out)
        return
    with naming(model):
        formats.save_kaldi(network, "-" if str(out) == "-" else out, to == Format.KALDI, raw=raw)


@app.command()
def info(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    nodes: Annotated[
        str | None, typer.Option(help="Dump the nodes that match; * stands for any text.")
    ] = None,
    values: Annotated[bool, typer.Option("--values", help="Dump every weight too.")] = False,
) -> None:
    """Print a model's nodes."""
    network = read_model(model, None)
    with naming(model):
        print(network.dump(nodes or "*", values=values) if nodes or values else network.summary())
        if "kaldi" in network.metadata and network.tagged("output") and not (nodes or values):
            kaldi, (left, right) = (
                network.metadata["kaldi"],
                network.context(network.topology.main_output),
            )
            transitions = "a" if "transition_model" in kaldi else "no"
            priors = len(kaldi.get("priors", ()))
            print(
                f"context {left} left, {right} right; {priors} priors; {transitions} transition model"
            )


@app.command()
def plot(
    model: Annotated[Path, typer.Argument(help="A model file.")],
    out: Annotated[Path, typer.Argument(help="A picture: .svg, .png, .pdf or .dot.")],
) -> None:
    """Draw a model's graph."""
    read_model(model, None).draw().save(out)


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
    with naming(model):
        network, report = network.factorise(nodes, energy=energy, rank=rank, align=align)
    formats.save(network, out)
    print(report)


def _check_new(path: Path) -> None:
    if path.is_file() or path.is_dir():
        raise InputError(f"{path}: already exists; remove it, or choose another name.")
