"""Shell commands in place of files. They run only when allowed, and a failure is an error."""

import re
import shlex
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

from nnkit._core.errors import InputError
from nnkit._core.files import check_output, inputs_are_protected, note_input, writing
from nnkit.tables.specifiers import parse_specifier

# A stage that feeds `head` ends this way, though nothing went wrong.
_CLOSED_PIPE = (-signal.SIGPIPE, 128 + signal.SIGPIPE)
_SECONDS_TO_EXIT = 1

_REDIRECTIONS, _STAGE_ENDS = (">", ">>", ">|", "&>"), ("|", ";", "&&", "||")


class CommandRefusedError(InputError):
    """Not a fault of one entry, so a permissive table does not pass over it."""


@contextmanager
def open_command(name: str, *, write: bool = False, allowed: bool) -> Iterator[IO[bytes]]:
    """Runs a shell command in place of a file, as Kaldi's names with a `|` ask.

    It runs in bash, and a failure in any stage of a pipeline counts, except for a closed pipe.

    Args:
        name: `command |`, or with `write`, `| command`.
        write: Whether to write to the command, and not read from it.
        allowed: Whether the user has allowed commands. If not, nothing is run.

    Yields:
        The command's standard output, or with `write` its standard input.

    Raises:
        InputError: The command is not allowed, cannot be started, or fails.
    """
    if not allowed:
        raise CommandRefusedError(f"{name!r} is a command, which runs only with --allow-commands.")
    command = name.removeprefix("|") if write else name.removesuffix("|")
    if inputs_are_protected():
        _protect_files(command, write)
    try:
        # Without pipefail, a failure early in a pipeline looks like an empty table.
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            stdin=subprocess.PIPE if write else None,
            stdout=None if write else subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{name!r}: the command cannot be started: {error}.") from error
    pipe = process.stdin or process.stdout
    assert pipe is not None
    try:
        yield pipe
        with writing(name):
            pipe.close()
        _check_status(name, process.wait())
    except InputError:
        # If the command failed, that is the cause, and the broken stream only its effect.
        with suppress(subprocess.TimeoutExpired):
            _check_status(name, process.wait(_SECONDS_TO_EXIT))
        raise
    finally:
        process.kill()
        with suppress(OSError):
            pipe.close()
        process.wait()


def named_files(command: str) -> list[str]:
    """Each part of a command that may be a file's name, as in `--in=a.wav` or `ark:a`."""
    return [name for word in _words(command) for name in (word, *re.split("[=:,]", word))]


def _protect_files(command: str, write: bool) -> None:
    """Only its text says what a command will touch."""
    if write:
        for name in _written_files(command):
            check_output(Path(name))
    else:
        for name in named_files(command):
            note_input(name)


def _written_files(command: str) -> Iterator[str]:
    """Those after a `>`, and those of each stage's last table, which in Kaldi is the output."""
    table = None
    for before, word in pairwise(["", *_words(command), ";"]):
        if before in _REDIRECTIONS:
            yield word
        elif word in _STAGE_ENDS:
            with suppress(InputError):
                archive, script, _ = parse_specifier(table or "", write=True)
                yield from (name for name in (archive, script) if archive and name)
            table = None
        elif word.startswith(("ark", "scp")) and ":" in word:
            table = word


def _words(command: str) -> list[str]:
    try:
        lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        return list(lexer)
    except ValueError:
        return command.split()


def _check_status(name: str, status: int) -> None:
    if status and status not in _CLOSED_PIPE:
        raise InputError(f"{name!r}: the command failed with exit status {status}.") from None
