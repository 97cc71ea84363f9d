"""The program. Results go to stdout, and everything else to stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from nnkit import __version__
from nnkit.errors import InputError

AllowCommands = Annotated[
    bool, typer.Option("--allow-commands", help="Run the shell commands that the data names.")
]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def main(arguments: list[str] | None = None) -> None:
    logging.basicConfig(format="nnkit: %(message)s")
    try:
        app(arguments, prog_name="nnkit")
    except (InputError, OSError) as error:
        for line in str(error).splitlines():
            report(f"nnkit: error: {line}")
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


@contextmanager
def naming(model: Path | str) -> Iterator[None]:
    """Here a call's arguments are a user's input."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{model}: {error}") from error


def report(line: str) -> None:
    print(line, file=sys.stderr)
