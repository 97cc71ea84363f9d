"""The `nnkit` command: argument parsing and printing only."""

from nnkit.cli import compute, models, recognition
from nnkit.cli.app import main

__all__ = ["compute", "main", "models", "recognition"]
