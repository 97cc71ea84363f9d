"""The `nnkit` command: argument parsing and printing only."""

from nnkit.cli import models, recognition
from nnkit.cli.app import main

__all__ = ["main", "models", "recognition"]
