"""The `nnkit` command: argument parsing and printing only."""

from nnkit.cli.commands import main

__all__ = ["main"]
