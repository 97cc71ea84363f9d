"""The commands that make, show and change model files."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnkit._core.errors import InputError
from nnkit.cli.app import AllowCommands, app, naming, report

if TYPE_CHECKING:
    from nnkit.graph import Network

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
    from nnkit import formats

    _check_new(model)
    network = formats.read_definition(config, seed)
    _write(network, model)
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
    from nnkit import formats
    from nnkit.formats import nnet1
    from nnkit.formats.models import read_model

    network = read_model(model, {}, allow_commands=allow_commands)
    if feature_transform is not None:
        network = nnet1.with_transform(network, formats.load(feature_transform))
    _write(network, out, to, raw)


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
    network, rest = _shown(model, allow_commands)
    with naming(model):
        print(network.dump(nodes or "*", values=values) if nodes or values else network.summary())
        if rest and not (nodes or values):
            print(rest)
        main, kaldi = network.topology.main_output, network.metadata.get("kaldi")
        if kaldi and main and not (nodes or values):
            context = "context {} left, {} right".format(*network.context(main))
            transitions = "a" if "transition_model" in kaldi else "no"
            print(
                f"{context}; {len(kaldi.get('priors', ()))} priors; {transitions} transition model"
            )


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
        _shown(source, allow_commands)[0].draw().save(out)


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
    from nnkit.formats.models import read_model

    _check_new(out)
    network = read_model(model, {}, allow_commands=allow_commands)
    with naming(model):
        network, savings = network.factorise(nodes, energy=energy, rank=rank, align=align)
    _write(network, out)
    print(savings, file=sys.stderr if str(out) == "-" else sys.stdout)


def _shown(model: str, allow_commands: bool) -> tuple["Network", str]:
    """The network or a transducer's encoder, and the rest of a transducer in words."""
    from nnkit.formats.container import read_container
    from nnkit.formats.models import is_transducer_file, read_model
    from nnkit.formats.transducer_file import transducer_from
    from nnkit.graph import Network
    from nnkit.transducer.architecture import Architecture

    if not is_transducer_file(Path(model)):
        return read_model(model, None, allow_commands=allow_commands), ""
    transducer = transducer_from(read_container(Path(model))).model
    assert isinstance(transducer.encoder, Network)
    return transducer.encoder, str(Architecture.of(transducer))


def _write(network: "Network", path: Path, to: Format | None = None, raw: bool = False) -> None:
    """Unless told, in Kaldi's format if the name is one of Kaldi's."""
    from nnkit import formats

    piped = str(path) == "-"
    if to is None:
        to = Format.KALDI if piped or path.suffix in (".raw", ".mdl", ".nnet") else Format.NNKIT
    if to != Format.NNKIT:
        with naming(path):
            formats.save_kaldi(network, "-" if piped else path, to == Format.KALDI, raw=raw)
    elif piped:
        raise InputError("nnkit's format cannot go to standard output; name a file.")
    else:
        formats.save(network, path)


def _check_new(path: Path) -> None:
    if path.is_file() or path.is_dir():
        raise InputError(f"{path}: already exists; remove it, or choose another name.")
