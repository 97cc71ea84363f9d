"""The program. Results go to stdout, and everything else to stderr.

A command imports what it needs when it runs, so that `--help` does not wait for JAX.
"""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from nnkit import __version__, runtime
from nnkit._core.errors import InputError
from nnkit._core.files import OutputIsInputError, protecting_inputs
from nnkit.cli.stopping import Stopped, unwinding_on_signals

AllowCommands = Annotated[
    bool, typer.Option("--allow-commands", help="Run the shell commands that the data names.")
]

# Plain help, since Rich would take a quarter of its time to import.
app = typer.Typer(add_completion=False, rich_markup_mode=None)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Runs an `nnkit` command, and exits with its status.

    Args:
        arguments: The command line, without the program's name. The calling process is left as it
            was. None means that this is the whole program: it reads `sys.argv`, and sets up the
            process as `nnkit.configure` does.

    Raises:
        SystemExit: Always. The status is 0 for success, 1 for a fault in a file, 2 for a fault in
            the arguments, and 128 plus its number for a signal.

    Example:
        >>> from nnkit.cli import main
        >>> main(["info", "missing.raw"])
        Traceback (most recent call last):
        SystemExit: 1
    """
    try:
        with unwinding_on_signals(), protecting_inputs(), _logging_to_stderr():
            if arguments is None:
                _configure(sys.argv[1:])
            status = _run(sys.argv[1:] if arguments is None else arguments)
        _flush_results()
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        cause = " ".join(error.format_message().split())
        cause += "" if cause.endswith((".", "?", "?)")) else "."
        _fail(f"{cause} See '{context.command_path if context else 'nnkit'} --help'.", 2)
    except Stopped as stop:
        # After SIGHUP there may be no terminal to tell.
        with suppress(OSError):
            report(f"nnkit: error: {stop}")
        if arguments is None:
            # At exit, Python would wait for threads and pipes, and JAX for the other processes.
            os._exit(128 + stop.number)
        sys.exit(128 + stop.number)
    except (KeyboardInterrupt, typer.Abort):
        _fail("Interrupted.", 128 + signal.SIGINT)
    except BrokenPipeError:
        _fail("The output's reader closed the pipe before the end.")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        place = "" if error.filename is None else f"{error.filename}: "
        _fail(f"{place}{error.strerror}." if error.strerror else str(error))
    sys.exit(status)


def _configure(arguments: list[str]) -> None:
    if arguments and not {"--help", "--version"} & set(arguments):
        # Only training calls LAPACK often, and limiting it means loading it.
        runtime.configure_command(
            huge_pages=arguments[0] in ("train", "compute"),
            lapack_threads=1 if arguments[0] == "train" else None,
        )


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """A program that calls `main` keeps its own handlers, and gains none."""
    handlers = [*logging.root.handlers]
    logging.basicConfig(format="nnkit: %(message)s")
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers


def _run(arguments: list[str]) -> int:
    """Calling `app` would print a box for a usage error, and nothing for Ctrl-C or a lost pipe."""
    command = typer.main.get_group(app)
    for each in command.commands.values():
        # Or the list of commands would cut its sentences short.
        each.short_help = each.short_help or (each.help or "").partition("\n\n")[0]
    try:
        with command.make_context("nnkit", [*arguments] or ["--help"]) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code if arguments else 2
    return 0


def _flush_results() -> None:
    if sys.stdout is None:
        return
    try:
        sys.stdout.flush()
    except OSError:
        # Or Python would try again as it exits, and print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _fail(message: str, status: int = 1) -> NoReturn:
    with suppress(OSError):
        _flush_results()
    for line in message.splitlines():
        report(f"nnkit: error: {line}")
    sys.exit(status)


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
    """Turns a `ValueError` into an `InputError` that names `model`, which the user has chosen."""
    try:
        yield
    except OutputIsInputError:
        raise
    except ValueError as error:
        raise InputError(f"{model}: {error}") from error


def report(line: str) -> None:
    print(line, file=sys.stderr)
