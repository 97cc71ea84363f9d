"""The commands that make, show and change model files."""

from pathlib import Path
from typing import Annotated

import typer

from nnkit import formats
from nnkit.cli.app import app, naming, report
from nnkit.errors import InputError
from nnkit.formats.models import load_to_describe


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
    report(f"wrote {model}: {network.summary().caption}")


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
    with naming(model):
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
    with naming(model):
        network, report = network.factorise(nodes, energy=energy, rank=rank, align=align)
    formats.save(network, out)
    print(report)


def _check_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path}: already exists; remove it, or choose another name.")
