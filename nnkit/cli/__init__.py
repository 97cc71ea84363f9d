"""The `nnkit` command: argument parsing and printing only."""

from nnkit.cli import compute, decoding, models, train
from nnkit.cli.app import main

__all__ = ["compute", "decoding", "main", "models", "train"]
